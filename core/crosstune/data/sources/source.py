"""An entry of `dataset`, opened: checked rows with their numbers and places, transforms applied."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, Protocol

import attrs

from crosstune.data.samples import SourceRow
from crosstune.data.sources.entries import DataEntry
from crosstune.data.sources.limits import fault_in_value
from crosstune.data.sources.options import SourceOptions
from crosstune.data.sources.origins import Files, Origin, open_origin
from crosstune.data.sources.readers.arrow import class_names_of
from crosstune.data.sources.transforms import apply_transform, build_transform
from crosstune.errors import RowError, UserError

_SLOW_TO_HASH = 2**28


class Counts(Protocol):
    """The part of a report that reading writes to."""

    def count(self, what: str, place: str, amount: int = 1) -> None: ...


@attrs.frozen
class Source:
    entry: DataEntry
    origin: Origin
    transforms: Sequence[Any]
    skip_bad_rows: bool

    @property
    def name(self) -> str:
        return self.origin.name

    def rows(self, counts: Counts | None = None) -> Iterator[SourceRow]:
        """One pass over the rows. Whatever is left out is counted in `counts`."""
        count: Callable[..., None] = counts.count if counts is not None else lambda *_: None

        def reject(place: str, error: RowError) -> None:
            if not self.skip_bad_rows:
                raise RowError(f"{place}: {error} `on_bad_row: skip` leaves such rows out.") from error
            count("bad rows skipped", place)

        rows = self._read(count, reject)
        for spec in self.transforms:
            rows = apply_transform(spec, rows, count, reject)
        return rows

    def _read(
        self, count: Callable[..., None], reject: Callable[[str, RowError], None]
    ) -> Iterator[SourceRow]:
        index, columns = -1, self.entry.columns or {}
        for index, (folder, place, item) in enumerate(islice(self._items(count), self.entry.max_rows)):
            data = _as_row(item)
            if isinstance(data, RowError):
                reject(place, data)
            else:
                yield SourceRow(data, index, place, columns, folder, class_names_of(item))
        if index < 0:
            raise UserError(f"{self.name} is empty: it has no rows.")

    def _items(self, count: Callable[..., None]) -> Iterator[tuple[str, str, Any]]:
        parts: list[tuple[str, Origin]] = [("", self.origin)]
        if isinstance(self.origin, Files):
            parts = [(file.folder, Files(self.name, [file])) for file in self.origin.files]
        return ((folder, *item) for folder, part in parts for item in part.items(count))

    def content(self) -> list[Any] | None:
        """All that decides the rows, as values and callables to fingerprint; None if it is not known."""
        if isinstance(self.origin, Files) and (self.origin.size or 0) > _SLOW_TO_HASH:
            next(attrs.evolve(self, transforms=()).rows(), None)  # A fault at the start shows at once.
        if (content := self.origin.content()) is None:
            return None
        transforms = [build_transform(spec) for spec in self.transforms]
        return [content, self.entry.columns, self.entry.max_rows, self.skip_bad_rows, transforms]


def open_sources(
    entries: list[DataEntry], options: SourceOptions, label: str, *, evaluation: bool, streaming: bool = False
) -> list[Source]:
    """Find the data of each entry, so that a missing file or an unknown transform shows before any work."""
    for spec in options.transforms:
        build_transform(spec)
    sources = []
    for number, given in enumerate(entries):
        entry = attrs.evolve(given, columns={**(options.columns or {}), **(given.columns or {})})
        own_label = f"{label}[{number}]" if len(entries) > 1 else label
        origin = open_origin(entry, own_label, options, evaluation, streaming)
        sources.append(Source(entry, origin, options.transforms, options.on_bad_row == "skip"))
    return sources


def _as_row(item: Any) -> dict[str, Any] | RowError:
    if isinstance(item, RowError):
        return item
    item = _plain(item)
    if isinstance(item, Mapping):
        row = {str(name): _plain(value) for name, value in item.items()}
    elif isinstance(item, str):
        row = {"text": item}
    elif isinstance(item, list | tuple) and item and isinstance(_plain(item[0]), Integral):
        row = {"input_ids": list(item)}
    elif isinstance(item, list | tuple) and item and all(isinstance(each, Mapping) for each in item):
        row = {"messages": list(item)}
    else:
        found = "null" if item is None else reprlib.repr(item)
        return RowError(
            f"A row is an object with named columns, a string, or a list of messages or ids; not {found}."
        )
    return fault_in_value(row) or row


def _plain(value: Any) -> Any:
    """An array or a tensor of any framework as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
