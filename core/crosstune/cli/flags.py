"""Turns `[CONFIG] --key value ...` into config values. Which keys exist depends on the trainer."""

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs

from crosstune.config.files import parse_yaml
from crosstune.config.schema import Options
from crosstune.errors import UserError

T = TypeVar("T", bound=Options)

_LITERAL_KEYS = ("chat_template", "prompt", "system", "eos_token", "pad_token")
"""Keys whose values are never read as YAML: their text may well start with a bracket or say null."""


def parse_flags(arguments: Sequence[str], literal: Sequence[str] = ()) -> tuple[str | None, dict[str, Any]]:
    """The leading file, if any, and the flags. A value stays text unless it is a YAML list or mapping.

    The values of the keys in `literal` always do.
    """
    leading: list[str] = []
    flags: dict[str, list[str]] = {}
    words = leading
    for argument in arguments:
        if argument.startswith("--") and len(argument) > 2:
            name, equals, value = argument[2:].partition("=")
            words = flags[name.replace("-", "_")] = [value] if equals else []
        else:
            words.append(argument)
    leading += flags.pop("config", [])  # As TRL's command takes its file.
    if len(leading) > 1 or any(word.startswith("-") for word in leading):
        raise UserError(f"Expected one file and then `--key value` flags, but got: {' '.join(leading)}")
    return next(iter(leading), None), {
        key: _value(key, words, key in (*_LITERAL_KEYS, *literal)) for key, words in flags.items()
    }


def take_options(own: type[T], values: dict[str, Any]) -> T:
    """A command's `own` options, which are taken out of `values` so that the config's keys are left."""
    return own(**{key: values.pop(key) for key in attrs.fields_dict(own) if key in values})


def _value(key: str, words: list[str], is_literal: bool) -> Any:
    if not words:
        return True
    values = [word if is_literal else _word(key, word) for word in words]
    return values[0] if len(values) == 1 else values


def _word(key: str, word: str) -> Any:
    looks_like_yaml = word == "null" or word[:1] + word[-1:] in ("[]", "{}")
    if not looks_like_yaml:
        return word
    try:
        return parse_yaml(word)
    except Exception as error:
        raise UserError(
            f"`--{key.replace('_', '-')} {word}` is not a YAML list or mapping: {error}"
        ) from error
