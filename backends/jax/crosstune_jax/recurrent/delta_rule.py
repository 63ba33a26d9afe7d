"""The gated delta rule over packed samples and prefix trees, a chunk of tokens at a time.

A head has a state S [key size, value size], which is zero at a root. A token takes its parent's, and then

    S <- decay * S;   u = beta * (v - k S);   S <- S + outer(k, u);   output = q S

So a token's state is the sum of `outer(k, u)` over itself and its ancestors, each decayed since. Within a
chunk, that makes the corrections `u` the solution of a triangular system, masked by ancestry.

Only the state of each chunk's last token is stored. A token's *anchor* is the nearest such token among its
ancestors. It inherits that state, and the terms of any ancestors between the anchor and its own chunk. There
are such only where a branch leaves from the middle of a chunk, so the cost stays linear. How many chunks a
chunk reads from is known only at run time, so the backward pass is written out.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from crosstune_jax.attention.kernel import listed
from crosstune_jax.mode import keep

CHUNK = 64
GRAIN = 2**-8
"""Log-decays are summed along whole paths as integer multiples of this, plus a small rest."""


class Plan(NamedTuple):
    """For N chunks of C tokens."""

    ends: Array
    """[N, C]"""
    entries: Array
    """[N, C] A token's last ancestor before its chunk, or -1."""
    anchors: Array
    """[N, C] The chunk that ends with a token's anchor, or -1."""
    state_sources: tuple[Array, Array]
    """For each chunk, the chunks whose state it reads, and how many."""
    token_sources: tuple[Array, Array]
    """Likewise, those whose single tokens it reads."""


def plan(ends: Array, parents: Array) -> Plan:
    size = math.gcd(len(ends), CHUNK)
    ends, parents = ends.reshape(-1, size), parents.reshape(-1, size)
    chunks, places = jnp.arange(len(ends)), jnp.arange(ends.size).reshape(ends.shape)[..., None]
    entries = jnp.take_along_axis(parents, _ancestry(ends).argmax(-1), axis=1)
    earlier = chunks < chunks[:, None, None]
    anchors = jnp.where(earlier & (places < ends[:, -1]), chunks, -1).max(-1)
    between = earlier & (chunks > anchors[..., None]) & (places < ends.max(1))
    return Plan(ends, entries, anchors, listed((anchors[..., None] == chunks).any(1)), listed(between.any(1)))


class _Readers(NamedTuple):
    """What a chunk's tokens read the past with. Each is [N, heads, C, ...], like all that follows."""

    q: Array
    k: Array
    beta: Array
    decay: Array
    """Since the anchor."""
    depth: Array
    """The fine part of the log-decay since the root."""


class _Chunks(NamedTuple):
    readers: _Readers
    v: Array
    """Times beta."""
    depth: Array
    scores: Array
    """[..., C, C] How much of each correction an output takes."""
    overlaps: Array
    """[..., C, C] How much of each earlier correction a correction undoes."""
    to_last: Array
    """The decay up to the chunk's last token, or 0 for a token that isn't its ancestor."""


class _Links(NamedTuple):
    plan: Plan
    reader_depth: Array
    """The coarse parts, as integers."""
    depth: Array


