"""What the built-in rewards share: reading a completion, and comparing it with a column."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from crosstune.errors import UserError, did_you_mean

Completion = str | Sequence[Mapping[str, Any]]


def text_of(completion: Completion) -> str:
    """Of several messages, the assistant's last."""
    if isinstance(completion, str):
        return completion
    return next((m.get("content") or "" for m in reversed(completion) if m["role"] == "assistant"), "")


def after_reasoning(text: str) -> str:
    """A reply that never finishes thinking has said nothing."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


@attrs.frozen(kw_only=True)
class Comparison:
    """1 where the reply agrees with the row's `column`, 0 where not, and None where that holds no answer."""

    column: str = "answer"

    def expected(self, cell: Any) -> Any:
        """The answer in a cell, or None if it has none."""
        raise NotImplementedError

    def agrees(self, completion: Completion, expected: Any) -> bool:
        raise NotImplementedError

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        if self.column not in columns:
            raise UserError(self._no_column(columns))
        answers = (None if cell is None else self.expected(cell) for cell in columns[self.column])
        return [
            None if answer is None else float(self.agrees(completion, answer))
            for completion, answer in zip(completions, answers, strict=True)
        ]

    def fault_in(self, columns: Mapping[str, Sequence[Any]]) -> str | None:
        """Why a score over a whole dataset with these columns would mean nothing, if it would."""
        if self.column not in columns:
            return self._no_column(columns)
        if all(cell is None or self.expected(cell) is None for cell in columns[self.column]):
            return f"It finds no answer in any row's `{self.column}`. Name another with its option `column`."
        return None

    def _no_column(self, columns: Mapping[str, Any]) -> str:
        return (
            f"It compares with `{self.column}`, which the rows lack.{did_you_mean(self.column, columns)} "
            "Add that column, or name another with its option `column`."
        )
