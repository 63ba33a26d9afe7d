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
    tensors = adapted.tensors if adapted else dict(model.named_parameters())
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    naming, first = Naming(None if adapted else model), {tensor: name for name, tensor in trained.items()}
    tied: dict[str, list[str]] = {}
    for name, tensor in () if adapted else model.named_parameters(remove_duplicate=False):
        if first.get(tensor, name) != name:
            tied.setdefault(first[tensor], []).extend(naming.parts(name, tensor))
    stored = {name: naming.parts(name, tensor) for name, tensor in trained.items()}
    frozen = spec.freeze.among(stored, tied, adapted.adapter if adapted else None, strict=strict)
    return [tensor.requires_grad_(False) for name, tensor in trained.items() if name in frozen]
