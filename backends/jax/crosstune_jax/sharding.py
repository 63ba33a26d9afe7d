"""The mesh, and where each array lives on it. The compiler adds the communication.

`data` replicates the model, `fsdp` divides its weights among replicas, and `tensor` divides each product.

With `context_parallel`, one more axis divides a replica's tokens: `context`, or `context_fsdp` if it divides
the weights too. Where tokens mix, its devices trade their share of the tokens for a share of the heads, as in
DeepSpeed Ulysses. A kernel so sees whole rows, and every device has the same work under any mask.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from crosstune import UserError
from crosstune.backend import EngineOptions, own_value
from crosstune_jax.weight import Label

DATA, FSDP, TENSOR = AXES = "data", "fsdp", "tensor"
CONTEXT, CONTEXT_FSDP = TOKENS = "context", "context_fsdp"
REPLICAS = (DATA, FSDP)
HEADS = (TENSOR, *TOKENS)
SHARDS = (FSDP, CONTEXT_FSDP, TENSOR)
REPLICATED_SHARE = 0.4
"""`sharding: auto` replicates a model whose weights and optimiser state take less of a device than this."""

Axes = str | tuple[str, ...] | None
"""What divides one dimension. An axis that the mesh lacks, or whose size doesn't fit, is passed over."""


def axis_sizes(options: EngineOptions, devices: int, *, large: bool = False) -> dict[str, int]:
    """The size of each axis. Only `large` can depend on the model, and it never changes data x fsdp."""
    parts = own_value(options, "context_parallel")
    if devices % parts:
        raise UserError(
            f"`context_parallel` is {parts}, which doesn't divide the {devices} device(s) of this run. "
            "Lower it, or set `devices` to a multiple of it."
        )
    shards = options.sharding == "fsdp" or (options.sharding == "auto" and large)
    sizes = _named_sizes(options, devices, parts, shards=shards)
    context = {CONTEXT_FSDP if shards or sizes[FSDP] > 1 else CONTEXT: parts} if parts > 1 else {}
    return {DATA: sizes[DATA], FSDP: sizes[FSDP], **context, TENSOR: sizes[TENSOR]}


def _named_sizes(options: EngineOptions, devices: int, parts: int, *, shards: bool) -> dict[str, int]:
    """Of the axes that `mesh` may name, each of whose places has `parts` devices."""
    if options.mesh is None:
        return dict.fromkeys(AXES, 1) | {FSDP if shards else DATA: devices // parts}
    if unknown := set(options.mesh) - set(AXES):
        raise UserError(
            f"`mesh` has the axis {unknown.pop()!r}. Its axes are data, fsdp and tensor, "
            "and `context_parallel` splits sequences."
        )
    sizes = dict.fromkeys(AXES, 1) | options.mesh
    free = [axis for axis, size in sizes.items() if size == -1]
    if len(free) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
        raise UserError(f"`mesh` is {options.mesh}, but sizes must be positive, and only one may be -1.")
    sizes |= dict.fromkeys(free, devices // parts // abs(math.prod(sizes.values())))
    if math.prod(sizes.values()) * parts != devices:
        beside = f" with `context_parallel: {parts}`" if parts > 1 else ""
        raise UserError(
            f"`mesh` is {options.mesh}, which{beside} doesn't multiply to the {devices} device(s) "
            "of this run. Change a size, make one -1, or set `devices`."
        )
    if options.sharding == ("none" if sizes[FSDP] > 1 else "fsdp" if sizes[DATA] > 1 else None):
        raise UserError(f"`sharding: {options.sharding}` contradicts `mesh: {options.mesh}`. Give only one.")
    return sizes


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    shape, names = list(sizes.values()), tuple(sizes)
    if devices[0].platform != "tpu" or len(devices) == 1:
        return Mesh(np.reshape(devices, shape), names)
    # This puts the axes that talk most on neighbouring chips.
    return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), names)


def size_along(sizes: Mapping[str, int], axes: Sequence[str]) -> int:
    return math.prod(sizes.get(axis, 1) for axis in axes)


def weight_sharding(mesh: Mesh, label: Label, shape: Sequence[int]) -> NamedSharding:
    """An axis that doesn't divide its dimension leaves it whole."""
    own = [(FSDP, CONTEXT_FSDP) if axis == FSDP else axis for axis in label.axes]
    return NamedSharding(mesh, P(*_fitting(mesh.shape, [None] * (len(shape) - len(own)) + own, shape)))


def token_parts() -> int:
    """How many devices split each row's tokens in the code that is being traced."""
    return size_along(_open_axes(), TOKENS)


