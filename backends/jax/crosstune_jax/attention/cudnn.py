"""cuDNN's flash attention for NVIDIA GPUs, through `jax.nn.dot_product_attention`.

cuDNN takes packing, prefix trees and windows only as a dense mask, in which it skips nothing. So each row
chooses, at run time, the cheapest of a few ways that covers what its tokens see.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crosstune_jax.attention.blockwise import Blockwise
from crosstune_jax.attention.kernel import Scope, Settings, sees
from crosstune_jax.mode import keep

Way = Callable[[Array, Array, Array, Scope], Array]


class Plan(NamedTuple):
    scope: Scope
    way: Array
    """[] Which of the kernel's ways to take."""


@attrs.frozen
class Cudnn:
    architecture: Settings
    multiple: int = 128
    bands: tuple[int, ...] = (512, 2048, 4096)
    """A row in which no token sees further than one of these is cut into tiles of that size."""
    largest_mask: int = 2**28
    """Entries. A row that would need more takes blockwise attention."""
    implementation: Literal["cudnn", "xla"] = "cudnn"
    """XLA's stands in for it, on any device."""

    def why_not(self, platform: str) -> str | None:
        if platform != "gpu" and self.implementation == "cudnn":
            return "it needs a GPU"
        if self.architecture.attention_cap is not None:
            return "it has no soft cap"
        return "it has no attention dropout" if self.architecture.dropouts.attention else None

    def in_miniature(self) -> "Cudnn":
        """This kernel with a band so narrow that a short row can try each of cuDNN's ways."""
        return attrs.evolve(self, bands=(128,))

    def plan(self, scope: Scope) -> Plan:
        causal, place = self.architecture.causal, jnp.arange(len(scope.ends))
        length, reach = scope.ends[0], (scope.ends - 1 - place).max()
        # In a tree, a window says nothing of how far apart two tokens are stored.
        is_packed = ((scope.positions == 0) | (scope.positions == jnp.roll(scope.positions, 1) + 1)).all()
        if causal:
            reach = jnp.where(is_packed, jnp.minimum(reach, scope.window - 1), reach)
        is_alone = (scope.ends == jnp.maximum(length, place + 1)).all() & (length <= scope.window)
        covers = [is_alone] if causal else []
        covers += [reach <= band for band in self._bands(len(place))]
        return Plan(scope, jnp.argmax(jnp.array([*covers, True])))

    def __call__(self, q: Array, k: Array, v: Array, plan: Plan, key: Array | None) -> Array:
        ways: list[Way] = [self._one_sequence] if self.architecture.causal else []
        ways += [partial(self._banded, band) for band in self._bands(len(q))]
        ways.append(self._masked if len(q) ** 2 <= self.largest_mask else self._blockwise)
        # Otherwise the backward pass would be handed the masks of all the ways, taken or not.
        recomputed = [jax.checkpoint(way, prevent_cse=False) for way in ways]
        return keep(jax.lax.switch(plan.way, recomputed, q, k, v, plan.scope))

    def _bands(self, tokens: int) -> list[int]:
        """Those that are no more work than a mask over the whole row, and whose own mask fits."""
        keys = {band: len(self._neighbours) * band for band in self.bands}
        whole = tokens // 2 if self.architecture.causal else tokens
        return [band for band, count in keys.items() if count <= min(whole, self.largest_mask // tokens)]

    @property
    def _neighbours(self) -> tuple[int, ...]:
        """The tiles, counted from a query's own, in which its keys are."""
        return (-1, 0) if self.architecture.causal else (-1, 0, 1)

    def _one_sequence(self, q: Array, k: Array, v: Array, scope: Scope) -> Array:
        """It needs no mask. Each token after it, as padding is, sees only itself."""
        is_inside = jnp.arange(len(q))[:, None, None] < scope.ends[0]
        own_values = jnp.repeat(v, q.shape[1] // v.shape[1], axis=1)
        return jnp.where(is_inside, self._attention(q, k, v, is_causal=True), own_values)

    def _banded(self, band: int, q: Array, k: Array, v: Array, scope: Scope) -> Array:
        tokens = len(q)
        tiles = np.arange(-(-tokens // band) * band).reshape(-1, band)
        beside = np.concatenate([tiles + step * band for step in self._neighbours], axis=1)
        queries, keys = tiles.clip(0, tokens - 1), beside.clip(0, tokens - 1)
        mask = self._mask(queries, keys, scope) & (keys == beside)[:, None, None]
        return self._attention(q[queries], k[keys], v[keys], mask=mask).reshape(-1, *q.shape[1:])[:tokens]

    def _masked(self, q: Array, k: Array, v: Array, scope: Scope) -> Array:
        every = jnp.arange(len(q))[None]
        return self._attention(
            q, k, v, mask=self._mask(every, every, scope), is_causal=self.architecture.causal
        )

    def _blockwise(self, q: Array, k: Array, v: Array, scope: Scope) -> Array:
        kernel = Blockwise(self.architecture, self.multiple)
        return kernel(q, k, v, kernel.plan(scope), None)

    def _mask(self, queries: Any, keys: Any, scope: Scope) -> Array:
        """Where tokens are stored, [tiles, Q] and [tiles, K] -> [tiles, 1, Q, K]"""
        places = jnp.asarray(queries)[:, None, :, None], jnp.asarray(keys)[:, None, None, :]
        q_scope, k_scope = (Scope(scope.ends[at], scope.positions[at], scope.window) for at in places)
        return sees(*places, q_scope, k_scope, self.architecture.causal)

    def _attention(self, q: Array, k: Array, v: Array, **masking: Any) -> Array:
        out: Array = jax.nn.dot_product_attention(
            q, k, v, scale=1.0, implementation=self.implementation, **masking
        )
        return out
