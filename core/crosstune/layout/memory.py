"""How many tokens to run at once. The answer never depends on free memory, so runs repeat exactly."""

from typing import Any, Literal

import attrs

GIB = 2**30
CPU_ACTIVATIONS = 3 * GIB
"""A CPU is no faster on micro-batches that keep more than this."""
CPU_FEWEST_ACTIVATIONS, CPU_ACTIVATIONS_PER_STATE = 3 * GIB // 2, 3
"""A large micro-batch saves passes over the state, so a small state, as LoRA's, needs less."""
CPU_CEILING = 4 * GIB
ACCELERATOR_SHARE = 0.6
"""Activations may take this share of what weights and optimiser leave. The head and kernels need the rest."""
FEWEST_TOKENS, MOST_TOKENS = 512, 16_384


@attrs.frozen(kw_only=True)
class Budget:
    micro_batch_tokens: int
    stretch_tokens: int = 0
    """A micro-batch may grow to this, where a smaller one would compute a long prefix again and again."""
    checkpoint_above: int | None
    """Recompute each layer's activations in a micro-batch of more tokens than this. None: never."""
    state_bytes: int
    """Weights, gradients and optimiser state on each device, with any copies of them that a step holds."""
    token_bytes: int
    """An estimate of the activations that one token keeps for the backward pass."""
    checkpointed_token_bytes: int

    def checkpoints(self, tokens: int) -> bool:
        return self.checkpoint_above is not None and tokens > self.checkpoint_above

    def recomputed_share(self, tokens: int) -> float:
        """The fewest of the layers that an engine may recompute, if it can keep the others' activations."""
        if self.checkpoint_above is None or not self.checkpoints(tokens):
            return 0.0
        kept = self.checkpoint_above / tokens - self.checkpointed_token_bytes / self.token_bytes
        return min(1.0, 1 - kept)

    def activation_bytes(self, tokens: int) -> int:
        return tokens * (self.checkpointed_token_bytes if self.checkpoints(tokens) else self.token_bytes)


def state_bytes(parameters: int, trainable: int, precision: str, optimizer: int | None = None) -> int:
    """A trainable weight has an fp32 value and gradient; a frozen one only its value.

    `optimizer` is the bytes of its state, which by default is AdamW's two moments.
    """
    moments = 8 * trainable if optimizer is None else optimizer
    return 8 * trainable + moments + (4 if precision == "fp32" else 2) * (parameters - trainable)


def sampling_bytes(gigabytes: Literal["auto"] | float, state_bytes: int, device_memory: int | None) -> int:
    """By default a sampler's cache gets the place of a step's activations, which are never there with it."""
    return _activation_ceiling(state_bytes, device_memory) if gigabytes == "auto" else int(gigabytes * GIB)


def _activation_ceiling(state_bytes: int, device_memory: int | None) -> int:
    if device_memory is None:
        return CPU_CEILING
    return max(0, int(ACCELERATOR_SHARE * (device_memory - state_bytes)))


def layer_setting(text_config: Any, name: str) -> int | None:
    """A size that may differ from layer to layer, at its largest."""
    varies = name in (getattr(text_config, "per_layer_attributes", None) or ())
    found = [
        getattr(each, name, None) for each in (text_config.per_layer_config if varies else [text_config])
    ]
    sizes = [size for each in found for size in (each if isinstance(each, list | tuple) else [each])]
    return max((size for size in sizes if isinstance(size, int)), default=None)


def _delta_channels(text_config: Any) -> int:
    keys, values = (
        (layer_setting(text_config, f"linear_num_{kind}_heads") or 0)
        * (layer_setting(text_config, f"linear_{kind}_head_dim") or 0)
        for kind in ("key", "value")
    )
    return 2 * keys + values


def plan_budget(
    config: Any,
    *,
    state_bytes: int,
    device_memory: int | None,
    precision: str,
    micro_batch_tokens: Literal["auto"] | int,
    gradient_checkpointing: Literal["auto"] | bool,
    context_parallel: int = 1,
) -> Budget:
    """Resolve the two `auto` settings for a transformers config, on a device that holds `state_bytes`.

    Tokens are those of a whole micro-batch, and bytes those on each of the devices that split it.
    """
    text = config.get_text_config()
    width, layers = layer_setting(text, "hidden_size") or 1, layer_setting(text, "num_hidden_layers") or 1
    inner = layer_setting(text, "intermediate_size") or 4 * width
    if active := layer_setting(text, "num_experts_per_tok") or layer_setting(text, "top_k_experts"):
        # Each expert that a token goes to also gets a copy of it, and gives one back.
        expert = (layer_setting(text, "moe_intermediate_size") or inner) + width
        inner = active * expert + (layer_setting(text, "shared_expert_intermediate_size") or 0)
    # The residual stream and the norms are fp32 under either precision.
    layer_bytes = 4 * 4 * width + (4 if precision == "fp32" else 2) * (6 * width + 4 * inner)
    # Measured on a CPU: a delta rule keeps about eight fp32 numbers for each query, key and value channel.
    delta_bytes = 4 * 8 * _delta_channels(text)
    delta_layers = list(getattr(text, "layer_types", None) or ()).count("linear_attention")
    kept = (layers * layer_bytes + delta_layers * delta_bytes) // context_parallel
    checkpointed = (layers * 4 * width + 2 * (layer_bytes + delta_bytes)) // context_parallel

    ceiling = _activation_ceiling(state_bytes, device_memory)
    on_cpu = min(max(CPU_ACTIVATIONS_PER_STATE * state_bytes, CPU_FEWEST_ACTIVATIONS), CPU_ACTIVATIONS)
    aim = on_cpu if device_memory is None else ceiling
    above = {"auto": ceiling // kept, True: 0, False: None}[gradient_checkpointing]
    stretch_tokens = 0
    if micro_batch_tokens == "auto":
        stretch_tokens = min(ceiling // kept // 128 * 128, MOST_TOKENS)
        # Too few tokens starve an accelerator's matrix units, which costs more than recomputing does.
        starved = device_memory is not None and above is not None and above < 4 * FEWEST_TOKENS
        fitting = aim // (checkpointed if starved else kept)
        micro_batch_tokens = min(max(fitting // 128 * 128, FEWEST_TOKENS), MOST_TOKENS)
    return Budget(
        micro_batch_tokens=micro_batch_tokens,
        stretch_tokens=stretch_tokens,
        checkpoint_above=above,
        state_bytes=state_bytes,
        token_bytes=kept,
        checkpointed_token_bytes=checkpointed,
    )
