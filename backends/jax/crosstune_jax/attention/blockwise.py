"""Attention one pair of blocks at a time, in plain JAX, over only the pairs that some sample spans.

How many pairs there are is known only at run time, and such a loop can't be differentiated, so the backward
pass is written out. It follows FlashAttention: keep each query's log-sum-exp, and compute the scores again.
"""

from functools import partial
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
from jax import Array

from crosstune_jax.attention.kernel import (
    MASKED,
    Scope,
    Settings,
    listed,
    live_blocks,
    sees,
    sink_gradients,
    soft_cap,
    with_sinks,
)
from crosstune_jax.cpu.tuning import row_max
from crosstune_jax.mode import keep

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


class Plan(NamedTuple):
    scope: Scope
    key_blocks: Array
    """[blocks, blocks] For each block of queries, the blocks of keys that it needs come first."""
    counts: Array
    """[blocks] How many those are."""
    ahead: Array | None = None


@attrs.frozen
class Blockwise:
    architecture: Settings
    multiple: int = 64

    def why_not(self, platform: str) -> str | None:
        return None

    def plan(self, scope: Scope, ahead: Array | None = None) -> Plan:
        """Only this kernel takes `ahead` [T]: how many of the tokens after each it sees too."""
        return Plan(scope, *listed(live_blocks(scope, self.multiple, self.architecture.causal, ahead)), ahead)

    def __call__(
        self, q: Array, k: Array, v: Array, plan: Plan, key: Array | None, sinks: Array | None = None
    ) -> Array:
        blocks, kv_heads, size = len(plan.counts), k.shape[1], q.shape[2]

        def blocked(x: Array) -> Array:
            """[blocks, kv_heads, rows, size]. Query heads that share a key head are rows of one product."""
            x = x.reshape(blocks, self.multiple, kv_heads, -1, size).transpose(0, 2, 3, 1, 4)
            return x.reshape(blocks, kv_heads, -1, size)

        if sinks is not None:
            sinks = jnp.tile(jnp.repeat(sinks.reshape(kv_heads, -1), self.multiple, axis=1), (blocks, 1, 1))
        out = _attention(self, blocked(q), blocked(k), blocked(v), sinks, plan, key)
        out = out.reshape(blocks, kv_heads, -1, self.multiple, size).transpose(0, 3, 1, 2, 4)
        return out.reshape(q.shape)

    def scores(self, q: Array, k: Array, plan: Plan, i: Array, j: Array) -> Array:
        """[kv_heads, rows, block] Of the queries of block `i` for the keys of `j`, capped and masked."""
        block, scope = self.multiple, plan.scope

        def part(index: Array, shape: tuple[int, int]) -> tuple[Array, Scope]:
            ends, positions = (x.reshape(-1, *shape)[index] for x in (scope.ends, scope.positions))
            return index * block + jnp.arange(block).reshape(shape), Scope(ends, positions, scope.window)

        (queries, q_scope), (keys, k_scope) = part(i, (block, 1)), part(j, (1, block))
        ahead = None if plan.ahead is None else plan.ahead.reshape(-1, block, 1)[i]
        seen = sees(queries, keys, q_scope, k_scope, self.architecture.causal, ahead)
        scores = soft_cap(_einsum("hqd,hkd->hqk", q, k), self.architecture.attention_cap)
        return jnp.where(jnp.tile(seen, (q.shape[1] // block, 1)), scores, MASKED)

    def dropout(self, key: Array | None, i: Array, j: Array, shape: tuple[int, ...]) -> Array | float:
        """What multiplies the probabilities of one pair of blocks. Both passes draw the same."""
        if key is None:
            return 1.0
        survival = 1 - self.architecture.dropouts.attention
        key = jax.random.fold_in(jax.random.fold_in(key, i), j)
        return jax.random.bernoulli(key, survival, shape) / (survival or 1.0)


def _forward(
    kernel: Blockwise, q: Array, k: Array, v: Array, sinks: Array | None, plan: Plan, key: Array | None
) -> tuple[Array, Any]:
    def queries(block: tuple[Array, Array]) -> tuple[Array, Array]:
        i, q = block

        def add_keys(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (out, peak, total), j = state, plan.key_blocks[i, turn]
            scores = kernel.scores(q, k[j], plan, i, j)
            higher = jnp.maximum(peak, row_max(scores))
            weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
            dropped = (weights * kernel.dropout(key, i, j, weights.shape)).astype(v.dtype)
            out = fade * out + _einsum("hqk,hkd->hqd", dropped, v[j])
            return out, higher, fade * total + weights.sum(-1, keepdims=True)

        column = jnp.zeros((*q.shape[:-1], 1))
        out, peak, total = jax.lax.fori_loop(
            0, plan.counts[i], add_keys, (jnp.zeros(q.shape), column + MASKED, column)
        )
        return (out / total).astype(q.dtype), (peak + jnp.log(total))[..., 0]

    q, k, v = map(keep, (q, k, v))
    out, normalisers = jax.lax.map(queries, (jnp.arange(len(q)), q))
    out, normalisers = map(keep, with_sinks(out, normalisers, sinks))
    return out, (q, k, v, sinks, plan, key, out, normalisers)


def _backward(kernel: Blockwise, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, sinks, plan, key, out, normalisers = saved
    cap = kernel.architecture.attention_cap

    def queries(d_kv: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        i, q, d_out, normaliser, mean = block

        def add_keys(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (d_q, d_k, d_v), j = state, plan.key_blocks[i, turn]
            scores = kernel.scores(q, k[j], plan, i, j)
            weights = jnp.exp(scores - normaliser[..., None])
            dropout = kernel.dropout(key, i, j, scores.shape)
            d_scores = weights * (dropout * _einsum("hqd,hkd->hqk", d_out, v[j]) - mean[..., None])
            if cap is not None:
                d_scores *= 1 - jnp.square(jnp.maximum(scores / cap, -1))
            d_scores, dropped = d_scores.astype(q.dtype), (weights * dropout).astype(q.dtype)
            return (
                d_q + _einsum("hqk,hkd->hqd", d_scores, k[j]),
                _add_at(d_k, j, _einsum("hqk,hqd->hkd", d_scores, q)),
                _add_at(d_v, j, _einsum("hqk,hqd->hkd", dropped, d_out)),
            )

        d_q, d_k, d_v = jax.lax.fori_loop(0, plan.counts[i], add_keys, (jnp.zeros(q.shape), *d_kv))
        return (d_k, d_v), d_q.astype(q.dtype)

    # The mean, under a query's probabilities, of the gradient of those probabilities.
    means = (out.astype(jnp.float32) * d_out).sum(-1)
    blocks = (jnp.arange(len(q)), q, d_out, normalisers, means)
    (d_k, d_v), d_q = jax.lax.scan(queries, (jnp.zeros(k.shape), jnp.zeros(v.shape)), blocks)
    return (
        d_q,
        d_k.astype(k.dtype),
        d_v.astype(v.dtype),
        sink_gradients(sinks, normalisers, means),
        None,
        None,
    )


def _add_at(array: Array, index: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, array[index] + value, index, 0)  # type: ignore[no-any-return]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(
    kernel: Blockwise, q: Array, k: Array, v: Array, sinks: Array | None, plan: Plan, key: Array | None
) -> Array:
    return _forward(kernel, q, k, v, sinks, plan, key)[0]


_attention.defvjp(_forward, _backward)
