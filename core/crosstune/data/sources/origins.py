"""Where rows come from: files, the hub, or a Python object. Each can be read any number of times."""

import json
import logging
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import attrs
import xxhash

from crosstune.config.components import build_component
from crosstune.data.sources.entries import DataEntry
from crosstune.data.sources.file import SourceFile
from crosstune.data.sources.folders import default_split
from crosstune.data.sources.options import SourceOptions
from crosstune.data.sources.paths import find_files, is_hub_dataset, near_files
from crosstune.data.sources.readers.arrow import class_names_of, row_restorer
from crosstune.errors import RowError, UserError

logger = logging.getLogger(__name__)

Note = Callable[[str, str], None]
Items = Iterator[tuple[str, Any]]


class Origin(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int | None:
        """In bytes or in rows; None if that is not known without reading to the end."""

    def items(self, note: Note) -> Items:
        """One pass: each item with its place, or a `RowError` in place of a malformed one."""

    def content(self) -> list[Any] | None:
        """Digests, and readers, that decide every item; None if the items can't be vouched for."""

    def stamp(self) -> Any:
        """Something cheap that changes when the content does."""


@attrs.frozen
class Files:
    name: str
    files: list[SourceFile]

    @property
    def size(self) -> int | None:
        sizes = [file.filesystem.size(file.path) for file in self.files]
        return None if None in sizes else sum(sizes)

    def items(self, note: Note) -> Items:
        for file in self.files:
            yield from _read(file, note)

    def content(self) -> list[Any]:
        readers = [build_component("source", file.format) for file in self.files]
        settings = [[f.compression, f.text_unit, f.keep_empty_rows, f.format] for f in self.files]
        return [list(map(_digest, self.files)), readers, settings]

    def stamp(self) -> Any:
        # Not all of `info`: the address that a URL redirects to may be signed anew each time.
        infos = [file.filesystem.info(file.path) for file in self.files]
        return [[info.get(key) for key in ("size", "mtime", "created", "ETag", "etag")] for info in infos]


@attrs.frozen
class Objects:
    """Rows that Python holds, or can fetch."""

    name: str
    holder: Any

    @property
    def size(self) -> int | None:
        return len(self.holder) if _is_indexed(self.holder) else None

    def items(self, note: Note) -> Items:
        if not hasattr(self.holder, "shard_names"):
            yield from _numbered(self.name, self._rows())
            return
        names = self.holder.shard_names
        for shard in names() if callable(names) else names:
            yield from _numbered(f"{self.name}, shard {shard}", self.holder.open_shard(shard))

    def _rows(self) -> Iterable[Any]:
        holder = self.holder
        if schema := getattr(getattr(holder, "features", None), "arrow_schema", None):
            return map(row_restorer(schema), holder)
        if hasattr(holder, "iloc"):  # Indexing a pandas table gives columns.
            return holder.to_dict("records") if holder.ndim == 2 else holder  # type: ignore[no-any-return]
        return map(holder.__getitem__, range(len(holder))) if _is_indexed(holder) else holder

    def content(self) -> list[Any] | None:
        # The rows themselves are hashed: `datasets`' own fingerprint misses a change in what `map` read.
        if not (isinstance(self.holder, list | tuple) or (self.size and hasattr(self.holder, "features"))):
            return None
        digest = xxhash.xxh3_128()
        try:
            for row in self._rows():
                digest.update(json.dumps(row, default=lambda array: array.tolist()).encode())
        except (AttributeError, TypeError, ValueError, RecursionError):
            return None
        return [digest.hexdigest(), class_names_of(next(iter(self._rows()), None))]

    def stamp(self) -> None:
        return None


def open_origin(
    entry: DataEntry, label: str, options: SourceOptions, evaluation: bool, streaming: bool
) -> Origin:
    """The origin of an entry. `label` names one that has no path."""
    holder = entry.path
    if isinstance(holder, str):
        label = holder
        if not holder.strip():
            raise UserError("The dataset's path is empty. Name a file, a folder or a dataset on the hub.")
        if is_hub_dataset(holder):
            holder = _from_hub(entry, evaluation, streaming)
            label = ":".join(filter(None, [label, entry.name, entry.split]))
        elif _is_saved_dataset(holder):
            import datasets

            holder = datasets.load_from_disk(holder)
        else:
            if entry.name is not None:
                logger.warning("%s is not on the hub, so `name: %s` has no effect.", holder, entry.name)
            output_dir = getattr(options, "output_dir", None)  # Only a whole run's config has one.
            files = find_files(holder, entry.format, entry.split, evaluation, output_dir)
            reading: dict[str, Any] = {
                "text_unit": options.text_unit,
                "keep_empty_rows": options.keeps_empty_rows,
            }
            return Files(label, [attrs.evolve(f, columns=entry.columns or {}, **reading) for f in files])
    if isinstance(holder, Mapping):
        holder = _pick_split(holder, label, entry.split, evaluation)
    if isinstance(holder, Iterator):
        raise UserError(
            f"`{label}` is an iterator, which can be read only once. Pass `list(rows)`, or "
            "`datasets.IterableDataset.from_generator(function)`."
        )
    if not (_is_indexed(holder) or isinstance(holder, Iterable) or hasattr(holder, "shard_names")):
        raise UserError(
            f"`{label}` must be a path, a hub name, or an object with `__len__` and `__getitem__`, with "
            f"`__iter__`, or with `shard_names` and `open_shard`; not {holder!r}."
        )
    return Objects(label, holder)


def _read(file: SourceFile, note: Note) -> Items:
    reader = build_component("source", file.format)
    where = "its start"
    try:
        file.check_expansion()
        for where, item in reader(attrs.evolve(file, note=lambda what, at: note(what, f"{file.name}, {at}"))):
            yield f"{file.name}, {where}", item
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, RowError) as error:
        raise UserError(f"Can't read {file.name} past {where}: {error}") from error


