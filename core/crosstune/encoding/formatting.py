"""Applies `formatting_func` and `dataset_text_field`, which come before a trainer's transform."""

from collections.abc import Callable, Mapping
from typing import Any

from crosstune.encoding.cells import brief
from crosstune.encoding.formats import FORMAT_COLUMNS
from crosstune.encoding.rows import RowView, fold, view
from crosstune.errors import RowError, UserError
from crosstune.samples import SourceRow

FormattingFunc = Callable[[dict[str, Any]], Any]


def formatted(row: SourceRow, formatting_func: FormattingFunc | None, text_field: str | None) -> RowView:
    if formatting_func is None:
        return _with_text_field(view(row), text_field)
    try:
        result = formatting_func(dict(row.data))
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
    data = {key: value for key, value in row.data.items() if fold(key) not in (column, "system")}
    kept = {name: key for name, key in row.columns.items() if fold(name) not in {*FORMAT_COLUMNS, "system"}}
    return RowView({**data, column: result}, {**kept, column: column})


def _with_text_field(row: RowView, text_field: str | None) -> RowView:
    # TRL's default is "text", so configs carry that value along with data that has no such column.
    if text_field is None or "text" in row.columns or (text_field == "text" and "text" not in row):
        return row
    return RowView(row.data, {**row.columns, "text": text_field})
