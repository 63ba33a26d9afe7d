"""The mesh, and where each array lives on it. The compiler adds the communication.

`data` replicates the model, `fsdp` divides its weights among replicas, and `tensor` divides each product.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from crosstune import UserError
from crosstune.backend import EngineOptions
from crosstune_jax.weight import Label

DATA, FSDP, TENSOR = AXES = "data", "fsdp", "tensor"
REPLICAS = (DATA, FSDP)
REPLICATED_SHARE = 0.4
"""`sharding: auto` replicates a model whose weights and optimiser state take less of a device than this."""


def axis_sizes(options: EngineOptions, devices: int, *, large: bool = False) -> dict[str, int]:
    """The size of each axis. Only `large` can depend on the model, and it never changes data x fsdp."""
    if options.mesh is None:
        shards = options.sharding == "fsdp" or (options.sharding == "auto" and large)
        return dict.fromkeys(AXES, 1) | {FSDP if shards else DATA: devices}
    if unknown := set(options.mesh) - set(AXES):
        raise UserError(f"`mesh` has the axis {unknown.pop()!r}. Its axes are data, fsdp and tensor.")
    sizes = dict.fromkeys(AXES, 1) | options.mesh
    free = [axis for axis, size in sizes.items() if size == -1]
    if len(free) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
        raise UserError(f"`mesh` is {options.mesh}, but sizes must be positive, and only one may be -1.")
    sizes |= dict.fromkeys(free, devices // abs(math.prod(sizes.values())))
    if math.prod(sizes.values()) != devices:
        raise UserError(
            f"`mesh` is {options.mesh}, which doesn't multiply to the {devices} device(s) of this run. "
            "Change a size, make one -1, or set `devices`."
        )
    if options.sharding == ("none" if sizes[FSDP] > 1 else "fsdp" if sizes[DATA] > 1 else None):
        raise UserError(f"`sharding: {options.sharding}` contradicts `mesh: {options.mesh}`. Give only one.")
    return sizes


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    shape = [sizes[axis] for axis in AXES]
    if devices[0].platform != "tpu" or len(devices) == 1:
        return Mesh(np.reshape(devices, shape), AXES)
    # This puts the axes that talk most on neighbouring chips.
    return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)


def weight_sharding(mesh: Mesh, label: Label, shape: Sequence[int]) -> NamedSharding:
    """An axis that doesn't divide its dimension leaves it whole."""
    axes = [None] * (len(shape) - len(label.axes)) + list(label.axes)
    fitting = (a if a and size % mesh.shape[a] == 0 else None for a, size in zip(axes, shape, strict=True))
    return NamedSharding(mesh, P(*fitting))


def by_replica(x: Array, *, last: str | None = None) -> Array:
    """Keep each of the R rows of `x` on its own replica, with the last dimension divided along `last`."""
    return leading_axes(x, *[None] * (x.ndim - 2), last)


def leading_axes(x: Array, *axes: str | None) -> Array:
    """`by_replica`, with the dimensions after the rows divided along `axes`."""
    if not (sizes := _open_axes()):
        return x
    constrained: Array = jax.lax.with_sharding_constraint(x, _row_spec(sizes, axes, x.shape[: len(axes) + 1]))
    return constrained


def on_each_device(
    function: Callable[[Any, Any, Any], Array], axes: Sequence[str | None], shape: Sequence[int]
) -> Callable[[Any, Any, Any], Array]:
    """`function(divided, by_row, shared)` on each device's own rows, with no communication inside it.

    `divided` and the result begin with dimensions like `shape`: the rows, and then those that `axes` divide.
    `by_row` is divided only into its rows, and each device has the whole of `shared`.
    """
    if not (sizes := _open_axes()):
        return function
    spec = _row_spec(sizes, axes, shape)
    return jax.shard_map(
        function, in_specs=(spec, P(spec[0]), P()), out_specs=spec, axis_names=set(sizes), check_vma=False
    )


def row_by_row(function: Callable[[Any, Any], Array], by_head: Any, plan: Any) -> Array:
    """`function(by_head, plan)` for each of R rows. A device has its own rows and heads, and its own loops.

    The arrays of `by_head` are [R, T or 1, heads, ...], and the first has the fewest heads.
    """

    def local(by_head: Any, plan: Any, _: None) -> Array:
        if len(by_head[0]) == 1:
            return function(*jax.tree.map(lambda array: array.reshape(array.shape[1:]), (by_head, plan)))[
                None
            ]
        return jax.lax.map(lambda row: function(*row), (by_head, plan))  # type: ignore[no-any-return]

    return on_each_device(local, (None, TENSOR), by_head[0].shape[:3])(by_head, plan, None)


def _open_axes() -> dict[str, int]:
    """The axes that the compiler still has to divide the current code along; none on one device."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {axis: mesh.shape[axis] for axis in mesh.auto_axes if axis in AXES}
    return sizes if math.prod(sizes.values()) > 1 else {}


def _row_spec(sizes: Mapping[str, int], axes: Sequence[str | None], shape: Sequence[int]) -> P:
    fitting = (
        a if a and a in sizes and n % sizes[a] == 0 else None for a, n in zip(axes, shape[1:], strict=True)
    )
    # A single row is computed by every replica.
    rows = tuple(axis for axis in REPLICAS if axis in sizes) if shape[0] > 1 else ()
    return P(rows or None, *fitting)
