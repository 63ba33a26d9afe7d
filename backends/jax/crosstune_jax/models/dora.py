"""DoRA, as PEFT computes it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from crosstune_jax.mode import Mode, keep
from crosstune_jax.models.blocks import Factors, product
from crosstune_jax.weight import Weight


class Dora(nnx.Module):
    """Gives each row of `W + scale * B @ A` the length that `magnitude` has for it."""

    def __init__(self, factors: Factors, magnitude: Weight) -> None:
        self.factors, self.magnitude = factors, magnitude

    def __call__(self, x: Array, matrix: Array, mode: Mode) -> Array:
        """[R, T, inputs] and W [outputs, inputs] -> the layer's [R, T, outputs], before its bias."""
        dropped = mode.dropout(x, self.factors.dropout)
        # The magnitude's gradient needs this sum, and the output is cheap to make again from it.
        direction = keep(product(dropped, matrix, mode) + self.factors.update(dropped, mode))
        y = (direction * (self.magnitude[...] / self._norms(matrix, mode))).astype(direction.dtype)
        # Dropout is on all that DoRA changes, and leaves the base layer's own output whole.
        return y if dropped is x else y + keep(product(x - dropped, matrix, mode))

    def _norms(self, matrix: Array, mode: Mode) -> Array:
        """By expanding the square, which makes nothing of W's size. They take no gradient."""
        a, b = self.factors.a[...], self.factors.scale * self.factors.b[...]
        matrix, a, b = jax.lax.stop_gradient((matrix, a, b))
        own = jnp.square(matrix.astype(jnp.float32)).sum(1)
        cross = matrix.astype(mode.dtype) @ a.astype(mode.dtype).T
        return keep(jnp.sqrt(own + ((2 * cross + b @ (a @ a.T)) * b).sum(1)))
