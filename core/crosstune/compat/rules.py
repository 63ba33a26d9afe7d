"""The four things that can happen to another project's key, and how a trainer declares them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

Values = Mapping[str, Any]
"""A config under our keys, as it was given: a value may still be a flag's text."""
Tool = Literal["trl", "easydel"]


@attrs.frozen
class Renamed:
    """The same setting as our key `to`."""

    to: str
    values: Mapping[Any, Any] | None = None
    """Their values -> ours, where those differ too."""


@attrs.frozen
class Rewritten:
    """Read together with other keys, by a function in `rewrites` or `data`."""

    meaning: str


@attrs.frozen
class Ignored:
    """Can't change what is learned, so it gets a notice."""

    why: str


@attrs.frozen
class Refused:
    """Would change what is learned, so it is an error unless it is off or has a `harmless` value."""

    way_out: str = ""
    harmless: tuple[Any, ...] = ()

    def allows(self, value: Any) -> bool:
        if self.harmless:
            return value is None or str(value).lower() in [str(each).lower() for each in self.harmless]
        return is_off(value)


Rule = Renamed | Rewritten | Ignored | Refused


@attrs.frozen
class Difference:
    """A default that differs from another tool's, and that a config written for it may leave unsaid."""

    key: str
    here: str
    there: str
    applies: Callable[[Values], bool] = lambda _: True
    """Whether it could matter to a config."""


@attrs.frozen(kw_only=True)
class ForeignKeys:
    """What one trainer adds to the keys and defaults that all trainers share."""

    rules: Mapping[str, Renamed | Ignored | Refused] = attrs.field(factory=dict)
    defaults: Mapping[Tool, Sequence[Difference]] = attrs.field(factory=dict)
    """These take the place of what is said of the same keys for all trainers."""
    notices: Callable[[Values], Iterable[str]] = lambda _: ()
    """Whatever else to tell someone whose config was written for TRL or transformers."""


def is_off(value: Any) -> bool:
    """Whether a value, which may be a flag's text, is null, false, zero or empty."""
    return str(value).lower() in ("none", "false", "no", "off", "0", "0.0", "", "[]", "()", "{}")


def each(keys: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(keys.split(), rule)
