"""Entities in a run of tags, found as conlleval and seqeval find them, with array operations alone."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Array = Any

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
_ALIASES = {"L": "E", "U": "S"}


class Spans(NamedTuple):
    """For each of N words, its entity. A word outside any is a span of its own, of kind 0."""

    kind: Array
    stop: Array
    """The place after its last word."""
    counted: Array
    """True at the first word of each entity."""


class Scheme:
    """What each tag says of its word. IOB1, IOB2, IOE, BIOES, BILOU and plain IO all follow one rule."""

    def __init__(self, names: Sequence[str]) -> None:
        bare = set(names) <= set("BIOESLU")
        parts = [(_ALIASES.get(name, name), "") if bare else _split(name) for name in names]
        self.marks_entities = "O" in names or any(map(_PREFIXED.fullmatch, names))
        self.kinds = [None, *sorted({kind for prefix, kind in parts if prefix != "O"})]
        self._table = [
            [0 if prefix == "O" else self.kinds.index(kind), int(prefix in "BI"), int(prefix in "IE")]
            for prefix, kind in parts
        ]

    def spans(self, tags: Array, starts_row: Array, xp: Any) -> Spans:
        """`tags` [N] are the ids of several rows end to end, and no entity reaches across `starts_row`."""
        device = getattr(tags, "device", None)  # An array that is being traced has none.
        table = xp.asarray(self._table, device=device)[tags]
        kind, may_go_on, may_follow = table[:, 0], table[:, 1] > 0, table[:, 2] > 0
        continues = may_follow & xp.roll(may_go_on, 1) & (kind == xp.roll(kind, 1)) & ~starts_row
        number = xp.cumulative_sum(xp.astype(~continues, xp.int32))
        return Spans(kind, xp.searchsorted(number, number, side="right"), ~continues & (kind > 0))


def matches(found: Spans, true: Spans) -> Array:
    """[N] True at the first word of each entity that is in both, with the same kind and the same ends."""
    return found.counted & true.counted & (found.kind == true.kind) & (found.stop == true.stop)


def _split(name: str) -> tuple[str, str]:
    if prefixed := _PREFIXED.fullmatch(name):
        return _ALIASES.get(prefixed[1], prefixed[1]), prefixed[2]
    return ("O", "") if name == "O" else ("I", name)
