"""LoRA on bare parameters, which PEFT calls `target_parameters`: experts' stacked matrices, and routers.

For a parameter of E matrices, `lora_A` is [E * rank, inputs] and `lora_B` is [outputs, rank * E]. Expert
`e` adds `scale * B.reshape(outputs, rank, E)[:, :, e] @ A.reshape(E, rank, inputs)[e]` to its matrix.
"""

import logging
from collections.abc import Collection, Mapping
from itertools import groupby

import attrs

from crosstune.errors import UserError
from crosstune.models.initial import Shape
from crosstune.models.patterns import Patterns, matches

logger = logging.getLogger(__name__)

FUSED = "gate_up_proj"
"""It holds two layers. Asked for as layers, it gets twice the rank and twice the alpha, as in PEFT."""
_LAYERS = {FUSED: (("gate_proj", "w1"), ("up_proj", "w3")), "down_proj": (("down_proj", "w2"),)}


@attrs.frozen(kw_only=True)
class ParameterLora:
    parameter: str
    holder: str
    """The module under whose name the adapter has the factors."""
    rank: int
    alpha: float
    scale: float


def layers_of(parameter: str) -> list[list[str]]:
    """For each linear layer that the parameter holds, the names by which `lora_target_modules` knows it."""
    module, _, own = parameter.rpartition(".")
    if own == "weight":
        return [[module]]
    return [
        [parameter, *(f"{module}{expert}.{name}" for name in names for expert in ("", ".0"))]
        for names in _LAYERS.get(own, ((own,),))
    ]


def aliases(parameter: str) -> list[str]:
    return [name for names in layers_of(parameter) for name in names]


def named_as_layers(patterns: Patterns, parameters: Mapping[str, Shape], linear: Collection[str]) -> set[str]:
    """The parameters that `lora_target_modules` asks for. A regular expression reaches no router."""
    chosen, halves = set(), []
    for parameter, shape in parameters.items():
        asked = [any(matches(patterns, name) for name in names) for names in layers_of(parameter)]
        if all(asked) and (len(shape) == 3 or not isinstance(patterns, str)):
            chosen.add(parameter)
        elif any(asked) and len(asked) > 1:
            halves.append(parameter)
    if halves:
        problem = f"`lora_target_modules` has only one of gate_proj and up_proj, which {halves[0]} joins"
        if not any(matches(patterns, name) for name in linear if matches(sum(_LAYERS[FUSED], ()), name)):
            raise UserError(f"{problem}. Name both.")
        logger.warning("%s, so that is not adapted. Name both to adapt it.", problem)
    return chosen


def holders(parameters: Collection[str]) -> dict[str, str]:
    """PEFT wraps a module once for each of its parameters, in their order, so the first is innermost."""
    found: dict[str, str] = {}
    for module, group in groupby(parameters, lambda name: name.rpartition(".")[0]):
        own = list(group)
        found |= {name: module + ".base_layer" * (len(own) - 1 - index) for index, name in enumerate(own)}
    return found
