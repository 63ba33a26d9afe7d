"""The blocks that work on each token alone: an MLP, and a mixture of experts."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import ACTIVATIONS
from crosstune_jax.models.blocks import Block
from crosstune_jax.models.context import Context
from crosstune_jax.models.experts import Experts, Gate, Router, top_experts
from crosstune_jax.models.site import Site
from crosstune_jax.sharding import by_replica, token_parts

TILE = 4096
"""The most tokens on a device whose MLP activations exist at once, in a layer that is recomputed."""


class MLP(Block):
    """Gated if the family names a `gate`, or a `gate_up` that holds both matrices."""

    def __init__(self, site: Site, *, inner: int | None = None, prefix: str = "") -> None:
        """`prefix` comes before the name of each part."""
        a = site.architecture
        inner, self.fused = inner or a.inner, site.has(f"{prefix}gate_up")
        self.name, self.activation = f"{site.layer} {prefix}mlp", a.activation
        gated = site.has(f"{prefix}gate") and not self.fused
        self.gate = site.linear(f"{prefix}gate", a.width, inner) if gated else None
        if self.fused:
            self.up = site.linear(f"{prefix}gate_up", a.width, 2 * inner)
        else:
            self.up = site.linear(f"{prefix}up", a.width, inner)
        self.down = site.linear(f"{prefix}down", inner, a.width, last=True)

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        return _in_tiles(self._at_once, x, mode) if mode.recompute else self._at_once(x, mode)

    def _at_once(self, x: Array, mode: Mode) -> Array:
        activation = ACTIVATIONS[self.activation]
        if self.fused:
            gate, up = jnp.split(self.up(x, mode), 2, axis=-1)
        elif self.gate is not None:
            gate, up = self.gate(x, mode), self.up(x, mode)
        else:
            return self.down(activation(self.up(x, mode)), mode)
        return self.down(activation(gate) * up, mode)


def _in_tiles(block: Callable[[Array, Mode], Array], x: Array, mode: Mode) -> Array:
    """`block(x, mode)` for `x` [R, T, width], a tile of tokens at a time in both passes."""
    rows, tokens, width = x.shape
    on_device = tokens // math.gcd(tokens, token_parts())
    count = next(n for n in itertools.count(math.ceil(on_device / TILE)) if on_device % n == 0)
    if count == 1:
        return block(x, mode)
    mode = mode.fork()

    def one(tile: tuple[Array, Array]) -> Array:
        index, x = tile
        return block(by_replica(x), mode.at(index))

    # A tile takes every nth token, so that devices which split a row each have their part of it.
    tiles = jnp.moveaxis(x.reshape(rows, -1, count, width), 2, 0)
    y = jax.lax.map(jax.checkpoint(one, prevent_cse=False), (jnp.arange(count), tiles))
    return by_replica(jnp.moveaxis(y, 0, 2).reshape(rows, tokens, -1))


class MixtureOfExperts(Block):
    def __init__(
        self,
        site: Site,
        *,
        experts: int,
        active: int,
        inner: int,
        renormalizes: bool = True,
        shared_inner: int | None = None,
        gate: Gate | None = None,
        transposed: bool = False,
    ) -> None:
        """
        Args:
            renormalizes: The weights of a token's active experts sum to 1.
            shared_inner: The size of an MLP that every token goes through too, behind a gate.
            gate, transposed: See `Experts`.
        """
        self.name, self.active, self.renormalizes = f"{site.layer} mixture", active, renormalizes
        self.router = Router(site, experts)
        self.experts = Experts(site, experts, inner, gate=gate, transposed=transposed)
        self.shared = MLP(site, inner=shared_inner, prefix="shared_") if shared_inner else None
        self.shared_weight = (
            site.linear("shared_weight", site.architecture.width, 1) if shared_inner else None
        )

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        chosen, weights = top_experts(
            self.router(x, mode), self.active, context, renormalize=self.renormalizes
        )
        y = self.experts(x, chosen, weights, mode)
        if self.shared is not None and self.shared_weight is not None:
            y += jax.nn.sigmoid(self.shared_weight(x, mode)) * self.shared(x, context, mode)
        return y
