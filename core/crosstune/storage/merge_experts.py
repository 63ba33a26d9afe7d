"""What an adapter adds to the experts of a checkpoint, which stores them stacked or one by one."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from crosstune.backend.engine import Tensor
from crosstune.models.expert_lora import FUSED
from crosstune.models.modules import Modules
from crosstune.models.spec import ModelSpec
from crosstune.models.targets import PREFIX, Selection

_STACKED = re.compile(r"(.*\.experts)(\.base_layer)*\.(lora_A\.)?weight")
_STORED_AS = {FUSED: ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
Updates = dict[str, Callable[[], Tensor]]


def is_stacked(name: str) -> bool:
    return _STACKED.fullmatch(name) is not None


def expert_updates(spec: ModelSpec) -> Updates | None:
    """By stored name. None if the experts are stored in a way that only transformers knows."""
    lora = spec.lora
    assert lora is not None and lora.stored is not None
    holding = (_STACKED.fullmatch(name.removeprefix(PREFIX)) for name in lora.stored)
    updates: Updates = {}
    for module in dict.fromkeys(found[1] for found in holding if found):
        if not (count := _expert_count(spec, module)):
            return None
        shapes = {f"{module}.{name}": (count, 0, 0) for name in _STORED_AS}
        outline = Modules(
            tensors=(),
            linear=(),
            embedding="",
            output_layer=None,
            tied=False,
            base_prefix="",
            parameters=shapes,
        )
        selection = Selection(lora.rank, lora.targets, lora.parameters, (), outline, ())
        _, bare = lora.held(selection, lora.stored.shapes)
        for each in lora.on_parameters(bare):
            if (found := _of_parameter(spec, each.parameter, each.holder, each.scale, count)) is None:
                return None
            updates |= found
        if not bare:
            return None
    return updates


def _expert_count(spec: ModelSpec, module: str) -> int:
    if stacked := spec.stored_name(f"{module}.{FUSED}", ""):
        return spec.stored.shapes[stacked][0]
    count = 0
    while spec.stored_name(f"{module}.{count}.gate_proj.weight", ""):
        count += 1
    return count


def _of_parameter(spec: ModelSpec, parameter: str, holder: str, scale: float, count: int) -> Updates | None:
    assert spec.lora is not None and spec.lora.stored is not None
    adapter, keys = spec.lora.stored, [f"{PREFIX}{holder}.lora_{factor}.weight" for factor in "AB"]
    inputs, outputs = adapter.shapes[keys[0]][1], adapter.shapes[keys[1]][0]

    def update(experts: int | slice, rows: slice = slice(None), *, transposed: bool = False) -> Tensor:
        down, up = (adapter[key].astype(np.float32, copy=False) for key in keys)
        down, up = down.reshape(count, -1, inputs), up.reshape(outputs, -1, count).transpose(2, 0, 1)
        product: Tensor = scale * up[experts, rows] @ down[experts]
        return product.swapaxes(-1, -2) if transposed else product

    if stacked := spec.stored_name(parameter, ""):
        # A square matrix doesn't show which way round it is stored.
        transposed = spec.config.model_type == "gpt_oss" or spec.stored.shapes[stacked][1] != outputs
        is_known = inputs != outputs or transposed
        return {stacked: partial(update, slice(None), transposed=transposed)} if is_known else None
    module, _, own = parameter.rpartition(".")
    rows = outputs // len(_STORED_AS[own])
    return {
        f"{module}.{expert}.{layer}.weight": partial(update, expert, slice(index * rows, (index + 1) * rows))
        for expert in range(count)
        for index, layer in enumerate(_STORED_AS[own])
    }
