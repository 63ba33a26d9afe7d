"""Reads a part of a stored tensor and none of the rest, from a disk or from an object store."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Opener = Callable[[], AbstractContextManager[BinaryIO]]

_DTYPES: dict[str, Any] = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (2, 4, 8)},
    **{"I8": np.int8, "U8": np.uint8, "BOOL": np.bool_, "C64": np.complex64, "BF16": ml_dtypes.bfloat16},
    **{"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2},
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@attrs.frozen
class StoredTensor:
    """Indexed with slices, it reads the rows that the first one spans. As an array, it reads them all."""

    _open: Opener
    _offset: int
    _dtype: str
    shape: tuple[int, ...]

    def __getitem__(self, part: tuple[slice, ...]) -> NDArray[Any]:
        if not part:
            return self._read(0, self.shape)
        start, stop, step = part[0].indices(self.shape[0])
        assert step == 1
        rows = self._read(start * math.prod(self.shape[1:]), (max(stop - start, 0), *self.shape[1:]))
        return rows[:, *part[1:]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[()], dtype)

    def _read(self, skipped: int, shape: tuple[int, ...]) -> NDArray[Any]:
        values = np.empty(math.prod(shape), _DTYPES[self._dtype])
        with self._open() as file:
            file.seek(self._offset + skipped * values.itemsize)
            if values.size and file.readinto(values.view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
                raise OSError(f"{file} ends in the middle of a tensor.")
        return values.reshape(shape)


def tensors_in(opener: Opener) -> dict[str, StoredTensor]:
    """Those of one safetensors file. The library reads only from a path, and no 8-bit floats for numpy."""
    with opener() as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(opener, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


class StoredTensors(Mapping[str, NDArray[Any]]):
    """Each lookup reads a whole tensor."""

    def __init__(self, unread: Mapping[str, StoredTensor]) -> None:
        self.unread = unread

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.unread[name][()]

    def __contains__(self, name: object) -> bool:
        return name in self.unread

    def __iter__(self) -> Iterator[str]:
        return iter(self.unread)

    def __len__(self) -> int:
        return len(self.unread)


def unread(tensors: Mapping[str, NDArray[Any]]) -> Mapping[str, Any]:
    """For a sharded engine's `load_weights` and `load_optimizer_state`: the same tensors, still in storage.

    Each has a `shape`, and is read by `np.asarray`, or in part by indexing it with a tuple of slices. Only
    the slice of the first axis saves reading.
    """
    return tensors.unread if isinstance(tensors, StoredTensors) else tensors
