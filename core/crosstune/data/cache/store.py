"""Prepared samples in one memory-mapped file.

    records   each sample's sequence lengths, then its arrays, end to end, then its images if it has any
    index     an `INDEX` entry for each sample
    notes     JSON: the forms of the records, and whatever the writer adds
    footer    where the index and the notes start, and a checksum of all that is before it

A form lists the names, types and shapes of a record's arrays. Samples may differ in theirs, so every sample
comes back exactly as it went in.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Iterable, Mapping
from typing import IO, Any

import attrs
import numpy as np
import xxhash
from numpy.typing import NDArray

from crosstune.data.images.files import placed_as_json, placed_from_json
from crosstune.data.samples import Sample, TokenSequence
from crosstune.errors import UserError

INDEX = np.dtype(
    [
        ("offset", "<i8"),
        ("row", "<i8"),
        ("tokens", "<i4"),
        ("form", "<i4"),
        ("splittable", "?"),
        ("ids_digest", "<u8"),  # Of the token ids alone: what makes two samples duplicates.
        ("digest", "<u8"),  # Of all that is trained on.
    ]
)
_PLACES = struct.Struct("<qq")
_CHECKSUM_BYTES = 8
_READS_BETWEEN_RELEASES = 256


class TokenStoreWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._checksum = xxhash.xxh3_64()
        self._size = 0
        self._index: list[NDArray[Any]] = []
        self._forms: dict[Any, tuple[int, int]] = {}
        self.holds_files = False
        """Some image came inside its row, so there is no file to refer to, and it is stored here."""

    def add(self, samples: Iterable[Sample]) -> None:
        entries, records, offset = [], [], self._size
        for sample in samples:
            form, record = _encode(sample)
            if form not in self._forms:
                self._forms[form] = len(self._forms), xxhash.xxh3_64_intdigest(_json(form))
            number, form_digest = self._forms[form]
            ids = b"|".join([s.input_ids.astype("<i4", copy=False).tobytes() for s in sample.sequences])
            keys = np.array([image.key for image in sample.images], "<i8").tobytes()
            digests = (
                xxhash.xxh3_64_intdigest(ids + keys),
                xxhash.xxh3_64_intdigest(record + keys, form_digest),
            )
            if keys:
                record += _encode_images(sample)
                self.holds_files |= any(isinstance(image.source, bytes) for image in sample.images)
            splittable = sample.splittable and len(sample.sequences) == 1
            entries.append((offset, sample.row, sample.token_count, number, splittable, *digests))
            records.append(record)
            offset += len(record)
        self._write(b"".join(records))
        self._index.append(np.array(entries, INDEX))

    def finish(self, notes: Mapping[str, Any]) -> None:
        index_at = self._size
        for part in self._index:
            self._write(part.tobytes())
        notes_at = self._size
        self._write(_json({**notes, "forms": list(self._forms)}))
        self._write(_PLACES.pack(index_at, notes_at))
        self._file.write(self._checksum.digest())
        self._file.flush()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._checksum.update(data)
        self._size += len(data)


class TokenStore:
    """Reads what a `TokenStoreWriter` wrote. It outlives `file`, which may be closed and even deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads = 0
        footer_at = len(self._map) - _PLACES.size - _CHECKSUM_BYTES
        index_at, notes_at = _PLACES.unpack_from(self._map, footer_at)
        self.index = np.frombuffer(self._map, INDEX, (notes_at - index_at) // INDEX.itemsize, index_at)
        self.notes = json.loads(self._map[notes_at:footer_at])

    def __len__(self) -> int:
        return len(self.index)

    def sample(self, item: int, *, source: int = 0, index: int = -1) -> Sample:
        at, row, _, form, splittable, _, _ = self.index[item].item()

        def take(dtype: str, shape: list[int]) -> NDArray[Any]:
            nonlocal at
            array = np.frombuffer(self._map, dtype, math.prod(shape), at)
            at += array.nbytes
            return array.reshape(shape).copy()

        sequence_forms, value_forms, *has_images = self.notes["forms"][form]
        lengths = take("<i4", [len(sequence_forms)]).tolist()
        sequences = tuple(
            TokenSequence(
                take("<i4", [length]),
                take("<i4", [length]),
                take("<i4", [length]) if has_types else None,
                {name: take(dtype, [length, *shape]) for name, dtype, shape in token_forms},
            )
            for length, (has_types, token_forms) in zip(lengths, sequence_forms, strict=True)
        )
        values = {name: take(dtype, shape) for name, dtype, shape in value_forms}
        if has_images:
            described = json.loads(take("u1", take("<i8", [1]).tolist()).tobytes())
            sequences = tuple(
                attrs.evolve(sequence, images=tuple(map(placed_from_json, own)))
                for sequence, own in zip(sequences, described, strict=True)
            )
        self._release_now_and_then(at_once=bool(has_images))
        return Sample(sequences, values, row, source, splittable, index)

    def _release_now_and_then(self, *, at_once: bool) -> None:
        # Pages that were read count as this process's memory until it lets go of them.
        self._reads += 1
        if (at_once or self._reads % _READS_BETWEEN_RELEASES == 0) and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def is_whole(file: IO[bytes]) -> bool:
    """Whether the file is a finished store, with not a byte changed."""
    if (left := file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES) < 0:
        return False
    file.seek(0)
    checksum = xxhash.xxh3_64()
    while chunk := file.read(min(left, 2**20)):
        checksum.update(chunk)
        left -= len(chunk)
    return checksum.digest() == file.read()


def _encode(sample: Sample) -> tuple[Any, bytes]:
    parts = [struct.pack(f"<{len(sample.sequences)}i", *map(len, sample.sequences))]

    def named(values: Mapping[str, Any], skip_axes: int) -> tuple[Any, ...]:
        forms = []
        for name in sorted(values):
            array = np.asarray(values[name])
            if array.dtype.hasobject:
                raise UserError(
                    f"The value {name!r} of row {sample.row} is not a number or an array of them."
                )
            parts.append(array.tobytes())
            forms.append((name, array.dtype, array.shape[skip_axes:]))
        return tuple(forms)

    sequence_forms = []
    for sequence in sample.sequences:
        for ids in (sequence.input_ids, sequence.labels, sequence.token_type_ids):
            if ids is not None:
                parts.append(ids.astype("<i4", copy=False).tobytes())
        sequence_forms.append((sequence.token_type_ids is not None, named(sequence.token_values, 1)))
    form = (tuple(sequence_forms), named(sample.values, 0), *(["images"] if sample.images else []))
    return form, b"".join(parts)


def _encode_images(sample: Sample) -> bytes:
    described = _json([list(map(placed_as_json, sequence.images)) for sequence in sample.sequences])
    return struct.pack("<q", len(described)) + described


def _json(value: Any) -> bytes:
    return json.dumps(value, default=str).encode()
