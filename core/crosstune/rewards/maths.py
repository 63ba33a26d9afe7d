"""The rewards `final_number` and `math`."""

import re
import threading
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import attrs

from crosstune.errors import UserError
from crosstune.rewards.comparison import Comparison, Completion, after_reasoning, text_of

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# The dash of "10-5" or "COVID-19" is no sign.
_NUMBER = rf"(?P<minus>(?<![A-Za-z\d)])-)?[$€£¥]?(?P<top>{_DIGITS})(?:/(?P<bottom>{_DIGITS}))?"
_MARKED = rf"####[ \t*$]*(?>{_NUMBER})(?![.)] +\w)"  # But not the heading "#### 1. Add them".
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_SPELLINGS = {"−": "-", "{,}": ",", "\\,": ",", "\\!": "", "\\$": "$"}
_SECONDS_TO_VERIFY = 5


@attrs.frozen(kw_only=True)
class FinalNumber(Comparison):
    """The reply and the answer end on the same number."""

    def expected(self, cell: Any) -> Fraction | None:
        return final_number(str(cell))

    def agrees(self, completion: Completion, expected: Fraction) -> bool:
        return final_number(text_of(completion)) == expected


@attrs.frozen(kw_only=True)
class Math(Comparison):
    """math-verify finds that the reply and the answer are the same expression."""

    def __attrs_post_init__(self) -> None:
        if find_spec("math_verify") is None:
            raise UserError("The reward 'math' needs math-verify. Install it with `pip install \".[math]\"`.")

    def expected(self, cell: Any) -> list[Any] | None:
        text = after_reasoning(str(cell))
        # Datasets give a short answer as bare LaTeX, of which math-verify would read only a number.
        is_bare = not re.search(r"\$|\\boxed|\\[(\[]|####|\n|(?<![\\\w{])[A-Za-z]{2,} ", text)
        return _parsed(f"${text}$" if is_bare else text) or None

    def agrees(self, completion: Completion, expected: list[Any]) -> bool:
        from math_verify import verify

        given = _parsed(after_reasoning(text_of(completion)))
        return bool(verify(expected, given, timeout_seconds=_timeout()))


def final_number(text: str) -> Fraction | None:
    """The number in the last `\\boxed{}`, or else after the last `####`, or else the last of all."""
    text = after_reasoning(text)
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    if "\\boxed{" in text:
        found = list(re.finditer(_NUMBER, _last_box(text).rpartition("=")[2]))[:1]
    else:
        found = list(re.finditer(_MARKED, text)) or list(re.finditer(_NUMBER, text))
    if not found:
        return None
    minus, *parts = found[-1].group("minus", "top", "bottom")
    top, bottom = (Fraction(Decimal((part or "1").replace(",", ""))) for part in parts)
    return (-top if minus else top) / bottom if bottom else None


def _last_box(text: str) -> str:
    """Empty if the reply was cut short inside it."""
    inside = text.rpartition("\\boxed{")[2]
    depths = accumulate({"{": 1, "}": -1}.get(character, 0) for character in inside)
    return inside[: next((at for at, depth in enumerate(depths) if depth < 0), 0)]


def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=_timeout()))


def _timeout() -> int | None:
    """math-verify times itself with a signal, which only the main thread can have."""
    return _SECONDS_TO_VERIFY if threading.current_thread() is threading.main_thread() else None
