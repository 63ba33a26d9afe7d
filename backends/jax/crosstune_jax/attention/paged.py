"""Attention over a cache of pages. A page is stored once, and read once for several tokens that share it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from crosstune.backend import PAGE, Visits
from crosstune_jax.attention.kernel import MASKED, soft_cap


class Softmax(NamedTuple):
    """Of T tokens, over the keys that they have visited so far."""

    peak: Array
    """[T, group, 1]"""
    total: Array
    """[T, group, 1]"""
    output: Array
    """[T, group, size]"""


def store(pool: Array, layer: Array, slots: Array, new: Array) -> Array:
    """One key head's pool [layers, pages, PAGE, size], with `new` [T, size] in it."""
    return pool.at[layer, slots // PAGE, slots % PAGE].set(new)


def paged_attention(
    q: Array,
    keys: Array,
    values: Array,
    sinks: Array,
    visits: Sequence[Visits],
    *,
    chunks: Array,
    layer: Array,
    window: Array,
    cap: float | None,
    whole_images: bool = False,
) -> Array:
    """Scaled queries [T, group, size] of one key head, with its pools and `sinks` [group] -> the same shape.

    Each of `visits` has a leading axis of chunks, and `chunks` says how many of those are in use.
    """

    def visit(all_chunks: Visits, index: Array, before: Softmax) -> Softmax:
        chunk = Visits._make(each[index] for each in all_chunks)
        k, v = (pool[layer, chunk.pages].reshape(*chunk.key_positions.shape, -1) for pool in (keys, values))
        scores = jnp.einsum("nqgd,nkd->nqgk", q[chunk.queries], k, preferred_element_type=jnp.float32)
        scores = jnp.where(chunk.sees(window, whole_images)[:, :, None], soft_cap(scores, cap), 2 * MASKED)
        peak = before.peak.at[chunk.queries].max(scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - peak[chunk.queries]), jnp.exp(before.peak - peak)
        mixed = jnp.einsum("nqgk,nkd->nqgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        total = (before.total * rescale).at[chunk.queries].add(weights.sum(-1, keepdims=True))
        return Softmax(peak, total, (before.output * rescale).at[chunk.queries].add(mixed))

    # A sink is a first score that has no value. Without one, the first real score outweighs `MASKED`.
    peak = jnp.broadcast_to(sinks[:, None].astype(jnp.float32), (*q.shape[:2], 1))
    softmax = Softmax(peak, jnp.ones_like(peak), jnp.zeros(q.shape, jnp.float32))
    for count, each in zip(chunks, visits, strict=True):
        softmax = jax.lax.fori_loop(0, count, partial(visit, each), softmax)
    return (softmax.output / softmax.total).astype(q.dtype)