def gated_delta_rule(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, plan: Plan) -> Array:
    """Twice [T, key heads, key size], [T, heads, value size], and twice fp32 [T, heads] -> like `v`."""
    count, size = plan.ends.shape

    def chunked(x: Array) -> Array:
        return x.reshape(count, size, *x.shape[1:]).swapaxes(1, 2)

    def for_each_head(x: Array) -> Array:
        return jnp.repeat(x, v.shape[1] // x.shape[1], axis=1)

    seen = _ancestry(plan.ends)[:, None]
    local = jnp.where(seen, chunked(log_decay)[..., None, :], 0).sum(-1)
    itself = jnp.eye(size, dtype=bool)
    before = seen & ~itself
    decays = jnp.exp(jnp.where(before, local[..., None] - local[..., None, :], -jnp.inf))

    coarse, fine = _path_sums(log_decay, plan.ends.reshape(-1))
    entries, anchors = plan.entries.reshape(-1), plan.anchors.reshape(-1) * size + size - 1
    gap = (coarse[entries] - coarse[anchors]) * GRAIN + (fine[entries] - fine[anchors])
    gap = jnp.where(((entries != anchors) & (anchors >= 0))[:, None], gap, 0)

    q, k, beta = chunked(q), chunked(k), chunked(beta)
    with_own = jnp.where(itself, 1, decays)
    chunks = _Chunks(
        _Readers(
            for_each_head(q),
            for_each_head(k),
            beta,
            jnp.exp(local + chunked(gap)),
            local + chunked(fine[entries]),
        ),
        v=beta[..., None] * chunked(v),
        depth=chunked(fine),
        scores=for_each_head(_product("nhqd,nhkd->nhqk", q, k, q.dtype)) * with_own,
        overlaps=for_each_head(_product("nhqd,nhkd->nhqk", k, k, q.dtype)) * decays * beta[..., None],
        to_last=with_own[..., -1, :],
    )
    out = _recurrence(chunks, _Links(plan, chunked(coarse[entries]), chunked(coarse)))
    return out.swapaxes(1, 2).reshape(v.shape)


def one_token(
    state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array
) -> tuple[Array, Array]:
    """The rule as it is defined: the next `state` [heads, key size, value size], and the token's output."""
    q, k = (jnp.repeat(x, len(v) // len(x), axis=0) for x in (q, k))
    state *= jnp.exp(log_decay)[:, None, None]
    correction = beta[:, None] * (v - (k[..., None] * state).sum(1))
    state += k[..., None] * correction[:, None]
    return state, (q[..., None] * state).sum(1).astype(v.dtype)


def _ancestry(ends: Array) -> Array:
    """[N, C] -> [N, C, C] Whether a token of a chunk is, or descends from, another."""
    places = jnp.arange(ends.size).reshape(ends.shape)
    return (places[:, None] <= places[..., None]) & (places[..., None] < ends[:, None])


def _path_sums(values: Array, ends: Array) -> tuple[Array, Array]:
    """[T, heads] summed over each token and its ancestors, as `coarse * GRAIN + fine`.

    Only differences of these are used, and one fp32 sum over a long path would leave them too few digits.
    """

    def summed(x: Array) -> Array:
        return jnp.cumsum(x.at[ends].add(-x, mode="drop"), axis=0)

    # A decay of exp(-1000) is as good as any smaller one, and the integers must not overflow.
    values = jnp.maximum(values, -1000)
    coarse = jnp.round(jax.lax.stop_gradient(values) / GRAIN)
    return summed(coarse.astype(jnp.int32)), summed(values - coarse * GRAIN)


def _product(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    return jnp.einsum(subscripts, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


Inherited = tuple[Array, Array, Array]
"""What earlier chunks add to a chunk's outputs, take from its values, and add to its last state."""
Term = Callable[[_Links, Array, Array, _Readers, Any], Inherited]
"""Of the links, a chunk's index, its source's index, its readers, and the arrays of the source."""


def _state_term(links: _Links, i: Array, j: Array, own: _Readers, state: Array) -> Inherited:
    decay = jnp.where(links.plan.anchors[i] == j, own.decay, 0)[..., None]
    read = partial(_product, "hcd,hdv->hcv", b=state, dtype=own.q.dtype)
    return read(decay * own.q), read(decay * own.beta[..., None] * own.k), decay[:, -1:] * state


def _token_term(links: _Links, i: Array, j: Array, own: _Readers, source: tuple[Array, ...]) -> Inherited:
    (k, corrections, depth), plan, product = source, links.plan, partial(_product, dtype=own.q.dtype)
    size = plan.ends.shape[1]
    seen = (i * size + jnp.arange(size)[:, None] < plan.ends[j]) & (plan.anchors[i, :, None] < j)
    coarse = links.reader_depth[i, ..., None] - links.depth[j, :, None]
    decays = jnp.exp(jnp.where(seen, coarse * GRAIN + (own.depth[..., None] - depth[:, None]), -jnp.inf))

    def read(probes: Array) -> Array:
        return product("hqk,hkv->hqv", decays * product("hqd,hkd->hqk", probes, k), corrections)

    state = product("hkd,hkv->hdv", decays[:, -1, :, None] * k, corrections)
    return read(own.q), read(own.beta[..., None] * own.k), state


def _add_terms(
    term: Term,
    sources: tuple[Array, Array],
    links: _Links,
    i: Array,
    own: _Readers,
    past: Any,
    sums: Inherited,
) -> Inherited:
    def turn(index: Array, sums: Inherited) -> Any:
        j = sources[0][i, index]
        return jax.tree.map(jnp.add, sums, term(links, i, j, own, _at(past, j)))

    return jax.lax.fori_loop(0, sources[1][i], turn, sums)  # type: ignore[no-any-return]


def _add_gradients(
    term: Term,
    sources: tuple[Array, Array],
    links: _Links,
    i: Array,
    own: _Readers,
    past: Any,
    cotangents: Inherited,
    gradients: tuple[_Readers, Any],
) -> tuple[_Readers, Any]:
    """`gradients`, of `own` and of `past`, plus those that come through `_add_terms`."""

    def turn(index: Array, gradients: tuple[_Readers, Any]) -> tuple[_Readers, Any]:
        j = sources[0][i, index]
        d_own, d_source = jax.vjp(partial(term, links, i, j), own, _at(past, j))[1](cotangents)
        d_past = jax.tree.map(lambda sums, new: _put(sums, j, sums[j] + new), gradients[1], d_source)
        return jax.tree.map(jnp.add, gradients[0], d_own), d_past

    return jax.lax.fori_loop(0, sources[1][i], turn, gradients)  # type: ignore[no-any-return]


def _inverse(lower: Array) -> Array:
    """Of the identity plus a strictly lower triangular [..., C, C], by joining diagonal blocks in pairs.

    Not `solve_triangular`: on a CPU that waits for XLA's threads, and never ends if other devices hold them.
    """
    if (size := lower.shape[-1]) == 1:
        return jnp.ones_like(lower)
    half, product = size // 2, partial(jnp.matmul, precision="highest")
    first, second = _inverse(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -product(second, product(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _forward(chunks: _Chunks, links: _Links) -> tuple[Array, Any]:
    keys, plan = chunks.readers.k, links.plan
    count, heads, _, key_size = keys.shape
    product = partial(_product, dtype=keys.dtype)
    inverses = keep(_inverse(chunks.overlaps))

    def turn(past: tuple[Array, Array], step: tuple[Array, _Chunks, Array]) -> tuple[Any, Array]:
        (states, corrections), (i, chunk, inverse) = past, step
        own, tokens = chunk.readers, (keys, corrections, chunks.depth)
        sums = jnp.zeros(chunk.v.shape), jnp.zeros(chunk.v.shape), jnp.zeros(states.shape[1:])
        sums = _add_terms(_state_term, plan.state_sources, links, i, own, states, sums)
        out, known, state = _add_terms(_token_term, plan.token_sources, links, i, own, tokens, sums)
        new = product("hqk,hkv->hqv", inverse, chunk.v - known)
        out += product("hqk,hkv->hqv", chunk.scores, new)
        state += product("hkd,hkv->hdv", chunk.to_last[..., None] * own.k, new)
        return (_put(states, i, state), _put(corrections, i, new)), out.astype(keys.dtype)

    past = jnp.zeros((count, heads, key_size, chunks.v.shape[-1])), jnp.zeros(chunks.v.shape)
    past, out = jax.lax.scan(turn, past, (jnp.arange(count), chunks, inverses))
    return keep(out), (chunks, links, inverses, *map(keep, past))


def _backward(saved: Any, d_out: Array) -> tuple[_Chunks, None]:
    chunks, links, inverses, states, corrections = saved
    keys, plan = chunks.readers.k, links.plan
    product, tokens = partial(_product, dtype=keys.dtype), (keys, corrections, chunks.depth)

    def turn(d_past: Any, step: tuple[Array, _Chunks, Array, Array]) -> tuple[Any, _Chunks]:
        (d_states, d_tokens), (i, chunk, inverse, d_out) = d_past, step
        own, new, d_state, to_last = chunk.readers, corrections[i], d_states[i], chunk.to_last[..., None]
        d_keys, d_new, d_depth = _at(d_tokens, i)
        d_new += product("hqk,hqv->hkv", chunk.scores, d_out)
        d_new += product("hkd,hdv->hkv", to_last * own.k, d_state)
        d_v = product("hqk,hqv->hkv", inverse, d_new)
        d_written = product("hkv,hdv->hkd", new, d_state)
        d_own = jax.tree.map(jnp.zeros_like, own)._replace(
            k=(d_keys + to_last * d_written).astype(keys.dtype)
        )
        cotangents = d_out.astype(jnp.float32), -d_v, d_state
        d_own, d_states = _add_gradients(
            _state_term, plan.state_sources, links, i, own, states, cotangents, (d_own, d_states)
        )
        d_own, d_tokens = _add_gradients(
            _token_term, plan.token_sources, links, i, own, tokens, cotangents, (d_own, d_tokens)
        )
        return (d_states, d_tokens), _Chunks(
            d_own,
            v=d_v,
            depth=d_depth,
            scores=product("hqv,hkv->hqk", d_out, new),
            overlaps=-product("hqv,hkv->hqk", d_v, new),
            to_last=(d_written * own.k).sum(-1),
        )

    d_past = jax.tree.map(jnp.zeros_like, (states, tokens))
    return jax.lax.scan(turn, d_past, (jnp.arange(len(keys)), chunks, inverses, d_out), reverse=True)[1], None


def _at(arrays: Any, index: Array) -> Any:
    return jax.tree.map(lambda array: array[index], arrays)


def _put(array: Array, index: Array, value: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, value[None], index, 0)


@jax.custom_vjp
def _recurrence(chunks: _Chunks, links: _Links) -> Array:
    return _forward(chunks, links)[0]


_recurrence.defvjp(_forward, _backward)
