"""LoRA through PEFT, starting from the core's values."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from crosstune import UserError
from crosstune.backend import ADAPTER_MAGNITUDE, ADAPTER_PREFIX, Adapter, ModelSpec, Modules
from crosstune_torch.loading import load_base, stays_four_bit
from crosstune_torch.names import Naming
from crosstune_torch.tensors import from_numpy, to_numpy
from crosstune_torch.towers import base_of, text_parts

MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""PEFT refuses their `out_proj`, whose weight a fused kernel reads without calling the layer."""


@attrs.frozen(eq=False)
class Adapted:
    adapter: Adapter
    wrapper: Any
    """The `PeftModel`. The model inside it is the one that was given, changed in place."""

    names: tuple[str, ...]
    """Of the adapter's own parameters, in `wrapper`."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The adapter's tensors, under the names that PEFT saves."""
        parameters = dict(self.wrapper.named_parameters())
        return {_saved_name(name): parameters[name] for name in self.names}


def add_adapter(
    model: Any,
    spec: ModelSpec,
    missing: Collection[str],
    parts: Collection[str] | None,
    projector: Collection[str] = (),
) -> Adapted:
    import peft

    assert spec.lora is not None
    if getattr(model, "peft_config", None):
        raise UserError("This model object already has an adapter from an earlier run. Load the model again.")
    adapter = spec.lora.resolve(attrs.evolve(_modules(model, spec, missing, parts), projector=projector))
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        # They are about tied layers and transposed weights, which `adapter` has settled.
        warnings.simplefilter("ignore")
        wrapper = peft.get_peft_model(model, peft.LoraConfig(**adapter.peft_fields()))
    if adapter.parameters and spec.lora.dropout:  # PEFT's config can't have any, beside experts.
        for name in adapter.targets:
            model.get_submodule(name).lora_dropout["default"] = nn.Dropout(spec.lora.dropout)
    if spec.lora.dora:
        from crosstune_torch.dora import Dora  # It imports PEFT, which only an adapter needs.

        for name in adapter.targets:
            model.get_submodule(name).lora_magnitude_vector["default"].__class__ = Dora
    adapted = Adapted(adapter, wrapper, tuple(n for n, p in wrapper.named_parameters() if p.requires_grad))
    for name, parameter in adapted.tensors.items():
        if not parameter.is_meta:
            value = spec.adapter_tensor(name, _base_of(model, name, parameter), adapter.rank_of(name))
            parameter.data = from_numpy(value).to(parameter.device)
    return adapted


def _saved_name(name: str) -> str:
    name = name.replace(".modules_to_save.default", "").replace(".default", "")
    return name.replace(f"{ADAPTER_MAGNITUDE}.weight", ADAPTER_MAGNITUDE)


def _base_of(model: Any, name: str, parameter: Tensor) -> Any:
    """What `ModelSpec.adapter_tensor` needs for this tensor."""
    if not name.endswith(ADAPTER_MAGNITUDE):
        return tuple(parameter.shape) if ".lora_" in name else to_numpy(parameter)
    from crosstune_torch.dora import matrix_of

    layer = model.get_submodule(name.removeprefix(ADAPTER_PREFIX).removesuffix(ADAPTER_MAGNITUDE))
    return to_numpy(matrix_of(layer.base_layer))


def merged_weights(spec: ModelSpec) -> Iterator[tuple[str, Any]]:
    """For `crosstune export`, where the adapter's names are not those of the stored tensors."""
    model, missing = load_base(attrs.evolve(spec, lora=None) if stays_four_bit(spec) else spec, torch.float32)
    adapted = add_adapter(model, spec, missing, text_parts(model, spec))
    owners: dict[Tensor, str] = {}
    for name in adapted.adapter.targets:
        if (other := owners.setdefault(model.get_submodule(name).weight, name)) != name:
            raise UserError(
                f"{other} and {name} share one weight, and the adapter changes each in its own way, so it "
                "can't be merged. Use it as an adapter, or train without LoRA."
            )
    merged = adapted.wrapper.merge_and_unload()
    return Naming(merged).stored(saved_tensors(merged))


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, a tied one under its first name."""
    seen: set[int] = set()
    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor
    return tensors


def _modules(model: Any, spec: ModelSpec, missing: Collection[str], parts: Collection[str] | None) -> Modules:
    names = {module: name for name, module in model.named_modules()}
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    linear = [name for module, name in names.items() if _is_linear(module)]
    if model.config.model_type in MAMBAS:
        linear = [name for name in linear if not name.endswith(".out_proj")]
    return Modules(
        tensors=[name for name, _ in model.named_parameters()],
        linear=linear,
        parameters=dict(_bare_parameters(model)),
        text_parts=parts,
        embedding=names[embedding],
        output_layer=names.get(output),
        tied=output is not None and output.weight is embedding.weight,
        base_prefix=names[base_of(model)],
        fresh=missing,
        head=spec.head,
        transposed=any(isinstance(module, Conv1D) for module in names),
    )


def _is_linear(module: Any) -> bool:
    """A subclass may be a router, or a layer in groups, to whose output LoRA's can't be added."""
    if not isinstance(module, nn.Linear):
        return isinstance(module, Conv1D)
    if type(module).forward is nn.Linear.forward or hasattr(module, "quant_state"):
        return True
    try:
        with torch.no_grad():
            return bool(
                module(module.weight.new_zeros(1, module.in_features)).shape == (1, module.out_features)
            )
    except Exception:
        return False


def _bare_parameters(model: nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    for prefix, module in model.named_modules():
        own = prefix.rpartition(".")[2]
        is_router = own in ("gate", "router") and not isinstance(module, nn.Linear)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if parameter.ndim == 3 and (hasattr(module, "num_experts") or own == "experts"):
                experts, *matrix = parameter.shape
                yield (
                    name,
                    (experts, *(reversed(matrix) if getattr(module, "is_transposed", False) else matrix)),
                )
            elif parameter.ndim == 2 and is_router and name.endswith(".weight"):
                yield name, tuple(parameter.shape)
