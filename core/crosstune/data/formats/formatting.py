"""Applies `formatting_func` and `dataset_text_field`, which come before a trainer's transform."""

from collections.abc import Callable, Mapping
from typing import Any

from crosstune.data.formats.cells import brief
from crosstune.data.formats.detect import FORMAT_COLUMNS, SYSTEM_COLUMNS
from crosstune.data.formats.rows import RowView, fold, view, without
from crosstune.data.samples import SourceRow
from crosstune.errors import RowError, UserError

FormattingFunc = Callable[[dict[str, Any]], Any]


class _WatchedRow(dict[str, Any]):
    """A plain row for a user's function, which notes the columns that it takes."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(data)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.read.add(key)
        return super().pop(key, *default)


def formatted(
    row: SourceRow, formatting_func: FormattingFunc | None, text_field: str | None, ignored: frozenset[str]
) -> tuple[RowView, set[str]]:
    """The row for the trainer, without the `ignored` columns, and the columns that the function took."""
    if formatting_func is None:
        viewed, taken = _with_text_field(view(row), text_field), set[str]()
    else:
        watched = _WatchedRow(row.data)
        viewed, taken = _apply(formatting_func, watched, row, text_field), watched.read
    if ignored:
        viewed = RowView(without(viewed.data, ignored), viewed.columns, viewed.classes)
    return viewed, taken


def _apply(
    formatting_func: FormattingFunc, given: _WatchedRow, row: SourceRow, text_field: str | None
) -> RowView:
    try:
        result = formatting_func(given)
    except UserError:
        raise
    except Exception as error:
        raise RowError(
            f"`formatting_func` raised {error!r} on a row with columns {list(row.data)}."
        ) from error

    is_list = isinstance(result, list | tuple)
    if is_list and len(result) == 1 and isinstance(result[0], str):
        result = result[0]
    if isinstance(result, Mapping):
        result = dict(result)
        kept = {name: key for name, key in row.columns.items() if key in RowView(result, {})}
        return _with_text_field(RowView(result, kept), text_field)
    if isinstance(result, str):
        column = "text"
    elif is_list and result and all(isinstance(turn, Mapping) for turn in result):
        column = "messages"
    else:
        raise RowError(
            f"`formatting_func` returned {brief(result)}. It is given one row, and must return one string,"
            " a list of messages or a row."
        )
    # Columns such as a label or `tools` still reach the trainer. The system prompt was the function's to use.
    data = {key: value for key, value in row.data.items() if fold(key) not in (column, *SYSTEM_COLUMNS)}
    kept = {name: key for name, key in row.columns.items() if fold(name) not in {*FORMAT_COLUMNS, "system"}}
    return RowView({**data, column: result}, {**kept, column: column})


def _with_text_field(row: RowView, text_field: str | None) -> RowView:
    # TRL's default is "text", so configs carry that value along with data that has no such column.
    if text_field is None or "text" in row.columns or (text_field == "text" and "text" not in row):
        return row
    return RowView(row.data, {**row.columns, "text": text_field}, row.classes)
