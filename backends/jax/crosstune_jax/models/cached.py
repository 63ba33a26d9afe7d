"""A pass over tokens of many sequences, whose earlier tokens are in a cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from crosstune.backend import PAGE, Pass
from crosstune_jax.attention.kernel import MASKED, NO_WINDOW
from crosstune_jax.attention.paged import paged_attention, store
from crosstune_jax.cpu import tuning
from crosstune_jax.mode import Mode
from crosstune_jax.models.blocks import through
from crosstune_jax.models.context import Context, rotations
from crosstune_jax.models.model import Model, Tokens
from crosstune_jax.recurrent.delta_rule import one_token
from crosstune_jax.sharding import HEADS, leading_axes, with_whole_rows
from crosstune_jax.weight import Values, bind

PAGED = ("keys", "values")
Cache = dict[int, dict[str, Array]]
"""Under the first layer of each run, what its `Mixer.cache` names. Those that are `PAGED` have the shape
[R, kv_heads, layers, pages, PAGE, size], and the others [R, layers, states, ...]."""


@attrs.define(kw_only=True)
class Cached(Context):
    step: Pass
    """Its arrays have a leading axis of R replicas, and its visits then one of chunks."""
    chunks: Array
    """For each shape of visit, the most chunks that any replica uses."""
    decoding: bool
    """Each token is of another sequence."""

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None, mode: Mode) -> Array:
        a, cache, layer, kv_heads = self.architecture, self._cache, self._place_in_run, k.shape[2]
        q, k, v = map(with_whole_rows, (q, k, v))
        stored = jax.vmap(jax.vmap(store, (0, None, None, 1)), (0, None, 0, 0))
        for name, new in zip(PAGED, (k, v), strict=True):
            cache[name] = leading_axes(stored(cache[name], layer, self.step.slots, new), HEADS)

        window = jnp.array([kind.window or NO_WINDOW for kind in a.kinds])[self.index]
        one_head = partial(
            paged_attention,
            chunks=self.chunks,
            layer=layer,
            window=window,
            cap=a.attention_cap,
            whole_images=a.sees_whole_images and self.step.image_tokens is not None,
        )
        all_heads = jax.vmap(jax.vmap(one_head, (1, 0, 0, 0, None), 1), (0, 0, 0, None, 0))
        sinks = (jnp.full(a.heads, MASKED) if sinks is None else sinks).reshape(kv_heads, -1)
        grouped = q.reshape(*q.shape[:2], kv_heads, -1, q.shape[3])
        return all_heads(grouped, cache["keys"], cache["values"], sinks, self.step.visits).reshape(q.shape)

    def convolve(self, x: Array, taps: Array) -> Array:
        def advance(earlier: Array, x: Array) -> tuple[Array, Array]:
            inputs = jnp.concatenate([earlier, x[None]])
            return inputs[1:], (inputs * taps).sum(0)

        return self._recur("inputs", advance, x.astype(jnp.float32))

    def delta_rule(self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> Array:
        return self._recur("state", one_token, q, k, v, log_decay, beta)

    def _recur(self, name: str, advance: Callable[..., tuple[Array, Array]], *inputs: Array) -> Array:
        """`advance(state, *a token's inputs)` gives the next state and the token's output."""
        layer = self._place_in_run

        def some(advance: Any, table: Array, tokens: tuple[Array, ...]) -> tuple[Array, Array]:
            before, after, *own = tokens
            state, output = advance(table[layer, before], *own)
            return table.at[layer, after].set(state), output

        at_once, in_turn = partial(some, jax.vmap(advance)), partial(jax.lax.scan, partial(some, advance))
        tokens = self.step.states_before, self.step.states_after, *map(with_whole_rows, inputs)
        table, outputs = jax.vmap(at_once if self.decoding else in_turn)(self._cache[name], tokens)
        self._cache[name] = leading_axes(table)
        return outputs

    @property
    def _cache(self) -> dict[str, Array]:
        return self.carried["cache"][self.run[0]]  # type: ignore[no-any-return]

    @property
    def _place_in_run(self) -> Array:
        return jnp.argmax(jnp.array(self.run) == self.index)


def empty_cache(model: Model, dtype: Any, replicas: int, pages: int, states: int) -> Cache:
    def zeros(name: str, layers: int, like: jax.ShapeDtypeStruct) -> Array:
        if name in PAGED:
            heads, size = like.shape
            return leading_axes(jnp.zeros((replicas, heads, layers, pages, PAGE, size), like.dtype), HEADS)
        return leading_axes(jnp.zeros((replicas, layers, states, *like.shape), like.dtype))

    return {
        layer.run[0]: {name: zeros(name, len(layer.run), like) for name, like in layer.cache(dtype).items()}
        for layer in model.layers.runs
    }


def extend(
    model: Model,
    mesh: Mesh,
    dtype: Any,
    values: Values,
    cache: Cache,
    step: Pass,
    chunks: Array,
    length: Array,
    decoding: bool,
    features: Array | None = None,
) -> tuple[Cache, Array | None]:
    """Store the pass's tokens, and if `decoding` give their logits [R, T, V]. Some RoPEs read `length`."""
    model, positions = bind(model, values).with_copies(), step.position_ids
    mode = Mode(dtype=dtype, weight_first=tuning.has_few_rows(mesh, positions.size))
    context = Cached(
        architecture=model.architecture,
        positions=positions,
        rotations=rotations(
            model.architecture, positions, jnp.full(positions.shape, length), step.image_tokens
        ),
        carried={"cache": cache},
        step=step,
        chunks=chunks,
        decoding=decoding,
    )
    tokens = Tokens(step.input_ids, positions, positions, images=step.image_tokens, features=features)
    x = model.run_layers(tokens, context, mode)
    logits = model.logits(through(model.norm, x, mode), mode) if decoding else None
    return context.carried["cache"], logits
