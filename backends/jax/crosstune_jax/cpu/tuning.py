"""When each piece of CPU tuning applies. On any other device, jax's defaults stand."""

import contextlib
import math
from collections.abc import Iterator
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

HEAP_GAP = 2**28
FEW_ROWS = range(2, 33)


@cache
def compiler_options(platform: str) -> dict[str, str] | None:
    """Leave only matrix products to XLA's kernel library, whose sums are slower than the compiler's own."""
    if platform != "cpu":
        return None
    options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # Another version of XLA may not know the option.
        return None
    return options


def has_few_rows(mesh: Mesh, rows: int) -> bool:
    return is_one_cpu(mesh) and rows in FEW_ROWS


def weight_first(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows @ matrix.T`. XLA repacks the right side of a product, and the barriers keep `matrix` left."""
    return jax.lax.optimization_barrier(matrix @ jax.lax.optimization_barrier(rows.T)).T  # type: ignore[no-any-return]


def traces_for_cpu() -> bool:
    """Whether the program that is being traced will run on CPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return bool((jax.default_backend() if device is None else device.device_kind) == "cpu")


def traces_for_one_cpu() -> bool:
    return traces_for_cpu() and jax.sharding.get_abstract_mesh().size <= 1


def row_max(scores: jax.Array) -> jax.Array:
    """On a CPU, XLA vectorises the maximum of two arrays, but not the maximum along a row."""
    parts = jnp.split(scores, math.gcd(scores.shape[-1], 8), axis=-1)
    return reduce(jnp.maximum, parts).max(-1, keepdims=True)


def is_one_cpu(mesh: Mesh) -> bool:
    return bool(mesh.size == 1 and mesh.devices.flat[0].platform == "cpu")


def random_generator(mesh: Mesh) -> str:
    """On a CPU, Philox draws dropout masks four times as fast as jax's default, but it can't be sharded."""
    with contextlib.suppress(ValueError):  # Older versions lack it.
        if is_one_cpu(mesh):
            jax.random.key_dtype("philox4x32")
            return "philox4x32"
    return "threefry2x32"


@contextlib.contextmanager
def leaving_heap_gap() -> Iterator[None]:
    """What is allocated inside lies above a gap in the heap, which later small blocks fill.

    On a CPU, XLA's scratch memory is one block at the top of the heap. A small block above it would stop it
    from growing in place, and so double it. The gap's array is never touched, and takes no real memory.
    """
    gap = np.empty(HEAP_GAP, np.uint8)
    yield
    del gap
