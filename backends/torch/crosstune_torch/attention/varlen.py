"""Flash attention over sequences that lie end to end. It needs half precision, and a GPU from Ampere on."""

import inspect
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from crosstune.backend import Batch
from crosstune_torch.attention.fused import FusedAttention, indices
from crosstune_torch.attention.kernel import Scores

GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""torch 2.11 takes grouped keys without being told."""


class VarlenAttention(FusedAttention):
    """It has no trees, no soft cap and no sinks."""

    def __init__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> None:
        super().__init__(batch, device, causal=causal, window=window)
        bounds = np.unique(np.r_[0, batch.ends])
        self._bounds, self._longest = indices(bounds, device), int(np.diff(bounds).max())
        self._reach = (window - 1 if window else -1, 0 if causal else -1)

    def fused(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        query, key, value = (x[0].transpose(0, 1).contiguous() for x in (query, key, value))
        layout = (self._bounds, self._bounds, self._longest, self._longest)
        settings: dict[str, Any] = {"scale": scores.scale, "window_size": self._reach, **GROUPED}
        return cast(Tensor, varlen_attn(query, key, value, *layout, **settings))[None]
