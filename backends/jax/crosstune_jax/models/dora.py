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
        y = (direction * (self.magnitude[...] / self._norms(matrix))).astype(direction.dtype)
        # Dropout is on all that DoRA changes, and leaves the base layer's own output whole.
        return y if dropped is x else y + keep(product(x - dropped, matrix, mode))

    def _norms(self, matrix: Array) -> Array:
        """They are constants to the gradient, as in the paper."""
        a, b = self.factors.a[...], self.factors.b[...]
        return keep(jnp.linalg.norm(jax.lax.stop_gradient(matrix + (self.factors.scale * b) @ a), axis=1))
