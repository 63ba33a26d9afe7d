"""An embedding that the head shares, trained with one gradient of the vocabulary's size and not three."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def sparse_lookup(model: Any) -> Iterator[None]:
    """For one forward and backward pass, add the lookup's few rows to the head's gradient."""
    lookup, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = type(lookup) is nn.Embedding and type(head) is nn.Linear and head.weight is lookup.weight
    if not tied or lookup.sparse or not lookup.weight.requires_grad:
        yield
        return
    weight, lookup.sparse = lookup.weight, True
    lookup._parameters["weight"], head._parameters["weight"] = _Twice.apply(weight)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        lookup.weight = head.weight = weight
        lookup.sparse = False


class _Twice(torch.autograd.Function):
    """Sums in place, where autograd would copy. Made first, it runs last, when no one else needs the two."""

    @staticmethod
    def forward(context: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    def backward(context: Any, of_lookup: Tensor, of_head: Tensor) -> Tensor:
        return of_head.add_(of_lookup)
