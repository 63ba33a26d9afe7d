"""A source's row under the names that trainers ask for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from crosstune.data.samples import SourceRow
from crosstune.errors import RowError, did_you_mean


class MissingColumnError(RowError, KeyError):
    """A `KeyError`, so that `row.get` works, which reaches the user as a bad row if nobody catches it."""

    __str__ = RowError.__str__


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column or role name without its letter case and spacing: `" Input IDs"` is `input_ids`."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def folded(value: Any) -> dict[str, Any]:
    """An object with its keys folded and its nulls left out. Anything else gives an empty one."""
    return {fold(k): v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else {}


def without(data: Mapping[str, Any], names: frozenset[str]) -> Mapping[str, Any]:
    """A row or a message without the keys that fold to one of `names`."""
    return {key: value for key, value in data.items() if fold(key) not in names} if names else data


class RowView(Mapping[str, Any]):
    """A row with `columns` applied and names matched loosely. It notes which columns are read."""

    def __init__(
        self,
        data: Mapping[str, Any],
        columns: Mapping[str, str],
        classes: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.data = data
        self.columns = columns
        self.classes = classes or {}
        self.read: set[str] = set()
        """The source's own names of the columns read so far."""
        self.format: str | None = None
        """The format that the transform took the row for, if it says."""
        self._names, self._folded = _match(tuple(data), tuple(columns.items()))

    def __getitem__(self, name: str) -> Any:
        keys = [self._names[name]] if name in self._names else self._folded.get(fold(name), [])
        if not keys:
            wanted = self.columns.get(name, name)
            hint = did_you_mean(wanted, map(str, self.data)) or f" Name it with `columns: {{{name}: NAME}}`."
            raise MissingColumnError(f"There is no column {wanted!r}, only {list(self.data)}.{hint}")
        if len(keys) > 1:
            raise RowError(f"The columns {keys} could each be `{name}`. Choose: `columns: {{{name}: NAME}}`.")
        self.read.add(keys[0])
        return self.data[keys[0]]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (quicker than building the error)

    def __contains__(self, name: object) -> bool:
        return name in self._names or (isinstance(name, str) and fold(name) in self._folded)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def class_names(self, name: str) -> Sequence[str] | None:
        """The names of the ids in a column, if its dataset declares them with a `ClassLabel`."""
        names: Sequence[str] | None = RowView(self.classes, self.columns).get(name)
        return names

    def filled(self) -> set[str]:
        """The folded names of the columns that hold a value. Asking doesn't count as reading them."""
        return {fold(name) for name, key in self._names.items() if self.data[key] is not None}


def view(row: SourceRow) -> RowView:
    """The row as a transform sees it."""
    return RowView(row.data, row.columns, row.class_names)


@lru_cache(maxsize=256)
def _match(
    keys: tuple[str, ...], columns: tuple[tuple[str, str], ...]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The source's key for each visible name, and its candidates for each folded name."""
    names = {}
    for name, wanted in columns:
        found = [wanted] if wanted in keys else [key for key in keys if fold(key) == fold(wanted)]
        if len(found) > 1:
            raise RowError(f"`columns` names {wanted!r}, which could be any of {found}. Spell it exactly.")
        if found:
            names[name] = found[0]
    # A renamed column leaves its old name, and hides a column that already had the new one.
    renamed, claimed = set(names.values()), {fold(name) for name, _ in columns}
    names |= {key: key for key in keys if key not in renamed and fold(key) not in claimed}
    folded: dict[str, list[str]] = {}
    for name, key in names.items():
        folded.setdefault(fold(name), []).append(key)
    return names, folded
