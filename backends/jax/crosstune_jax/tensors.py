"""Moves weights between named host tensors and stacked, sharded device arrays, one tensor at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from crosstune import UserError
from crosstune.backend import Tensor
from crosstune_jax.weight import Index, Label


def to_devices(label: Label, like: Any, read: Callable[[str], Any]) -> Array:
    """An array with the shape, dtype and sharding of `like`. A host holds only its own devices' shards.

    `read` gives arrays, or tensors of `crosstune.backend.unread`, of which a host reads only some rows.
    """
    sharding = _by_rows(label, like)
    places = sharding.addressable_devices_indices_map(like.shape)
    shards = {
        place: np.zeros(sharding.shard_shape(like.shape), like.dtype) for place in map(_key, places.values())
    }
    for index, name in label.tensors():
        tensor, shape = read(name), like.shape[len(index) :]
        if tensor.shape != shape:
            raise UserError(f"{name} is stored with shape {tensor.shape}, but this model's is {shape}.")
        rows: dict[Any, Any] = {}  # Devices that divide the columns share one read.
        for place, shard in shards.items():
            first, rest = place[len(index) :][:1], place[len(index) + 1 :]
            if first not in rows:
                rows[first] = tensor[_slices(first)]
            shard[index] = rows[first][..., *_slices(rest)] if rest else rows[first]
    array = jax.make_array_from_callback(like.shape, sharding, lambda place: shards[_key(place)])
    return array if sharding == like.sharding else jax.jit(_same, out_shardings=like.sharding)(array)


def _by_rows(label: Label, like: Any) -> Any:
    """The sharding to read in. Only rows lie together in a file, so hosts read those, and then swap parts."""
    sharding, first = like.sharding, len(label.stack.shape) if label.stack else 0
    divided = {axis: n for axis, n in enumerate(sharding.shard_shape(like.shape)) if n < like.shape[axis]}
    if sharding.is_fully_addressable or len(divided) != 1 or first in divided:
        return sharding
    ((axis, size),) = divided.items()
    if like.shape[first] % (like.shape[axis] // size):
        return sharding
    return NamedSharding(sharding.mesh, P(*[None] * first, sharding.spec[axis]))


def to_host(label: Label, array: Array) -> Iterator[tuple[str, Tensor]]:
    """Each tensor whole, on every process."""
    for index, name in label.tensors():
        yield name, fetch(array, index)


def fetch(array: Array, index: Index = ()) -> Tensor:
    """A copy of `array`, or of one slice. A view would stop the next update from reusing the buffer."""
    sharding = array.sharding
    whole = NamedSharding(sharding.mesh, P()) if isinstance(sharding, NamedSharding) else sharding
    return np.asarray(jax.jit(_slice, out_shardings=whole)(array, index))


def _slice(array: Array, index: tuple[Array, ...]) -> Array:
    return array[index] if index else array.copy()


def _same(array: Array) -> Array:
    return array


def _slices(key: tuple[tuple[int | None, int | None], ...]) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in key)


def _key(place: Any) -> tuple[tuple[int | None, int | None], ...]:
    """Slices can't be hashed before Python 3.12."""
    return tuple((each.start, each.stop) for each in place)
