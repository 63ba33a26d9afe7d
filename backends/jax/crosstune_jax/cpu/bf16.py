"""A linear layer's three products on a CPU's bf16 instructions.

XLA uses those only if the result is fp32 and the left side isn't transposed. Otherwise it widens both sides.
"""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_vjp
def product(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix.T`"""
    return _dot(rows, matrix, "ti,oi->to")


def _backward(saved: tuple[Array, Array], upstream: Array) -> tuple[Array, Array]:
    rows, matrix = saved
    if upstream.shape[1] <= rows.shape[1]:  # Turn round whichever is narrower.
        return _dot(upstream, matrix), _dot(_turned(upstream), rows)
    return _dot(upstream, matrix), _turned(_dot(_turned(rows), upstream))


def _dot(left: Array, right: Array, axes: str = "ik,kj->ij") -> Array:
    left, right = jax.lax.optimization_barrier((left, right))  # Or the rounding may be skipped.
    return jnp.einsum(axes, left, right, preferred_element_type=jnp.float32).astype(jnp.bfloat16)


def _turned(x: Array) -> Array:
    """`x.T` as a copy. Flat behind a barrier, it can't be folded into a product or a layout."""
    return jnp.reshape(jax.lax.optimization_barrier(x.T.ravel()), x.shape[::-1])


product.defvjp(lambda rows, matrix: (product(rows, matrix), (rows, matrix)), _backward)
