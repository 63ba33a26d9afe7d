"""Applies the core's `freeze` to the outline of a model, whose stacks train whole or not at all."""

import re

from crosstune.backend import ADAPTER_PREFIX, ModelSpec
from crosstune_jax.models.model import Model
from crosstune_jax.weight import weights

_LAYER = re.compile(r".*\{\d*\}")


def frozen_tensors(model: Model, spec: ModelSpec) -> frozenset[str]:
    if not spec.freeze:
        return frozenset()
    naming, parts = model.origin.naming, model.architecture.parts
    stored = {
        name: naming.parts(name, weight.tensor_shape)
        for weight in model.trained().values()
        for _, name in weight.label.tensors()
    }
    tied = {}
    if model.lm_head is not None and model.lm_head.weight is model.embed_tokens.weight:
        tied[f"{parts['embed_tokens']}.weight"] = [naming.renamed(f"{parts['lm_head']}.weight")]
    return frozenset(spec.freeze.among(stored, tied, model.origin.adapter))


def layer_marks(model: Model, frozen: frozenset[str]) -> dict[str, frozenset[str]]:
    """For each layer, by name: those of its stacks that are frozen in it and trained in another layer."""
    marks: dict[str, frozenset[str]] = {}
    for label in (weight.label for weight in weights(model).values()):
        names = [name for _, name in label.tensors()]
        if (layer := _LAYER.match(label.name)) and not frozen.issuperset(names):
            for name in frozen.intersection(names):
                own = name.removesuffix(label.name[layer.end() :]).removeprefix(ADAPTER_PREFIX)
                marks[own] = marks.get(own, frozenset()) | {label.name}
    return marks
