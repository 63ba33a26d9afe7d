"""Fused attention for GPUs: the blockwise algorithm as three Pallas Triton kernels.

It has the soft caps, sinks and fp32 that cuDNN lacks, but jax 0.11 deprecates Pallas on Triton, so it runs
only when asked for. It has never run on a GPU: it is tested in interpret mode and lowered for CUDA, and
`choice.py` compares it with blockwise attention before each use.
"""

from functools import partial
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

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
from crosstune_jax.mode import keep

Ref = Any
"""A kernel's view of an array. A program has the whole plan, and one head of everything else."""


class Plan(NamedTuple):
    scope: Scope
    key_blocks: tuple[Array, Array]
    """For each block of queries, the blocks of keys that it needs, and how many."""
    query_blocks: tuple[Array, Array]
    """The same the other way round."""


@attrs.frozen
class Triton:
    architecture: Settings
    multiple: int = 64
    interpret: bool = False
    """Emulate the kernels, on any device."""

    def why_not(self, platform: str) -> str | None:
        if platform != "gpu" and not self.interpret:
            return "it needs a GPU"
        return "it has no attention dropout" if self.architecture.dropouts.attention else None

    def plan(self, scope: Scope) -> Plan:
        live = live_blocks(scope, self.multiple, self.architecture.causal)
        return Plan(scope._replace(window=scope.window[None]), listed(live), listed(live.T))

    def __call__(
        self, q: Array, k: Array, v: Array, plan: Plan, key: Array | None, sinks: Array | None = None
    ) -> Array:
        # Triton's tiles are powers of two, and at least 16.
        size = q.shape[-1]
        extra = ((0, 0), (0, 0), (0, max(16, pl.next_power_of_2(size)) - size))
        q, k, v = (jnp.pad(x.swapaxes(0, 1), extra) for x in (q, k, v))
        sinks = None if sinks is None else jnp.broadcast_to(sinks[:, None], q.shape[:2])
        return _attention(self, q, k, v, sinks, plan)[..., :size].swapaxes(0, 1)

    def launch(self, program: Any, plan: Plan, inputs: tuple[Array, ...], outputs: list[Any]) -> Any:
        """Run `program(self, plan, *inputs, *outputs)` for each block of tokens and each query head."""
        heads, tokens = inputs[0].shape[:2]

        def one_head(x: Any) -> pl.BlockSpec:
            group, rest = heads // x.shape[0], (0,) * (x.ndim - 1)
            return pl.BlockSpec((None, *x.shape[1:]), lambda block, head: (jax.lax.div(head, group), *rest))

        whole = jax.tree.map(lambda x: pl.BlockSpec(x.shape, lambda block, head: (0,) * x.ndim), plan)
        return pl.pallas_call(
            partial(program, self),
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            grid=(tokens // self.multiple, heads),
            in_specs=[whole, *map(one_head, inputs)],
            out_specs=list(map(one_head, outputs)),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            interpret=self.interpret,
            name=f"attention{program.__name__}",
        )(plan, *inputs)

    def rows(self, block: Array) -> Any:
        return pl.ds(block * self.multiple, self.multiple)

    def scores(self, q: Array, k: Array, scope: Scope, i: Array, j: Array) -> Array:
        """[block, block] Of the queries of block `i` for the keys of block `j`, capped and masked."""

        def part(block: Array, axis: int) -> tuple[Array, Scope]:
            place = block * self.multiple + jnp.arange(self.multiple)
            each = place, scope.ends[self.rows(block)], scope.positions[self.rows(block)]
            place, ends, positions = (jnp.expand_dims(x, axis) for x in each)
            return place, Scope(ends, positions, scope.window[0])

        (queries, q_scope), (keys, k_scope) = part(i, 1), part(j, 0)
        seen = sees(queries, keys, q_scope, k_scope, self.architecture.causal)
        return jnp.where(seen, soft_cap(_dot(q, k.T), self.architecture.attention_cap), MASKED)

    def pair(self, plan: Plan, saved: tuple[Ref, ...], i: Array, j: Array) -> tuple[Array, Array]:
        """The probabilities of one pair of blocks, and the gradient of their scores."""
        (q, k, v, d_out, normalisers, means), mine, theirs = saved, self.rows(i), self.rows(j)
        scores = self.scores(q[mine, :], k[theirs, :], plan.scope, i, j)
        weights = jnp.exp(scores - normalisers[mine][:, None])
        d_scores = weights * (_dot(d_out[mine, :], v[theirs, :].T) - means[mine][:, None])
        if (cap := self.architecture.attention_cap) is not None:
            d_scores *= 1 - jnp.square(jnp.maximum(scores / cap, -1))
        return weights.astype(q.dtype), d_scores.astype(q.dtype)


def _values(kernel: Triton, plan: Plan, q: Ref, k: Ref, v: Ref, out: Ref, normalisers: Ref) -> None:
    i, (blocks, counts) = pl.program_id(0), plan.key_blocks
    queries = q[kernel.rows(i), :]

    def add_keys(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (summed, peak, total), j = state, blocks[i, turn]
        scores = kernel.scores(queries, k[kernel.rows(j), :], plan.scope, i, j)
        higher = jnp.maximum(peak, scores.max(1))
        weights, fade = jnp.exp(scores - higher[:, None]), jnp.exp(peak - higher)
        summed = fade[:, None] * summed + _dot(weights.astype(v.dtype), v[kernel.rows(j), :])
        return summed, higher, fade * total + weights.sum(1)

    start = jnp.zeros(queries.shape), jnp.full(len(queries), MASKED, jnp.float32), jnp.zeros(len(queries))
    summed, peak, total = jax.lax.fori_loop(0, counts[i], add_keys, start)
    out[kernel.rows(i), :] = (summed / total[:, None]).astype(out.dtype)
    normalisers[kernel.rows(i)] = peak + jnp.log(total)


def _query_gradients(kernel: Triton, plan: Plan, *refs: Ref) -> None:
    i, (blocks, counts), k, d_q = pl.program_id(0), plan.key_blocks, refs[1], refs[-1]

    def add_keys(turn: Array, summed: Array) -> Array:
        j = blocks[i, turn]
        return summed + _dot(kernel.pair(plan, refs[:-1], i, j)[1], k[kernel.rows(j), :])

    summed = jax.lax.fori_loop(0, counts[i], add_keys, jnp.zeros((kernel.multiple, k.shape[1])))
    d_q[kernel.rows(i), :] = summed.astype(d_q.dtype)


def _key_gradients(kernel: Triton, plan: Plan, *refs: Ref) -> None:
    j, (blocks, counts), q, d_out = pl.program_id(0), plan.query_blocks, refs[0], refs[3]

    def add_queries(turn: Array, summed: tuple[Array, Array]) -> tuple[Array, Array]:
        i = blocks[j, turn]
        weights, d_scores = kernel.pair(plan, refs[:-2], i, j)
        rows = kernel.rows(i)
        return summed[0] + _dot(d_scores.T, q[rows, :]), summed[1] + _dot(weights.T, d_out[rows, :])

    zeros = jnp.zeros((kernel.multiple, q.shape[1]))
    for ref, summed in zip(
        refs[-2:], jax.lax.fori_loop(0, counts[j], add_queries, (zeros, zeros)), strict=True
    ):
        ref[kernel.rows(j), :] = summed


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _forward(
    kernel: Triton, q: Array, k: Array, v: Array, sinks: Array | None, plan: Plan
) -> tuple[Array, Any]:
    """The sinks are [heads, T], and the rest [heads, T, size]."""
    shapes = [q, jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)]
    out, normalisers = kernel.launch(_values, plan, (q, k, v), shapes)
    out, normalisers = map(keep, with_sinks(out, normalisers, sinks))
    return out, (q, k, v, sinks, plan, out, normalisers)


def _backward(kernel: Triton, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, sinks, plan, out, normalisers = saved
    means = (out.astype(jnp.float32) * d_out).sum(-1)
    inputs = q, k, v, d_out, normalisers, means
    (d_q,) = kernel.launch(_query_gradients, plan, inputs, [q])
    # Each query head writes its own gradient for the keys and values, so no two programs share an output.
    parts = kernel.launch(_key_gradients, plan, inputs, [jax.ShapeDtypeStruct(q.shape, jnp.float32)] * 2)
    d_k, d_v = (part.reshape(len(k), -1, *k.shape[1:]).sum(1).astype(k.dtype) for part in parts)
    return d_q, d_k, d_v, sink_gradients(sinks, normalisers, means), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(kernel: Triton, q: Array, k: Array, v: Array, sinks: Array | None, plan: Plan) -> Array:
    return _forward(kernel, q, k, v, sinks, plan)[0]


_attention.defvjp(_forward, _backward)
