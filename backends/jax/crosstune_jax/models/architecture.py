"""What a family says about a config. The blocks in this package do the rest."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Concatenate, Literal, NoReturn, ParamSpec

import attrs
import jax
from jax import Array

from crosstune import Registry, UserError
from crosstune_jax.models.rope import Rope

P = ParamSpec("P")
NormKind = Literal["rms", "rms_plus_one", "layer"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    **dict.fromkeys(["gelu", "gelu_python"], lambda x: jax.nn.gelu(x, approximate=False)),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"], jax.nn.gelu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "tanh": jax.nn.tanh,
}


@attrs.frozen(kw_only=True)
class Dropouts:
    embedding: float = 0.0
    attention: float = 0.0
    attention_out: float = 0.0
    mlp_out: float = 0.0
    before_pooler: float = 0.0
    before_classifier: float = 0.0


@attrs.frozen
class Blueprint:
    """A block that isn't built yet. Layers whose blueprints are equal share a stack and a compiled body."""

    block: Callable[..., Any]
    settings: Mapping[str, Any] = attrs.field(factory=dict, hash=False)

    def build(self, site: Any) -> Any:
        return self.block(site, **self.settings)


def blueprint(block: Callable[Concatenate[Any, P], Any], *_: P.args, **settings: P.kwargs) -> Blueprint:
    """`block(site, **settings)`, for later. Settings are given by keyword."""
    return Blueprint(block, settings)


@attrs.frozen(kw_only=True)
class LayerKind:
    """How one layer may differ from another. Under `scan`, the window and the rotation are data, not code."""

    window: int | None = None
    rope: Rope | None = None
    mixer: Blueprint | None = None
    """What mixes tokens. By default, attention."""
    feed_forward: Blueprint | None = None
    """By default, an MLP."""
    ending: Blueprint | None = None
    """A block that the layer's output goes through last."""

    @property
    def blocks(self) -> tuple[Blueprint | None, ...]:
        return self.mixer, self.feed_forward, self.ending


@attrs.frozen(kw_only=True, eq=False)
class Architecture:
    config: Any
    """Of the whole checkpoint. `text` is the part that describes the language model."""
    prefix: str
    """transformers' `base_model_prefix`."""
    parts: Mapping[str, str]
    """Each attribute of `Model` that the family has -> transformers' name for that module."""
    layer_prefix: str
    layer_parts: Mapping[str, str]
    """Likewise for the parts of a layer's blocks, with the names that follow `<layer_prefix>.<index>.`."""
    biased: Collection[str] = ()
    """The linear parts that have a bias."""
    transposed: bool = False
    """A layer's matrices are stored [inputs, outputs]."""

    inner: int
    kv_heads: int
    head_size: int
    kinds: tuple[LayerKind, ...]
    """One for each layer."""
    scales: tuple[float, ...]
    """What multiplies the attention scores, for each layer."""
    activation: str
    norm: NormKind
    epsilon: float
    dropouts: Dropouts
    causal: bool = True
    padding_id: int | None = None
    """This row of the embedding gets no gradient from the lookup."""
    embedding_scale: float = 1.0
    positions_skip_padding: bool = False
    """RoBERTa's way: positions count from `padding_id + 1`, and a pad token stays at `padding_id`."""
    types_are_tokens: bool = False
    """GPT-2's way: token types, where there are any, are looked up in the token embedding."""
    attention_cap: float | None = None
    logit_cap: float | None = None
    pooler_activation: str = "tanh"
    layer_inputs: Blueprint | None = None
    """A block that makes an input for each layer from the tokens. It is built from this architecture."""
    placeholder_ids: tuple[int, ...] = ()
    """Tokens that stand for an image or a sound, and are read as `padding_id`."""
    image_encoder: Blueprint | None = None
    """The tower and the projector. They are built from `config`."""
    sees_whole_images: bool = False
    """A token of an image also sees the later ones of that image."""
    rope_sections: tuple[int, ...] | None = None
    """For multi-axis RoPE, how many pairs turn with time, with height and with width. They interleave."""
    saved_body: str | None = None
    """The name under which transformers saves the language model's body, if that isn't its module's."""
    saves_each_expert: bool = False
    """Whether transformers saves each expert's matrices as tensors of their own."""

    @property
    def text(self) -> Any:
        return self.config.get_text_config()

    @property
    def is_wrapped(self) -> bool:
        """Whether the language model is one part of a checkpoint that has towers too."""
        return self.text is not self.config

    @property
    def has_sinks(self) -> bool:
        return "sinks" in self.layer_parts

    @property
    def width(self) -> int:
        return int(self.text.hidden_size)

    @property
    def heads(self) -> int:
        return int(self.text.num_attention_heads)

    @property
    def depth(self) -> int:
        return len(self.kinds)

    @property
    def longest(self) -> int | None:
        """The most tokens in a sequence, where positions are learned."""
        if "embed_positions" not in self.parts:
            return None
        skipped = (self.padding_id or 0) + 1 if self.positions_skip_padding else 0
        return int(self.text.max_position_embeddings) - skipped


def describe(config: Any) -> Architecture:
    """The architecture of a transformers config, or an error if any of it would be ignored."""
    family = Registry.get("model", config.model_type, backend="jax")
    if family is None:
        known = ", ".join(Registry.list_implementations("model", backend="jax"))
        refuse(f"the model family {config.model_type!r} (it has {known})")
    refuse_if_set(config, "add_cross_attention", "pruned_heads")
    # With "vision", only an image's tokens see ahead.
    if getattr(config, "use_bidirectional_attention", None) != "vision":
        refuse_if_set(config, "use_bidirectional_attention")
    varying = set(getattr(config, "per_layer_attributes", None) or ())
    if unread := varying - set(getattr(family, "per_layer_attributes", ())):
        refuse(f"a `per_layer_config` that changes {', '.join(sorted(unread))}")
    if getattr(config, "is_causal", True) is False:
        refuse("the config's `is_causal: False`")
    architecture: Architecture = family(config)
    if architecture.activation not in ACTIVATIONS:
        refuse(f"the activation {architecture.activation!r}")
    return architecture


def refuse_if_set(config: Any, *keys: str) -> None:
    for key in keys:
        if value := getattr(config, key, None):
            refuse(f"the config's `{key}: {value}`")


def refuse(what: str) -> NoReturn:
    raise UserError(f"The jax backend doesn't implement {what}. Use `--backend torch`.")
