"""Attention over a cache of pages. A page is stored once, and read once for several tokens that share it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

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


class _Chunk(NamedTuple):
    """N visits, on the device."""

    queries: Tensor
    """[N * Q]"""
    pages: Tensor
    """[N * P]"""
    mask: Tensor
    """[N, 1, Q, 1, P * PAGE] What is added to the scores."""


class PagedAttention:
    """Called as a `Kernel` is, by the layers of one pass that have this window."""

    def __init__(
        self,
        pages: Pages,
        visits: Sequence[Visits],
        device: torch.device,
        window: int | None,
        whole_images: bool = False,
    ) -> None:
        self._pages, most = pages, SCORES_AT_ONCE.get(device.type, DEFAULT_SCORES_AT_ONCE)
        chunks = [chunk for each in visits for chunk in _chunks(each, most, window, whole_images, device)]
        # A decode has one chunk of each shape, and those are merged in one go.
        self._groups = [
            (torch.cat([chunk.queries for chunk in group]), group)
            for group in (chunks[at : at + len(visits)] for at in range(0, len(chunks), len(visits)))
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        keys, values = self._pages.store(key[0].transpose(0, 1), value[0].transpose(0, 1))
        query = (query[0].transpose(0, 1) * scores.scale).unflatten(1, (keys.shape[1], -1)).contiguous()
        # A running softmax [T, key heads, group, 1]. A sink is a first score that has no value.
        peak = query.new_full((*query.shape[:3], 1), MASKED, dtype=torch.float32)
        if scores.sinks is not None:
            peak[:] = scores.sinks.view(peak.shape[1:])
        total, output = torch.ones_like(peak), peak.new_zeros(*query.shape[:3], values.shape[3])
        for queries, chunks in self._groups:
            parts = (_attend(query, keys, values, chunk, scores.soft_cap) for chunk in chunks)
            mixed, normalisers = map(torch.cat, zip(*parts, strict=True))
            higher = peak.scatter_reduce(
                0, queries.view(-1, 1, 1, 1).expand_as(normalisers), normalisers, "amax"
            )
            shares = normalisers.sub_(higher.index_select(0, queries)).exp_()
            rescale, peak = peak.sub_(higher).exp_(), higher
            total.mul_(rescale).index_add_(0, queries, shares)
            output.mul_(rescale).index_add_(0, queries, mixed.float().mul_(shares))
        return output.div_(total).flatten(1, 2)[None].to(query.dtype)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, chunk: _Chunk, cap: float | None
) -> tuple[Tensor, ...]:
    """Each visit by itself: its outputs [N * Q, key heads, group, D], and their log-sum-exps [..., 1]."""
    count, _, width = chunk.mask.shape[:3]

    def read(table: Tensor, rows: Tensor) -> Tensor:
        """[rows, key heads, X, D] -> [N, key heads, each visit's rows * X, D]"""
        chosen = table.index_select(0, rows)
        return (
            chosen if len(rows) == count else chosen.unflatten(0, (count, -1)).transpose(1, 2).flatten(2, 3)
        )

    logits = (read(query, chunk.queries) @ read(keys, chunk.pages).mT).float()
    if cap:
        logits = torch.tanh(logits / cap) * cap
    logits.unflatten(2, (width, -1)).add_(chunk.mask)
    weights = logits.softmax(-1)
    normalisers = logits.amax(-1, keepdim=True).sub_(weights.amax(-1, keepdim=True).log_())
    mixed = weights.to(values.dtype) @ read(values, chunk.pages)
    return tuple(x.unflatten(2, (width, -1)).transpose(1, 2).flatten(0, 1) for x in (mixed, normalisers))


def _chunks(
    visits: Visits, scores: int, window: int | None, whole_images: bool, device: torch.device
) -> Iterator[_Chunk]:
    size = max(1, scores // (visits.queries.shape[1] * visits.key_positions.shape[1]))
    for start in range(0, len(visits.queries), size):
        part = Visits._make(each[start : start + size] for each in visits)
        mask = np.where(part.sees(window, whole_images), np.float32(0), np.float32(MASKED))[:, None, :, None]
        yield _Chunk._make(to_device(x, device) for x in (part.queries.flatten(), part.pages.flatten(), mask))
