"""Causal attention over a prefix tree on a CPU, with no mask and no copy of a shared key.

Depth first, the queries that see a run of keys are the run itself and the tokens that follow it to the end of
its subtree. That is one causal call of the flash kernel. Calls are joined by their log-sum-exps, and the
kernel's backward pass, given the joined results, yields each call's share of the gradient.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

MOST_KEYS = 128
"""The kernel computes blocks of 512 keys whole, hidden scores too, so shorter runs waste less."""
MOST_QUERIES = 1024
"""With more than this, joining costs more than shorter runs save."""
FEWEST_KEYS = 16
"""On average. Below this, the calls cost more than a mask would."""


class Run(NamedTuple):
    keys: slice
    queries: slice
    is_first: bool
    """No earlier run has these queries."""


def key_runs(ends: NDArray[Any]) -> list[Run]:
    """In order, or none if they would be too many."""
    runs: list[Run] = []
    covered = 0
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]):
        end = int(ends[start])
        parts = 1 if end - start > MOST_QUERIES else -(-(stop - start) // MOST_KEYS)
        for first, last in pairwise(np.linspace(start, stop, parts + 1).astype(int).tolist()):
            runs.append(Run(slice(first, last), slice(first, end), end > covered))
            covered = max(covered, end)
    return runs if len(ends) >= FEWEST_KEYS * len(runs) else []


def suits(dtype: torch.dtype) -> bool:
    """It computes in fp32. Without AMX, that is also twice as fast as the kernel is in bf16."""
    if dtype == torch.bfloat16:
        capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
        return not capabilities.get("amx_bf16")
    return dtype == torch.float32


def tree_attention(query: Tensor, key: Tensor, value: Tensor, runs: list[Run], scale: float) -> Tensor:
    """[1, heads, T, D] and twice [1, key heads, T, D] -> [1, T, heads, D]"""
    inputs = ((x if x.stride(-1) == 1 else x.contiguous()).float() for x in (query, key, value))
    output: Tensor = _TreeAttention.apply(*inputs, runs, scale)  # type: ignore[no-untyped-call]
    return output.to(query.dtype)


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, runs: Any, scale: float) -> Tensor:
        _, heads, tokens, size = query.shape
        output, log_sums = query.new_empty(1, tokens, heads, size), query.new_empty(1, tokens, heads)
        context.save_for_backward(query, key, value, output, log_sums)
        context.runs, context.scale = runs, scale
        q, k, v, joined, totals = _by_key_head(query, key, value, *_heads_first(output, log_sums))
        for keys, queries, is_first in runs:
            part, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, queries], k[:, :, keys], v[:, :, keys], is_causal=True, scale=scale
            )
            if is_first:
                joined[:, :, queries], totals[:, :, queries] = part, log_sum
            else:
                total = totals[:, :, queries]
                joined[:, :, queries].lerp_(part, (log_sum - total).sigmoid_()[..., None])
                torch.logaddexp(total, log_sum, out=total)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = context.saved_tensors
        of_query, of_key, of_value = map(torch.empty_like, (query, key, value))
        others = of_query, *_heads_first(upstream.contiguous(), output, log_sums)
        q, k, v, of_q, of_joined, joined, totals = _by_key_head(query, key, value, *others)
        for keys, queries, is_first in context.runs:
            part, of_k, of_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(x[:, :, queries] for x in (of_joined, q)),
                *(x[:, :, keys] for x in (k, v)),
                *(x[:, :, queries] for x in (joined, totals)),
                dropout_p=0.0,
                is_causal=True,
                scale=context.scale,
            )
            (Tensor.copy_ if is_first else Tensor.add_)(of_q[:, :, queries], part)
            of_key[0, :, keys], of_value[0, :, keys] = of_k.sum(1), of_v.sum(1)
        return of_query, of_key, of_value, None, None


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _by_key_head(query: Tensor, key: Tensor, value: Tensor, *like_query: Tensor) -> list[Tensor]:
    """Views [key heads, group, T, ...]. The kernel's own grouping would give a thread a whole key head."""
    query, *others = (x[0].unflatten(0, (key.shape[1], -1)) for x in (query, *like_query))
    return [query, *(x[0, :, None].expand(-1, query.shape[1], -1, -1) for x in (key, value)), *others]
