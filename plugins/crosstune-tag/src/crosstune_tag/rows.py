"""Finds a row's words and their tags."""

import ast
import json
import re
import reprlib
from contextlib import suppress
from typing import Any

from crosstune import RowError

WORD_COLUMNS = ("tokens", "words")
TAG_COLUMNS = ("tags", "ner_tags", "labels", "upos")
NO_TAG = -100

Tag = str | int | None
"""A name, an id that the dataset has no name for, or None for a word that is only context."""


def column(row: Any, names: tuple[str, ...]) -> str:
    """The first of `names` that the row has. If the config maps one of them, no other will do."""
    if found := [name for name in names if name in row.columns] or [name for name in names if name in row]:
        return found[0]
    raise RowError(
        f"None of the columns {list(row)} is `{names[0]}`. Name it, with `columns: {{{names[0]}: NAME}}`."
    )


def read_words(row: Any) -> list[str]:
    name = column(row, WORD_COLUMNS)
    words = _read_list(row[name], name)
    if wrong := [word for word in words if not isinstance(word, str)]:
        raise RowError(f"`{name}` holds {reprlib.repr(wrong[0])}. Give each word as text.")
    return words


def read_tagged(row: Any) -> tuple[list[str], list[Tag]]:
    words, name = read_words(row), column(row, TAG_COLUMNS)
    tags = [_read_tag(value, name) for value in _read_list(row[name], name)]
    if len(words) != len(tags):
        raise RowError(f"The row has {len(words)} words and {len(tags)} tags. Give each word one.")
    names = row.class_names(name) or ()
    return words, [names[tag] if isinstance(tag, int) and tag < len(names) else tag for tag in tags]


def _read_tag(value: Any, name: str) -> Tag:
    if isinstance(value, str) and re.fullmatch(r"-100|0|[1-9][0-9]{0,8}", value := value.strip()):
        value = int(value)
    if value is None or value == NO_TAG:
        return None
    if isinstance(value, str) and value:
        return value
    if isinstance(value, int | float) and value >= 0 and float(value).is_integer():
        return int(value)
    raise RowError(f"`{name}` holds {reprlib.repr(value)}. A tag is a name, an id from 0, or null for none.")


def _read_list(value: Any, name: str) -> list[Any]:
    """In a table's cell, a list is JSON, Python's notation, or items with spaces between them."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str):
        text = value.strip()
        if not re.fullmatch(r"""\[(\s*["'].*|[\s\d,-]*|[\d-]+,.*)\]""", text, re.DOTALL):
            return text.split()
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy prints no commas, and Python would join its words into one.
            if repr(items := ast.literal_eval(text)) == text:
                return list(items)
    raise RowError(f"`{name}` must be a list, or one in JSON, not {reprlib.repr(value)}.")
