"""Attention over a cache of pages. A page is stored once, and read once for several tokens that share it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from crosstune.backend import PAGE, Visits
from crosstune_torch.attention.kernel import Scores
from crosstune_torch.tensors import to_device

MASKED = -1e30
"""The score of a hidden key. It is finite, so a visit in which a query sees nothing gives no NaN."""
SCORES_AT_ONCE = {"cuda": 2**22}
DEFAULT_SCORES_AT_ONCE = 2**16
"""For each head."""


class Pages:
    """Each attention layer's keys and values [pages, key heads, PAGE, D], made when it first runs."""

    def __init__(self, count: int) -> None:
        self._count, self._layers = count, list[tuple[Tensor, ...]]()

    @property
    def token_bytes(self) -> int:
        return sum(pool[0, :, 0].nbytes for layer in self._layers for pool in layer)

    def begin(self, slots: Tensor) -> None:
        """A pass whose tokens go to these slots. Layers are told apart by the order in which they come."""
        self._places, self._next = (slots // PAGE, slice(None), slots % PAGE), 0

    def store(self, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Add the next layer's, each [T, key heads, D], and give all that it has."""
        if self._next == len(self._layers):
            self._layers.append(
                tuple(x.new_zeros(self._count, x.shape[1], PAGE, x.shape[2]) for x in (key, value))
            )
        pools, self._next = self._layers[self._next], self._next + 1
        for pool, new in zip(pools, (key, value), strict=True):
            pool[self._places] = new
        return pools


class PagedAttention:
    """Called as a `Kernel` is, by the layers of one pass that have this window."""

    def __init__(
        self, pages: Pages, visits: Sequence[Visits], device: torch.device, window: int | None
    ) -> None:
        self._pages = pages
        self._chunks = [
            (
                to_device(chunk.queries.flatten(), device),
                to_device(chunk.pages.flatten(), device),
                to_device(
                    np.where(chunk.sees(window), np.float32(0), np.float32(MASKED))[:, None, :, None], device
                ),
            )
            for each in visits
            for chunk in _chunks(each, SCORES_AT_ONCE.get(device.type, DEFAULT_SCORES_AT_ONCE))
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        keys, values = self._pages.store(key[0].transpose(0, 1), value[0].transpose(0, 1))
        query = (query[0].transpose(0, 1) * scores.scale).unflatten(1, (keys.shape[1], -1)).contiguous()
        # A running softmax [T, key heads, group, 1]. A sink is a first score that has no value.
        peak = query.new_full((*query.shape[:3], 1), MASKED, dtype=torch.float32)
        if scores.sinks is not None:
            peak[:] = scores.sinks.view(peak.shape[1:])
        total, output = torch.ones_like(peak), peak.new_zeros(*query.shape[:3], values.shape[3])
        for queries, pages, mask in self._chunks:
            logits = _logits(query, keys, queries, pages, mask, scores.soft_cap)
            count, heads, width, group, _ = logits.shape
            peaks = logits.amax(-1, keepdim=True).transpose(1, 2).flatten(0, 1)
            higher = peak.scatter_reduce(0, queries.view(-1, 1, 1, 1).expand_as(peaks), peaks, "amax")
            own = higher.index_select(0, queries).view(count, width, heads, group, 1).transpose(1, 2)
            weights = logits.sub_(own).exp_()
            mixed = weights.flatten(2, 3).to(values.dtype) @ _read(values, pages, count)
            rescale, peak = peak.sub_(higher).exp_(), higher
            for running, part in (
                (total, weights.sum(-1, keepdim=True)),
                (output, mixed.unflatten(2, (width, group))),
            ):
                running.mul_(rescale).index_add_(0, queries, part.transpose(1, 2).flatten(0, 1).float())
        return output.div_(total).flatten(1, 2)[None].to(query.dtype)


def _logits(
    query: Tensor, keys: Tensor, queries: Tensor, pages: Tensor, mask: Tensor, cap: float | None
) -> Tensor:
    """fp32 [N, key heads, Q, group, P * PAGE]"""
    count, _, width = mask.shape[:3]
    asking = query.index_select(0, queries).unflatten(0, (count, width)).transpose(1, 2).flatten(2, 3)
    logits: Tensor = (asking @ _read(keys, pages, count).mT).float().unflatten(2, (width, -1))
    if cap:
        logits = torch.tanh(logits / cap) * cap
    return logits.add_(mask)


def _read(pool: Tensor, pages: Tensor, count: int) -> Tensor:
    """[N, key heads, P * PAGE, D]"""
    return pool.index_select(0, pages).unflatten(0, (count, -1)).transpose(1, 2).flatten(2, 3)


def _chunks(visits: Visits, scores: int) -> Iterator[Visits]:
    size = max(1, scores // (visits.queries.shape[1] * visits.key_positions.shape[1]))
    for start in range(0, len(visits.queries), size):
        yield Visits._make(each[start : start + size] for each in visits)
