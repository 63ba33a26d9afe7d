"""Splits a micro-batch's tokens over the ranks of one replica.

Rank `r` of N has the tokens `r, r + N, ...`, and so a like share of the targets and of each expert's work.
Only attention looks across tokens. Around it the ranks trade tokens for heads, as in DeepSpeed-Ulysses, so
that any kernel runs as it is: on the whole batch, for some of the heads.
"""

import math
from functools import partial
from typing import Any

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from crosstune.backend import Batch, ImageTokens
from crosstune_torch.attention.interface import Attend
from crosstune_torch.attention.kernel import Scores
from crosstune_torch.tensors import to_device


@attrs.frozen(eq=False)
class Part:
    """One rank's part of a micro-batch."""

    group: dist.ProcessGroup
    batch: Batch
    """On the host: this rank's tokens and outputs, for the body and the head. No loss can be taken of it."""
    whole: Batch
    """On the device, for the loss."""
    places: Tensor
    """Where each of its outputs is among the whole batch's."""
    outputs: int
    """How many the whole batch has."""

    @classmethod
    def of(cls, whole: Batch, group: dist.ProcessGroup, device: torch.device, *, pools: bool) -> "Part":
        sources = whole.pool_tokens if pools else whole.target_tokens
        places = np.flatnonzero(sources % group.size() == group.rank())
        # A spare output comes last, so that a rank with none of its own still has a backward pass.
        own = np.append(places, 0)
        tokens = np.append(sources[places] // group.size(), 0)
        outputs: dict[str, Any] = {"pool_tokens": tokens}
        if not pools:
            outputs = {
                "target_tokens": tokens,
                "target_ids": whole.target_ids[own],
                "target_weights": whole.target_weights[own],
                "target_values": {name: array[own] for name, array in whole.target_values.items()},
            }
        types, images = whole.token_type_ids, whole.image_tokens
        if images:
            images = images.padded(math.ceil(whole.sizes[0] / group.size()) * group.size())
        batch = attrs.evolve(
            whole,
            input_ids=own_tokens(whole.input_ids, group),
            position_ids=own_tokens(whole.position_ids, group),
            token_type_ids=None if types is None else own_tokens(types, group),
            image_tokens=images and ImageTokens._make(own_tokens(each, group) for each in images),
            **outputs,
        )
        move = partial(to_device, device=device)
        return cls(group, batch, whole.map(move), move(places), len(sources))

    def joined(self, output: Tensor) -> Tensor:
        """A head's output for the whole batch, of whose loss each of the N ranks is to take one Nth."""
        own = output[:-1]
        whole = own.new_zeros(self.outputs, *own.shape[1:]).index_copy(0, self.places, own.detach())
        dist.all_reduce(whole, group=self.group)
        # The other ranks' Nths have the same gradient as this one's, so it needn't be sent.
        return whole.index_add(0, self.places, (own - own.detach()) * self.group.size())


def own_tokens(array: Any, group: dist.ProcessGroup) -> Any:
    """[T, ...] This rank's rows, padded with a zero where another rank has one more."""
    padding = [(0, -len(array) % group.size())] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, padding)[group.rank() :: group.size()]


@attrs.frozen(eq=False)
class SplitAttention:
    """Takes and gives a rank's own tokens. `kernel` was built for the whole batch, which has `tokens`."""

    kernel: Attend
    group: dist.ProcessGroup
    tokens: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        ranks, heads, key_heads = self.group.size(), query.shape[1], key.shape[1]
        # Each rank must get whole groups of heads. Failing that, every query head gets keys of its own.
        copies = ranks // math.gcd(key_heads, ranks)
        copies = heads // key_heads if heads % (key_heads * copies) else copies
        if copies > 1:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
        if scores.sinks is not None:
            sinks = pad(scores.sinks, (0, -heads % ranks)).chunk(ranks)[self.group.rank()]
            scores = attrs.evolve(scores, sinks=sinks)
        output = self.kernel(self._own_heads(query), self._own_heads(key), self._own_heads(value), scores)
        return self._own_tokens(output)[:, :, :heads]

    def _own_heads(self, x: Tensor) -> Tensor:
        """[1, heads, T / N, D] -> [1, heads / N, T, D]"""
        ranks = self.group.size()
        by_receiver = pad(x[0], (0, 0, 0, 0, 0, -x.shape[1] % ranks)).unflatten(0, (ranks, -1))
        by_sender = _exchange(by_receiver, self.group)
        return by_sender.permute(1, 2, 0, 3).flatten(1, 2)[None, :, : self.tokens]

    def _own_tokens(self, x: Tensor) -> Tensor:
        """[1, T, heads / N, D] -> [1, T / N, heads, D]"""
        ranks = self.group.size()
        by_receiver = pad(x[0], (0, 0, 0, 0, 0, -self.tokens % ranks)).unflatten(0, (-1, ranks))
        by_sender = _exchange(by_receiver.transpose(0, 1), self.group)
        return by_sender.transpose(0, 1).flatten(1, 2)[None]


def _exchange(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _AllToAll.apply(x, group)  # type: ignore[no-untyped-call,no-any-return]


class _AllToAll(torch.autograd.Function):
    """[N, ...] Row `i` goes to rank `i`, and comes from it. That is its own transpose."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group, x = group, x.contiguous()
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x, group=group)
        return received

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _exchange(upstream, context.group), None
