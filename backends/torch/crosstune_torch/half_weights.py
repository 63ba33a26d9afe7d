"""Half-precision copies of a block's trained matrices, made once a step.

Autocast would cast a linear layer's weight in each micro-batch, and would leave stacked experts in fp32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from crosstune_torch.experts import stacked_experts


class HalfWeights:
    def __init__(self, block: nn.Module, dtype: torch.dtype | None) -> None:
        """With no `dtype`, there is nothing to cast."""
        owners = [*(m for m in block.modules() if type(m) is nn.Linear), *stacked_experts(block)]
        self._dtype, self._copies = dtype, dict[Tensor, Tensor]()
        self._places = [
            (module._parameters, name)
            for module in owners
            for name, weight in module.named_parameters(recurse=False)
            if dtype and weight.dtype == torch.float32
        ]

    @contextmanager
    def in_place(self, *, keep: bool) -> Iterator[None]:
        """Inside, the block reads the copies, and its weights get their gradients.

        With `keep`, the next call has the same copies, unless `forget` comes first.
        """
        weights: list[Any] = [parameters[name] for parameters, name in self._places]
        try:
            for (parameters, name), weight in zip(self._places, weights, strict=True):
                if weight not in self._copies:
                    self._copies[weight] = weight.detach().to(self._dtype)
                parameters[name] = _Copy.apply(weight, self._copies[weight])  # type: ignore[no-untyped-call]
            yield
        finally:
            for (parameters, name), weight in zip(self._places, weights, strict=True):
                parameters[name] = weight
            if not keep:
                self.forget()

    def forget(self) -> None:
        self._copies.clear()


class _Copy(torch.autograd.Function):
    """A cast whose result is already there. Autograd gives the gradient its weight's dtype."""

    @staticmethod
    def forward(context: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
