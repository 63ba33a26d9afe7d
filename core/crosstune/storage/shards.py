"""A checkpoint's tensor files, which the processes of a run take turns to write."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import xxhash

from crosstune.backend.engine import Tensor
from crosstune.models.parts import StoredTensors, tensors_in
from crosstune.models.weights import in_shards, write_file, write_index
from crosstune.storage.store import Store

BLOCK_BYTES = 2**24
"""Of one read, which in an object store is one request."""


@attrs.frozen
class ShardWriter:
    """Every process is given all the tensors, and keeps only those of the one file that is its turn."""

    folder: Store
    shard_bytes: int
    rank: int
    writers: int
    """The first so many processes write."""
    files: dict[str, Any] = attrs.field(factory=dict)
    """What this process has written, as a manifest lists it."""

    def write(self, tensors: Iterable[tuple[str, Tensor]], stem: str, dtype: str | None = None) -> None:
        """A file is published before the number of files is known, so their names lack the usual `-of-N`."""
        own: dict[str, Tensor] = {}
        weight_map: dict[str, str] = {}
        last = total = 0
        for number, name, tensor in in_shards(tensors, dtype, self.shard_bytes):
            # Each waits until all have a full file, or gathering the next tensor would wait for each in turn.
            if own and number // self.writers > last // self.writers:
                self._publish(weight_map[next(iter(own))], partial(write_file, own))
                own.clear()
            if number % self.writers == self.rank:
                own[name] = tensor
            weight_map[name] = f"{stem}-{number + 1:05}.safetensors"
            last, total = number, total + tensor.nbytes
        if last and own:
            self._publish(weight_map[next(iter(own))], partial(write_file, own))
        if last and self.rank == 0:
            self._publish(f"{stem}.safetensors.index.json", partial(write_index, weight_map, total))
        elif self.rank == 0:
            self._publish(f"{stem}.safetensors", partial(write_file, own))

    def _publish(self, name: str, write: Callable[[Path], None]) -> None:
        with self.folder.staging() as staged:
            write(staged / name)
            with (staged / name).open("rb") as file:
                self.files[name] = describe(file)
            self.folder.publish_files(staged)


def describe(file: BinaryIO) -> dict[str, Any]:
    """A file as a manifest lists it."""
    digest = xxhash.xxh3_128()
    while block := file.read(BLOCK_BYTES):
        digest.update(block)
    return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def read_shards(folder: Store, stem: str) -> StoredTensors:
    """`<stem>.safetensors`, or the shards that its index names, left where they are."""
    index = folder.read(f"{stem}.safetensors.index.json")
    files = sorted(set(json.loads(index)["weight_map"].values())) if index else [f"{stem}.safetensors"]
    found = (tensors_in(partial(folder.open, file)) for file in files)
    return StoredTensors({name: tensor for each in found for name, tensor in each.items()})
