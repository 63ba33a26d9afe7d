"""How a model is being run. Every block is called as `block(x, mode)`."""

from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from crosstune_jax.cpu.tuning import traces_for_one_cpu

KEPT = "kept"


def keep(x: Array) -> Array:
    """Store `x` for the backward pass. Whatever is not marked so is cheaper to compute again."""
    if x.dtype == jnp.bfloat16 and traces_for_one_cpu():
        # To add one layer's to a bf16 stack, XLA would rewrite the whole stack.
        return keep(x.astype(jnp.float32)).astype(x.dtype)
    return checkpoint_name(x, KEPT)  # type: ignore[no-any-return]


@attrs.define(kw_only=True)
class Mode:
    dtype: Any = jnp.float32
    """Of the matrix products. The residual stream, norms and softmaxes are always fp32."""
    adapter: bool = True
    """False runs the base model."""
    recompute: bool = False
    """Store only each layer's input for the backward pass."""
    weight_first: bool = False
    """Make the weight the left side of each product, which on a CPU is faster for a few rows."""
    seed: Array | None = None
    """A random key while training, and None otherwise."""
    _drawn: int = attrs.field(default=0, init=False)

    @property
    def training(self) -> bool:
        return self.seed is not None

    def key(self) -> Array:
        """A new random key at each call, fixed by the run's seed, the step and the micro-batch."""
        assert self.seed is not None, "Only a model in training draws random numbers."
        self._drawn += 1
        return jax.random.fold_in(self.seed, self._drawn)

    def fork(self) -> "Mode":
        """A mode with keys of its own, for a loop to call `at` on."""
        return attrs.evolve(self, seed=self.key() if self.training else None)

    def at(self, index: Array) -> "Mode":
        """The mode of one turn of a loop. It draws the same keys however often that turn is traced."""
        return attrs.evolve(self, seed=None if self.seed is None else jax.random.fold_in(self.seed, index))

    def dropout(self, x: Array, rate: float) -> Array:
        if not (self.training and rate):
            return x
        survives = keep(jax.random.bernoulli(self.key(), 1 - rate, x.shape))
        return jnp.where(survives, x / (1 - rate), 0) if rate < 1 else jnp.zeros_like(x)