def by_replica(x: Array, *, last: str | None = None) -> Array:
    """Keep each row of `x` [R, T, ...] on its own replica, with the last dimension divided along `last`."""
    between = [TOKENS if dimension == 1 else None for dimension in range(1, x.ndim - 1)]
    return leading_axes(x, *between, last)


def with_whole_rows(x: Array) -> Array:
    """Where rows are split, give a device every token of `x` [R, T, heads, ...] and a share of the heads."""
    return leading_axes(_with_split_rows(x), None, HEADS) if token_parts() > 1 else x


def with_split_rows(x: Array) -> Array:
    """The way back from `with_whole_rows`."""
    return _with_split_rows(leading_axes(x, None, HEADS)) if token_parts() > 1 else x


def _with_split_rows(x: Array) -> Array:
    return leading_axes(x, TOKENS, TENSOR)


def for_lookup(table: Array) -> Array:
    """Where rows are split, gather the width of `table` [ids, width], or the compiler gathers every token."""
    if token_parts() == 1:
        return table
    spec = P(*_fitting(_open_axes(), [TENSOR, None], table.shape))
    gathered: Array = jax.lax.with_sharding_constraint(table, spec)
    return gathered


def leading_axes(x: Array, *axes: Axes) -> Array:
    """Keep each row of `x` on its own replica, with the dimensions after the rows divided along `axes`."""
    if not (sizes := _open_axes()):
        return x
    constrained: Array = jax.lax.with_sharding_constraint(x, _row_spec(sizes, axes, x.shape[: len(axes) + 1]))
    return constrained


def on_each_device(
    function: Callable[[Any, Any, Any], Array], axes: Sequence[Axes], shape: Sequence[int]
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

    The arrays of `by_head` are [R, T or 1, heads, ...], and the first has the fewest heads. The result has
    the most.
    """

    def local(by_head: Any, plan: Any, _: None) -> Array:
        if len(by_head[0]) == 1:
            return function(*jax.tree.map(lambda array: array.reshape(array.shape[1:]), (by_head, plan)))[
                None
            ]
        return jax.lax.map(lambda row: function(*row), (by_head, plan))  # type: ignore[no-any-return]

    if token_parts() == 1:
        return on_each_device(local, (None, TENSOR), by_head[0].shape[:3])(by_head, plan, None)
    heads = max(x.shape[2] for x in jax.tree.leaves(by_head))
    by_head = jax.tree.map(with_whole_rows, _divisible(by_head, heads, size_along(_open_axes(), HEADS)))
    out = on_each_device(local, (None, HEADS), by_head[0].shape[:3])(by_head, plan, None)
    return with_split_rows(out)[:, :, :heads]


def _divisible(by_head: Any, heads: int, parts: int) -> Any:
    """`by_head` with heads that `parts` devices can share equally, each with the keys that its queries need.

    A key head is copied where its queries must part, and spare heads at the end fill the last devices.
    """
    kv_heads = by_head[0].shape[2]

    def filled(group: int) -> int:
        return math.ceil(heads / (group * parts)) * group * parts

    whole_group = heads // kv_heads
    group = min((size for size in range(whole_group, 0, -1) if whole_group % size == 0), key=filled)
    queries = np.arange(filled(group)) % heads

    def select(x: Array) -> Array:
        chosen = queries if x.shape[2] == heads else queries[::group] // whole_group
        return x if len(chosen) == x.shape[2] else x[:, :, chosen]

    return jax.tree.map(select, by_head)


def _open_axes() -> dict[str, int]:
    """The axes that the compiler still has to divide the current code along; none on one device."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {axis: mesh.shape[axis] for axis in mesh.auto_axes if axis in (*AXES, *TOKENS)}
    return sizes if math.prod(sizes.values()) > 1 else {}


def _row_spec(sizes: Mapping[str, int], axes: Sequence[Axes], shape: Sequence[int]) -> P:
    # A single row is computed by every replica.
    rows = tuple(axis for axis in REPLICAS if axis in sizes) if shape[0] > 1 else ()
    return P(rows or None, *_fitting(sizes, axes, shape[1:]))


def _fitting(sizes: Mapping[str, int], axes: Sequence[Axes], shape: Sequence[int]) -> Iterator[Axes]:
    for wanted, length in zip(axes, shape, strict=True):
        found: tuple[str, ...] = ()
        for axis in (wanted,) if isinstance(wanted, str) else wanted or ():
            if axis in sizes and length % size_along(sizes, (*found, axis)) == 0:
                found += (axis,)
        yield found or None
