import random

import numpy as np
import pytest

from crosstune_tag.entities import Scheme, matches

NAMES = ["O", *(f"{prefix}-{kind}" for kind in ("A", "B-C") for prefix in "BIES")]


def spans_of(rows, names=NAMES):
    scheme, tags = Scheme(names), np.array([names.index(tag) for row in rows for tag in row])
    return scheme, scheme.spans(tags, np.concatenate([np.arange(len(row)) == 0 for row in rows]), np)


def entities(rows, names=NAMES):
    scheme, spans = spans_of(rows, names)
    return [(scheme.kinds[spans.kind[at]], at, spans.stop[at]) for at in np.flatnonzero(spans.counted)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("B-X I-X O B-X B-X", [("X", 0, 2), ("X", 3, 4), ("X", 4, 5)]),
        ("I-X I-X B-X I-Y", [("X", 0, 2), ("X", 2, 3), ("Y", 3, 4)]),
        ("B-X E-X E-X S-X I-X", [("X", 0, 2), ("X", 2, 3), ("X", 3, 4), ("X", 4, 5)]),
        ("B-X L-X U-X U-X", [("X", 0, 2), ("X", 2, 3), ("X", 3, 4)]),
        ("person person O place", [("person", 0, 2), ("place", 3, 4)]),
        ("B I O B B", [("", 0, 2), ("", 3, 4), ("", 4, 5)]),
        ("B-X I-X | I-X", [("X", 0, 2), ("X", 2, 3)]),
    ],
)
def test_each_scheme(text, expected):
    rows = [row.split() for row in text.split("|")]
    assert entities(rows, sorted({tag for row in rows for tag in row})) == expected


def test_any_tags_count_as_in_seqeval():
    seqeval = pytest.importorskip("seqeval.metrics.sequence_labeling")
    rng = random.Random(0)
    true = [rng.choices(NAMES, k=rng.randint(1, 8)) for _ in range(500)]
    found = [[tag if rng.random() < 0.7 else rng.choice(NAMES) for tag in row] for row in true]
    theirs = [set(seqeval.get_entities(rows)) for rows in (found, true)]
    ours = [spans_of(rows)[1] for rows in (found, true)]
    assert [spans.counted.sum() for spans in ours] == list(map(len, theirs))
    assert matches(*ours).sum() == len(theirs[0] & theirs[1])
