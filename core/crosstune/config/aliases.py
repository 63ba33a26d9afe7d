"""Other names for config keys."""

from collections.abc import Container, Mapping
from typing import Any

from crosstune.errors import UserError

ALIASES = {"max_sequence_length": "max_length"}


def translate(given: Mapping[str, Any], own_keys: Container[str]) -> dict[str, Any]:
    """`given` under our names. A key that the config class has itself is never taken for an alias."""
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for name, value in given.items():
        key = name if name in own_keys else ALIASES.get(name, name)
        if key in values and values[key] != value:
            raise UserError(
                f"`{spelled[key]}: {values[key]}` and `{name}: {value}` are the same setting. Keep one."
            )
        values[key], spelled[key] = value, name
    return values
