"""Hands rows to the encoder in batches of a size that is both quick and small."""

from collections.abc import Iterable, Iterator
from typing import Any

from crosstune.data.samples import Sample, SourceRow
from crosstune.data.stats.counts import SourceStats
from crosstune.data.tokens.encoder import Encoder

_FIRST_ROWS = 32
_MOST_ROWS = 1024
_TOKENS = 2**17
_CHARACTERS = 2**19


def encode_batches(
    rows: Iterable[SourceRow], encoder: Encoder, report: SourceStats, *, source: int = 0, skip_bad_rows: bool
) -> Iterator[list[Sample]]:
    """The samples of each batch. A tokenizer spends far more memory on a token than its id takes.

    The tokens that the last batch gave set the number of rows, since a template adds to them. The rows' own
    size bounds it too, since most of a row may be cut off.
    """
    remaining, size = iter(rows), _FIRST_ROWS
    while batch := _take(remaining, size):
        samples = encoder.encode(batch, report, source=source, skip_bad_rows=skip_bad_rows)
        tokens = sum(sample.token_count for sample in samples)
        size = max(2, min(_MOST_ROWS, _TOKENS * len(batch) // max(tokens, 1)))
        yield samples


def _take(rows: Iterator[SourceRow], most: int) -> list[SourceRow]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += _characters(row.data)
        if len(batch) == most or characters >= _CHARACTERS:
            break
    return batch


def _characters(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if hasattr(value, "getexif"):
        return int(value.width * value.height)
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int) else sum(map(_characters, value))
    return 1
