"""Hands rows to the encoder in batches of a size that is both quick and small."""

from collections.abc import Iterable, Iterator
from itertools import islice

from crosstune.encoding.encoder import Encoder
from crosstune.encoding.report import Report
from crosstune.samples import Sample, SourceRow

_FIRST_ROWS = 32
_MOST_ROWS = 1024
_TOKENS = 2**17


def tokenised(
    rows: Iterable[SourceRow], encoder: Encoder, report: Report, *, source: int, skip_bad_rows: bool
) -> Iterator[list[Sample]]:
    """The samples of each batch. A tokenizer spends far more memory on a token than its id takes."""
    remaining, size = iter(rows), _FIRST_ROWS
    while batch := list(islice(remaining, size)):
        samples = encoder.encode(batch, report, source=source, skip_bad_rows=skip_bad_rows)
        tokens = sum(sample.token_count for sample in samples)
        size = max(2, min(_MOST_ROWS, _TOKENS * len(batch) // max(tokens, 1)))
        yield samples
