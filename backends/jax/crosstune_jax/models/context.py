"""What a layer knows beyond its input: positions, and the ways in which a token reaches earlier ones.

A mixer is written once against `Context`. Training gives it a flat batch, and sampling a cache.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import jax
import jax.numpy as jnp
from jax import Array

from crosstune.backend import ImageTokens
from crosstune_jax.attention.blockwise import Blockwise
from crosstune_jax.attention.kernel import NO_WINDOW, Kernel, Scope, attend
from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import Architecture, LayerKind
from crosstune_jax.models.rope import Rope, Rotation
from crosstune_jax.recurrent import delta_rule
from crosstune_jax.recurrent.convolution import convolve, parents
from crosstune_jax.sharding import row_by_row, with_split_rows, with_whole_rows

T = TypeVar("T")


@attrs.define(kw_only=True)
class Context(ABC):
    architecture: Architecture
    positions: Array
    """[R, T]"""
    rotations: Mapping[Rope, Rotation]
    layer_inputs: Array | None = None
    """[layers, R, T, ...]"""
    token_counts: Array | None = None
    """[R, T] How many sequences each token stands for, if the routers' choices are being counted."""
    carried: dict[str, Any] = attrs.Factory(dict)
    """Arrays that pass from layer to layer beside the hidden states. A layer may replace them."""
    run: tuple[int, ...] = ()
    """The layers that the code being traced stands for."""
    index: Any = None
    """Which of them is running, as a traced number."""

    @abstractmethod
    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None, mode: Mode) -> Array:
        """Scaled queries [R, T, heads, size], and these tokens' keys and values -> [R, T, heads, size]."""

    @abstractmethod
    def convolve(self, x: Array, taps: Array) -> Array:
        """[R, T, channels] and [width, channels] -> fp32 [R, T, channels]. The last tap is a token's own."""

    @abstractmethod
    def delta_rule(self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> Array:
        """`gated_delta_rule`, on R rows."""

    def rotation(self) -> Rotation | None:
        """This layer's."""
        ropes = [rope for layer in self.run if (rope := self.architecture.kinds[layer].rope)]
        if not ropes:
            return None
        cos, sin = self.rotations[ropes[0]]
        still = jnp.ones_like(cos), jnp.zeros_like(sin)
        return self._of_layer(lambda kind: kind.rope, {None: still, **self.rotations})

    def _of_layer(self, key: Callable[[LayerKind], Any], choices: Mapping[Any, T]) -> T:
        """The arrays that `choices` has under this layer's key."""
        keys = [key(kind) for kind in self.architecture.kinds]
        distinct = list(dict.fromkeys(keys[layer] for layer in self.run))
        if len(distinct) == 1:
            return choices[distinct[0]]
        which = jnp.array([distinct.index(each) if each in distinct else 0 for each in keys])[self.index]
        chosen: T = jax.tree.map(lambda *each: jax.lax.select_n(which, *each), *map(choices.get, distinct))
        return chosen


@attrs.define(kw_only=True)
class FlatBatch(Context):
    """Rows of packed samples or prefix trees. The compiler drops the plans that no layer reads."""

    kernel: Kernel
    attention_plans: Mapping[int | None, Any]
    """For each window."""
    parents: Array
    delta_plan: delta_rule.Plan

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        kernel: Kernel,
        positions: Array,
        ends: Array,
        images: ImageTokens | None = None,
    ) -> "FlatBatch":
        ahead = [images.ahead] if images and architecture.sees_whole_images else []
        if ahead and type(kernel) is not Blockwise:  # No other kernel can see ahead.
            kernel = Blockwise(architecture, math.gcd(ends.shape[1], 128))

        def plan(window: int | None) -> Any:
            scope = Scope(ends, positions, jnp.full(len(ends), window or NO_WINDOW))
            return jax.vmap(kernel.plan)(scope, *ahead)

        links = jax.vmap(parents)(positions)
        return cls(
            architecture=architecture,
            positions=positions,
            rotations=rotations(architecture, positions, _root_lengths(positions), images),
            kernel=kernel,
            attention_plans={w: plan(w) for w in dict.fromkeys(kind.window for kind in architecture.kinds)},
            parents=links,
            delta_plan=jax.vmap(delta_rule.plan)(ends, links),
        )

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None, mode: Mode) -> Array:
        key = mode.key() if mode.training and self.architecture.dropouts.attention else None
        plan = self._of_layer(lambda kind: kind.window, self.attention_plans)
        return attend(self.kernel, q, k, v, plan, key, sinks)

    def convolve(self, x: Array, taps: Array) -> Array:
        return with_split_rows(jax.vmap(convolve, (0, None, 0))(with_whole_rows(x), taps, self.parents))

    def delta_rule(self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> Array:
        def one(by_head: tuple[Array, Array, Array, Array, Array], plan: delta_rule.Plan) -> Array:
            return delta_rule.gated_delta_rule(*by_head, plan)

        return row_by_row(one, (q, k, v, log_decay, beta), self.delta_plan)


def rotations(
    architecture: Architecture, positions: Array, lengths: Array, images: ImageTokens | None = None
) -> dict[Rope, Rotation]:
    ropes = dict.fromkeys(kind.rope for kind in architecture.kinds)
    if images and (sections := architecture.rope_sections):
        return {
            rope: rope.multi_axis_rotation(images.rope_positions, lengths, sections) for rope in ropes if rope
        }
    return {rope: rope.rotation(positions, lengths) for rope in ropes if rope}


def roots(positions: Array) -> Array:
    """[R, T] Where each token's sequence, or its tree, starts."""
    return jax.lax.cummax(jnp.where(positions == 0, jnp.arange(positions.shape[1]), 0), axis=1)


def _root_lengths(positions: Array) -> Array:
    """[R, T] The length of each token's sequence; in a tree, that of the longest."""

    def one(positions: Array, roots: Array) -> Array:
        return jnp.zeros_like(positions).at[roots].max(positions + 1)[roots]

    return jax.vmap(one)(positions, roots(positions))