def _digest(file: SourceFile) -> str:
    digest = xxhash.xxh3_128()
    try:
        with file.open_stored() as stream:
            while chunk := stream.read(2**20):
                digest.update(chunk)
    except OSError as error:
        raise UserError(f"Can't read {file.name}: {error}") from error
    return digest.hexdigest()


def _numbered(name: str, rows: Iterable[Any]) -> Items:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows))


def _is_indexed(holder: Any) -> bool:
    # The iterable datasets of torch and of `datasets` have a `__getitem__` that gives no rows.
    iterable_only = any(base.__name__ == "IterableDataset" for base in type(holder).__mro__)
    return hasattr(holder, "__len__") and hasattr(holder, "__getitem__") and not iterable_only


def _is_saved_dataset(path: str) -> bool:
    markers = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    try:
        return any(all(Path(path, name).is_file() for name in names) for names in markers)
    except OSError:
        return False


def _from_hub(entry: DataEntry, evaluation: bool, streaming: bool) -> Any:
    import datasets

    split = entry.split or (None if evaluation else "train")
    try:
        return datasets.load_dataset(entry.path, name=entry.name, split=split, streaming=streaming)
    except Exception as error:  # The hub client, the network and each file format have kinds of their own.
        cause = str(error).strip().partition("\n\n")[0] or type(error).__name__
        raise UserError(
            f"There is no file or folder {entry.path}, and as a dataset on the hub it did not load: "
            f"{cause}{near_files(entry.path)}"
        ) from error


def _pick_split(splits: Mapping[str, Any], label: str, split: str | None, evaluation: bool) -> Any:
    chosen = split or default_split(list(splits), evaluation)
    if chosen is None or chosen not in splits:
        raise UserError(f"{label} has the splits {', '.join(splits)}. Choose one with {{path, split}}.")
    if split is None:
        logger.info("%s: reading the split %r.", label, chosen)
    return splits[chosen]
