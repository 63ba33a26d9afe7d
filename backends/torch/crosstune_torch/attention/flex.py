"""FlexAttention, with a block mask made on the host from `ends`. Its backward pass needs a GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from crosstune.backend import Batch
from crosstune_torch.attention.fused import FusedAttention, indices
from crosstune_torch.attention.kernel import Scores
from crosstune_torch.compiling import run_compiled

BLOCK = 128


class FlexAttention(FusedAttention):
    def __init__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> None:
        super().__init__(batch, device, causal=causal, window=window)
        # One block, or no padding, would each be compiled apart.
        total = max(2, batch.sizes[0] // BLOCK + 1) * BLOCK
        padded = batch.padded(tokens=total)
        ends, positions = indices(padded.ends, device), indices(padded.position_ids, device)
        # The first position that no longer sees each key. As a tensor, it serves with and without a window.
        horizons = positions + (window or total)

        def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if not causal:
                return ends[query] == ends[key]
            return (key <= query) & (query < ends[key]) & (positions[query] < horizons[key])

        some, every = visible_blocks(padded, causal=causal, window=window)
        partly = [indices(part[None, None], device) for part in _listed(some & ~every)]
        fully = [indices(part[None, None], device) for part in _listed(every)]
        self._mask = BlockMask.from_kv_blocks(partly[0], partly[1], fully[0], fully[1], BLOCK, sees)

    def fused(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        if torch.compiler.is_compiling():
            return _attend(query, key, value, scores, self._mask)
        # Uncompiled, it would hold every score of the batch.
        return run_compiled(_attend, query, key, value, scores, self._mask, whole=True)  # type: ignore[no-any-return]


def _attend(query: Tensor, key: Tensor, value: Tensor, scores: Scores, mask: BlockMask) -> Tensor:
    tokens, cap = query.shape[2], scores.soft_cap
    padding = (0, 0, 0, mask.seq_lengths[0] - tokens)
    query, key, value = (torch.nn.functional.pad(x, padding) for x in (query, key, value))
    capped = (lambda score, _batch, _head, _query, _key: torch.tanh(score / cap) * cap) if cap else None
    grouped, wanted = query.shape[1] != key.shape[1], AuxRequest(lse=scores.sinks is not None)
    output, found = flex_attention(query, key, value, capped, mask, scores.scale, grouped, return_aux=wanted)
    if scores.sinks is not None:
        assert found.lse is not None
        # The keys keep the share exp(lse) / (exp(lse) + exp(sink)) of the probability.
        output = (output * torch.sigmoid(found.lse - scores.sinks[:, None])[..., None]).to(output.dtype)
    return output[:, :, :tokens].transpose(1, 2)


def visible_blocks(batch: Batch, *, causal: bool, window: int | None) -> tuple[Any, Any]:
    """[query blocks, key blocks] Where some query may see some key, and where every one surely sees all."""
    ends, positions = batch.ends.reshape(-1, BLOCK), batch.position_ids.reshape(-1, BLOCK)
    starts = np.arange(len(ends)) * BLOCK
    some = (starts <= starts[:, None]) & (starts[:, None] < ends.max(1))
    every = (starts < starts[:, None]) & (starts[:, None] + BLOCK <= ends.min(1))
    if not causal:
        return some | some.T, every | every.T
    if window:
        some &= positions.min(1)[:, None] - positions.max(1) < window
        every &= positions.max(1)[:, None] - positions.min(1) < window
    return some, every


def _listed(blocks: Any) -> tuple[Any, Any]:
    return blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
