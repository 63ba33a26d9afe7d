"""Attention as one SDPA call for each run of tokens, over the keys that the run can see."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from crosstune.backend import Batch
from crosstune_torch.attention.cpu_tree import key_runs, suits, tree_attention
from crosstune_torch.attention.kernel import Scores

MERGE_UP_TO = 64
"""Below this many tokens, a call costs more than the scores that a shared mask wastes."""
MASKED_QUERIES = 512
"""The most queries in a call that needs a mask, which bounds what a window wastes."""


class SegmentAttention:
    """Works on every device. A whole sequence needs no mask; a branch of a tree gathers its ancestors."""

    def __init__(
        self,
        batch: Batch,
        device: torch.device,
        *,
        causal: bool,
        window: int | None,
        whole_images: bool = False,
    ) -> None:
        """With `whole_images`, a token of an image also sees the rest of it."""
        ends, positions = batch.ends, batch.position_ids
        last_seen = np.arange(len(ends)) + (
            batch.image_tokens.ahead if whole_images and batch.image_tokens else 0
        )
        self._causal = causal
        sees_all_before = causal and positions.max() < (window or np.inf) and not whole_images
        self._runs = key_runs(ends) if device.type == "cpu" and sees_all_before else []
        self._masks: list[Tensor | None] = []
        self._query_counts: list[int] = []
        key_lists = []
        for start, stop, whole in _blocks(batch, window, last_seen):
            queries = keys = np.arange(start, stop)
            mask = None
            if not whole:
                if causal:
                    near = positions[:start] > positions[start:stop].min() - (window or len(ends))
                    own = np.arange(start, last_seen[start:stop].max() + 1)
                    keys = np.concatenate([np.flatnonzero((ends[:start] > start) & near), own])
                    seen = (keys <= last_seen[queries, None]) & (queries[:, None] < ends[keys])
                else:
                    seen = ends[queries, None] == ends[keys]
                if window:
                    seen &= positions[queries, None] - positions[keys] < window
                mask = torch.from_numpy(np.where(seen, np.float32(0), np.float32(-np.inf))).to(
                    device, non_blocking=True
                )
            self._masks.append(mask)
            self._query_counts.append(stop - start)
            key_lists.append(keys)
        self._key_counts = [len(keys) for keys in key_lists]
        gathers = self._key_counts != self._query_counts
        self._keys = (
            torch.from_numpy(np.concatenate(key_lists)).to(device, non_blocking=True) if gathers else None
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        is_plain = not scores.dropout and scores.soft_cap is None and scores.sinks is None
        if self._runs and is_plain and suits(query.dtype) and key.shape == value.shape:
            return tree_attention(query, key, value, self._runs, scores.scale)
        # Tokens first. One gather and one split each, whose gradients are one scatter and one concatenation.
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        if self._keys is not None:
            key, value = key.index_select(1, self._keys), value.index_select(1, self._keys)
        self._masks = [mask if mask is None else mask.to(query.dtype) for mask in self._masks]
        parts = (
            query.split(self._query_counts, 1),
            key.split(self._key_counts, 1),
            value.split(self._key_counts, 1),
        )
        outputs = [
            self._attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, scores).transpose(
                1, 2
            )
            for q, k, v, mask in zip(*parts, self._masks, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scores: Scores
    ) -> Tensor:
        causal = self._causal and mask is None
        if scores.soft_cap is None and scores.sinks is None:
            grouped = query.shape[1] != key.shape[1]
            return functional.scaled_dot_product_attention(
                query, key, value, mask, scores.dropout, causal, scale=scores.scale, enable_gqa=grouped
            )
        # SDPA has neither feature. Spell it out, a few queries at a time, and keep no scores.
        outputs = []
        for start in range(0, query.shape[2], MASKED_QUERIES):
            stop = start + MASKED_QUERIES
            visible = (x[:, :, :stop] if causal else x for x in (key, value))
            arguments = (query[:, :, start:stop], *visible, mask, causal, scores)
            outputs.append(checkpoint(_spelled_out, *arguments, use_reentrant=False))
        return torch.cat(outputs, 2)


def _spelled_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scores: Scores
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = (query @ key.transpose(2, 3)).float() * scores.scale
    if scores.soft_cap:
        logits = torch.tanh(logits / scores.soft_cap) * scores.soft_cap
    if causal:
        mask = torch.full_like(logits[0, 0], -torch.inf).triu(key.shape[2] - query.shape[2] + 1)
    if mask is not None:
        logits = logits + mask
    if scores.sinks is not None:
        logits = torch.cat([logits, scores.sinks.float()[None, :, None, None].expand_as(logits[..., :1])], -1)
    weights = logits.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return functional.dropout(weights, scores.dropout) @ value


def _blocks(batch: Batch, window: int | None, last_seen: Any) -> Iterator[tuple[int, int, bool]]:
    """(start, stop, whole) for each call. A whole block is one sequence from its start, within the window."""
    positions = batch.position_ids
    # Depth first, a token follows its parent unless it starts a new sequence or a new branch.
    runs = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    cuts = [0]
    for boundary, following in pairwise(runs[1:]):
        if following - cuts[-1] > MERGE_UP_TO:
            cuts.append(boundary)
    for start, stop in pairwise([*cuts, len(positions)]):
        length = stop - start
        is_sequence = positions[start] == 0 and positions[stop - 1] == length - 1
        is_causal = (last_seen[start:stop] == np.arange(start, stop)).all()
        if is_sequence and is_causal and length <= (window or length):
            yield start, stop, True
        else:
            yield from (
                (at, min(at + MASKED_QUERIES, stop), False) for at in range(start, stop, MASKED_QUERIES)
            )
