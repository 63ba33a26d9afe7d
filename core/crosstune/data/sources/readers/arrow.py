"""Parquet and Arrow files, and the rows of anything else that Arrow stores."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from crosstune.data.sources.file import SourceFile
from crosstune.data.sources.limits import HARMLESS_BYTES, MAX_EXPANSION, too_compressed
from crosstune.errors import UserError

_BATCH_ROWS = 256

Restore = Callable[[Any], Any]


class _RowWithClasses(dict[str, Any]):
    class_names: dict[str, list[str]]


def class_names_of(row: Any) -> dict[str, list[str]]:
    """For each of a row's columns that `datasets` stored as a `ClassLabel`, or a list of them, the names."""
    return row.class_names if isinstance(row, _RowWithClasses) else {}


def read_parquet(file: SourceFile) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with _opened(file, "Parquet") as stream:
        parquet = pyarrow.parquet.ParquetFile(stream)
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                allowed = max(HARMLESS_BYTES, MAX_EXPANSION * column.total_compressed_size)
                if column.total_uncompressed_size > allowed:
                    raise too_compressed(file.name)
        yield from _rows(parquet.iter_batches(_BATCH_ROWS))


def read_arrow(file: SourceFile) -> Iterator[tuple[str, Any]]:
    import pyarrow.ipc

    with _opened(file, "Arrow") as stream:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if has_footer:
            reader = pyarrow.ipc.open_file(stream)
            yield from _rows(map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _rows(pyarrow.ipc.open_stream(stream))


def row_restorer(schema: Any) -> Restore:
    """A function that undoes, in a row of this schema, what Arrow does to nested objects.

    Arrow gives every object in a column the keys of all the others, as nulls, and a chat template would
    print those as arguments of a tool call. A real null looks the same and goes too, except in a column
    of Arrow's JSON type.
    """
    nested = {field.name: restore for field in schema if (restore := _restorer(field.type))}
    class_names = _class_names(schema)

    def restore_row(row: Any) -> Any:
        if nested and isinstance(row, dict):
            row = {name: nested[name](value) if name in nested else value for name, value in row.items()}
        if class_names and isinstance(row, dict):
            row = _RowWithClasses(row)
            row.class_names = class_names
        return row

    return restore_row


def _class_names(schema: Any) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: f[0] if isinstance(f, list) else f.get("feature", f) for name, f in features.items()}
        return {name: item["names"] for name, item in items.items() if item.get("_type") == "ClassLabel"}
    except (AttributeError, LookupError, TypeError, ValueError):  # `datasets` didn't write it.
        return {}


def _restorer(kind: Any) -> Restore | None:
    import pyarrow.types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed
    if pyarrow.types.is_struct(kind):
        fields = row_restorer(kind)
        return lambda v: fields({k: x for k, x in v.items() if x is not None}) if isinstance(v, dict) else v
    if hasattr(kind, "value_type") and (item := _restorer(kind.value_type)):
        return lambda v: [item(x) for x in v] if isinstance(v, list) else v
    return None


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


@contextmanager
def _opened(file: SourceFile, kind: str) -> Iterator[Any]:
    import pyarrow

    with file.open() as stream:
        try:
            yield stream if stream.seekable() else io.BytesIO(stream.read())
        except pyarrow.ArrowException as error:
            raise UserError(f"{file.name} is not a whole {kind} file: {error}") from error


def _rows(batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    number = 0
    for batch in batches:
        restore = row_restorer(batch.schema)
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield f"row {number}", restore(row)
                number += 1
