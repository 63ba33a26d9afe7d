"""What the kernels that are compiled along with their block have in common."""

from abc import ABC, abstractmethod
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosstune.backend import Batch
from crosstune_torch.attention.kernel import Scores
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.tensors import to_device


class FusedAttention(ABC):
    """A `Kernel` that holds the batch's layout in tensors, so that a new layout needs no new graph."""

    def __init__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> None:
        self._segments = cache(partial(SegmentAttention, batch, device, causal=causal, window=window))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        attend = self._with_dropout if scores.dropout else self.fused
        return attend(query, key, value, scores)

    @abstractmethod
    def fused(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """As a `Kernel` is called, with no dropout."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_dropout(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        return self._segments()(query, key, value, scores)


def indices(array: Any, device: torch.device) -> Tensor:
    """In the 32 bits that the kernels read."""
    return to_device(np.ascontiguousarray(array), device).int()
