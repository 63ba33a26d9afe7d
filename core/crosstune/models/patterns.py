"""Selects modules by name as PEFT does: with name endings, or with one regular expression."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from crosstune.config.values import convert
from crosstune.errors import UserError, did_you_mean

Patterns = tuple[str, ...] | str
N = TypeVar("N", int, float)


def matches(patterns: Patterns, name: str) -> bool:
    if isinstance(patterns, str):
        return re.fullmatch(patterns, name) is not None
    return any(f".{name}".endswith(f".{pattern}") for pattern in patterns)


def matching(patterns: Patterns, names: Collection[str], key: str, kind: str) -> set[str]:
    """The names that match. A pattern of the config's `key` that matches no `kind` of thing is an error."""
    for pattern in [patterns] if isinstance(patterns, str) else [(each,) for each in patterns]:
        if not any(matches(pattern, name) for name in names):
            known = sorted(name for name in endings(names) if not name.isdigit())
            text = "".join(pattern)
            raise UserError(
                f"`{key}` has {text!r}, which matches no {kind} of this model.{did_you_mean(text, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )
    return {name for name in names if matches(patterns, name)}


def number_for(name: str, numbers: Mapping[str, N], default: N) -> N:
    """That of the first key that matches."""
    return next((number for key, number in numbers.items() if matches(as_ending(key), name)), default)


def as_ending(key: str) -> str:
    """A key of a rank or alpha pattern is a regular expression for a name's end, from a dot on."""
    return rf"(.*\.)?({key})"


def checked_numbers(key: str, given: Any, kind: type[N]) -> dict[str, N]:
    """The rank or alpha pattern that was `given` as `key`."""
    numbers: dict[str, N] = convert(key, given or {}, dict[str, kind])  # type: ignore[valid-type]
    for pattern, number in numbers.items():
        try:
            re.compile(pattern), re.compile(as_ending(pattern))
        except re.error as error:
            raise UserError(
                f"`{key}` has {pattern!r}, which is no regular expression: {error.msg}."
            ) from error
        if number <= 0:
            raise UserError(f"`{key}` gives {pattern!r} {number}, but it must be above 0.")
    return numbers


def endings(names: Collection[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def inside(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def shortest(chosen: Collection[str], among: Collection[str]) -> list[str]:
    """Patterns for exactly the `chosen` names: their endings if possible, which serving engines expect."""
    for parts in (1, 2):
        ends = tuple({".".join(name.split(".")[-parts:]) for name in chosen})
        if {name for name in among if matches(ends, name)} == set(chosen):
            return sorted(ends)
    return sorted(chosen)
