"""Safetensors files, read a tensor at a time and written a shard at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from crosstune.errors import UserError
from crosstune.models.parts import tensors_in

SHARD_BYTES = 2**30
DTYPES: dict[str, Any] = {"fp32": np.float32, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}
_FP8 = ("F8_E4M3", "F8_E5M2", "F8_E8M0")


class Weights(Mapping[str, NDArray[Any]]):
    """The tensors of some safetensors files. Nothing is held in memory: each lookup reads one."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self._stored_dtypes: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in files:
            try:
                with safe_open(file, framework="np") as opened:
                    for name in opened.offset_keys():
                        self._files[name] = file
                        self.shapes[name] = tuple(opened.get_slice(name).get_shape())
                        self._stored_dtypes[name] = opened.get_slice(name).get_dtype()
            except (SafetensorError, OSError) as error:
                raise UserError(f"{file} is damaged or missing ({error}). Get it again.") from error
        self.dtypes = set(self._stored_dtypes.values())

    @classmethod
    def in_folder(cls, folder: Path, stem: str = "model") -> "Weights":
        """`<stem>.safetensors`, or the shards that its index names. Empty if there is neither."""
        if (single := folder / f"{stem}.safetensors").exists():
            return cls([single])
        if not (index := folder / f"{stem}.safetensors.index.json").exists():
            return cls([])
        return cls(
            folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        )

    def dtype_of(self, name: str) -> str:
        """As safetensors names it."""
        return self._stored_dtypes[name]

    def is_fp8(self, name: str) -> bool:
        return self._stored_dtypes.get(name) in _FP8

    def __getitem__(self, name: str) -> NDArray[Any]:
        if self.is_fp8(name):
            return np.asarray(tensors_in(lambda: self._files[name].open("rb"))[name])
        with safe_open(self._files[name], framework="np") as opened:
            return np.asarray(opened.get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def digest(self) -> str:
        """Tells models apart cheaply, wherever they are stored: by shapes, and each tensor's last row."""
        digest = xxhash.xxh3_128(json.dumps(self.shapes, sort_keys=True).encode())
        for name, shape in sorted(self.shapes.items()):
            if shape and all(shape):
                with safe_open(self._files[name], framework="np") as opened:
                    if not (part := opened.get_slice(name)).get_dtype().startswith("F8"):
                        digest.update(part[shape[0] - 1 :].tobytes())
        return digest.hexdigest()


def write_weights(
    folder: Path,
    tensors: Iterable[tuple[str, NDArray[Any]]],
    stem: str = "model",
    *,
    dtype: str | None = None,
    shard_bytes: float = SHARD_BYTES,
) -> None:
    """Write `<stem>.safetensors`, or shards and their index, as transformers does."""
    numbers: dict[str, int] = {}
    shard: dict[str, NDArray[Any]] = {}
    last = total = 0
    for number, name, tensor in in_shards(tensors, dtype, shard_bytes):
        if number > last:
            write_file(shard, folder / f"{stem}-{last}.partial")
            shard.clear()
        shard[name], numbers[name] = tensor, number
        last, total = number, total + tensor.nbytes
    write_file(shard, folder / f"{stem}-{last}.partial")

    files = [f"{stem}-{number + 1:05}-of-{last + 1:05}.safetensors" for number in range(last + 1)]
    for number, file in enumerate(files if last else [f"{stem}.safetensors"]):
        (folder / f"{stem}-{number}.partial").rename(folder / file)
    if last:
        weight_map = {name: files[number] for name, number in numbers.items()}
        write_index(weight_map, total, folder / f"{stem}.safetensors.index.json")


def in_shards(
    tensors: Iterable[tuple[str, NDArray[Any]]], dtype: str | None, shard_bytes: float
) -> Iterator[tuple[int, str, NDArray[Any]]]:
    """Each tensor as it is to be stored, after the number of its shard and its name."""
    number = held = 0
    for name, given in tensors:
        tensor = np.asarray(_cast(name, given, dtype), order="C")
        if held and held + tensor.nbytes > shard_bytes:
            number, held = number + 1, 0
        held += tensor.nbytes
        yield number, name, tensor


def write_file(tensors: dict[str, NDArray[Any]], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    # safetensors writes through a temporary file, which only its owner may read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_index(weight_map: Mapping[str, str], total_bytes: int, path: Path) -> None:
    listing = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    path.write_text(json.dumps(listing, indent=2), encoding="utf-8")


def _cast(name: str, tensor: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    if dtype is None or tensor.dtype.kind in "iub":
        return tensor
    with np.errstate(over="ignore"):
        cast = tensor.astype(DTYPES[dtype], copy=False)
    if dtype == "fp16" and np.isinf(cast).any():
        raise UserError(f"{name} has values too large for fp16. Use bf16 or fp32.")
    return cast
