"""Applies the core's `freeze` to a model."""

from typing import Any

from torch import Tensor

from crosstune.backend import ModelSpec
from crosstune_torch.lora import Adapted
from crosstune_torch.names import Naming


def freeze(model: Any, adapted: Adapted | None, spec: ModelSpec, *, strict: bool) -> list[Tensor]:
    """Gives the tensors that it froze."""
    if not spec.freeze:
        return []
    tensors = adapted.tensors if adapted else dict(model.named_parameters(remove_duplicate=False))
    parts, trained = Naming(None if adapted else model).parts(tensors), dict[Tensor, list[str]]()
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            trained.setdefault(tensor, []).append(name)
    stored = {first: parts[first] for first, *_ in trained.values()}
    tied = {first: [part for name in others for part in parts[name]] for first, *others in trained.values()}
    frozen = spec.freeze.among(stored, tied, adapted.adapter if adapted else None, strict=strict)
    return [tensors[name].requires_grad_(False) for name in sorted(frozen)]
