"""Attention in which every query sees every real key, as in a tower: a few large and plain products."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from crosstune_jax.attention.kernel import MASKED
from crosstune_jax.cpu import tuning
from crosstune_jax.mode import Mode, keep
from crosstune_jax.sharding import row_by_row

MOST_QUERIES = 512
"""Whose scores exist at once. The backward pass computes them again."""


def dense_attention(q: Array, k: Array, v: Array, real: Array, dropout: float, mode: Mode) -> Array:
    """Scaled queries, keys and values [R, P, heads, size], and which keys are real [R, P] -> like `q`."""
    keys = jax.random.split(mode.key(), (len(k), 1, k.shape[2])) if mode.training and dropout else None

    def one_row(by_head: tuple[Array, Array, Array, Array | None], real: Array) -> Array:
        *arrays, keys = by_head
        heads: Any = *(x.swapaxes(0, 1) for x in arrays), None if keys is None else keys[0]
        one_head = partial(_one_head, real=real, dropout=dropout)
        # A CPU's cache holds one head's scores, and an accelerator wants them all at once.
        out = jax.lax.map(one_head, heads) if tuning.traces_for_cpu() else jax.vmap(one_head)(heads)
        return jnp.swapaxes(out, 0, 1)

    return keep(row_by_row(one_row, (q, k, v, keys), real))


def _one_head(head: tuple[Array, Array, Array, Array | None], real: Array, dropout: float) -> Array:
    q, k, v, key = head
    count = next(n for n in range(min(len(q), MOST_QUERIES), 0, -1) if len(q) % n == 0)

    def some_queries(block: tuple[Array, Array]) -> Array:
        index, q = block
        scores = jnp.where(real, jnp.einsum("qd,kd->qk", q, k, preferred_element_type=jnp.float32), MASKED)
        weights = jnp.exp(scores - jax.lax.stop_gradient(tuning.row_max(scores)))
        dropped = Mode(seed=key).at(index).dropout(weights, dropout).astype(v.dtype)
        out = jnp.einsum("qk,kd->qd", dropped, v, preferred_element_type=jnp.float32)
        return (out / weights.sum(-1, keepdims=True)).astype(q.dtype)

    blocks = jnp.arange(len(q) // count), q.reshape(-1, count, q.shape[1])
    return jnp.reshape(jax.lax.map(jax.checkpoint(some_queries, prevent_cse=False), blocks), q.shape)
