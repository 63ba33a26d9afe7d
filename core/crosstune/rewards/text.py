"""The rewards `exact_match`, `regex` and `valid_json`."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs

from crosstune.errors import UserError
from crosstune.rewards.comparison import Comparison, Completion, after_reasoning, text_of


@attrs.frozen(kw_only=True)
class ExactMatch(Comparison):
    """The reply is the answer, or one of a list of answers, apart from the space around it."""

    ignore_case: bool = False

    def expected(self, cell: Any) -> set[str] | None:
        answers = cell if isinstance(cell, list | tuple) else [cell]
        return {self._compared(str(answer)) for answer in answers} - {""} or None

    def agrees(self, completion: Completion, expected: set[str]) -> bool:
        return self._compared(text_of(completion)) in expected

    def _compared(self, text: str) -> str:
        return after_reasoning(text).casefold() if self.ignore_case else after_reasoning(text)


class Regex:
    """`pattern` is found in the reply, reasoning included. `.` matches a line break too."""

    def __init__(self, pattern: str) -> None:
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise UserError(f"The `pattern` {pattern!r} is not a regular expression: {error}.") from None

    def __call__(self, completions: Sequence[Completion], **_: Any) -> list[float]:
        return [float(self._pattern.search(text_of(each)) is not None) for each in completions]


def valid_json(completions: Sequence[Completion], **_: Any) -> list[float]:
    """The whole reply is one JSON object or array."""
    return [float(_is_json(after_reasoning(text_of(each)))) for each in completions]


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=_refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"Python reads {constant}, but JSON has no such value.")
