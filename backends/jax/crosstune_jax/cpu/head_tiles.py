"""A plain head's log-probabilities and gradients, a tile of the vocabulary at a time.

A tile's weights and logits stay in a CPU's cache, and its gradient is added in place. One product over the
whole vocabulary runs at half the rate, and makes a second gradient of the matrix's size.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import dynamic_slice_in_dim, dynamic_update_slice_in_dim

TILE = 1024


def suits(matrix: Array) -> bool:
    return len(matrix) >= 4 * TILE and matrix.dtype == jnp.float32


def forward(matrix: Array, rows: Array, ids: Array) -> Array:
    """[V, width], [C, width] and [C] -> [C]"""
    return _softmax(matrix, rows, ids)[0]


def backward(
    matrix: Array, rows: Array, ids: Array, cotangents: Array, gradient: Array | None
) -> tuple[Array, Array, Array | None]:
    """What `forward` gives, the gradient of `rows`, and `gradient`, if any, plus that of `matrix`."""
    logprobs, exponentials, scales = _softmax(matrix, rows, ids)

    def turn(index: Array, sums: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
        (d_rows, gradient), (start, own) = sums, _tile(matrix, index)
        d_logits = cotangents * ((own == ids) - exponentials[index] * scales[index])
        if gradient is not None:
            summed = dynamic_slice_in_dim(gradient, start, TILE) + d_logits @ rows
            gradient = dynamic_update_slice_in_dim(gradient, summed, start, 0)
        return d_rows + d_logits.T @ dynamic_slice_in_dim(matrix, start, TILE), gradient

    d_rows, gradient = jax.lax.fori_loop(0, len(scales), turn, (jnp.zeros_like(rows), gradient))
    return logprobs, d_rows, gradient


def _softmax(matrix: Array, rows: Array, ids: Array) -> tuple[Array, Array, Array]:
    """Log-probabilities [C], and every probability as exponentials [tiles, TILE, C] x scales [tiles, C]."""
    columns = jax.lax.optimization_barrier(rows.T)

    def turn(index: Array) -> tuple[Array, ...]:
        start, own = _tile(matrix, index)
        logits = jnp.where(own < 0, -jnp.inf, dynamic_slice_in_dim(matrix, start, TILE) @ columns)
        peak = logits.max(0)
        exponentials = jnp.exp(logits - peak)
        picked = jnp.take_along_axis(logits, (ids - start)[None], 0, mode="clip")[0]
        return exponentials, peak, exponentials.sum(0), picked

    exponentials, peaks, sums, picked = jax.lax.map(turn, jnp.arange(-(-len(matrix) // TILE)))
    peak = peaks.max(0)
    scales = jnp.exp(peaks - peak)
    total = (sums * scales).sum(0)
    logprobs = picked[ids // TILE, jnp.arange(len(ids))] - peak - jnp.log(total)
    return logprobs, exponentials, scales / total


def _tile(matrix: Array, index: Array) -> tuple[Array, Array]:
    """Its first row, and its ids [TILE, 1]. The last tile overlaps the one before, and has -1 there."""
    start = jnp.minimum(index * TILE, len(matrix) - TILE)
    ids = start + jnp.arange(TILE)[:, None]
    return start, jnp.where(ids < index * TILE, -1, ids)
