"""The reward `tool_call_match`."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs

from crosstune.data.formats.tools import read_call
from crosstune.rewards.call_syntax import Call, calls_in_any_syntax, opens_a_call
from crosstune.rewards.comparison import Comparison, Completion, text_of


@attrs.frozen(kw_only=True)
class ToolCallMatch(Comparison):
    """The reply makes the answer's calls, with the same arguments, in any order, and no others."""

    def expected(self, cell: Any) -> list[Call] | None:
        if isinstance(cell, Mapping | list | tuple):
            calls = [cell] if isinstance(cell, Mapping) else cell
            return [read_call(call, f"`{self.column}`")["function"] for call in calls]
        calls = calls_in_any_syntax(str(cell))
        return None if not calls and opens_a_call(str(cell)) else calls

    def agrees(self, completion: Completion, expected: list[Call]) -> bool:
        if not expected and opens_a_call(text_of(completion)):
            return False
        return Counter(map(_frozen, _calls_of(completion))) == Counter(map(_frozen, expected))

    def fault_in(self, columns: Mapping[str, Sequence[Any]]) -> str | None:
        if self.column in columns and not any(cell and self.expected(cell) for cell in columns[self.column]):
            return (
                f"No row's `{self.column}` calls a tool. Only the last reply of a chat is asked for, so end "
                "these chats at the call."
            )
        return super().fault_in(columns)


def _calls_of(completion: Completion) -> list[Call]:
    if isinstance(completion, str):
        return calls_in_any_syntax(completion)
    calls = [call for message in completion for call in message.get("tool_calls") or ()]
    return [read_call(call, "The reply")["function"] for call in calls]


def _frozen(value: Any) -> Hashable:
    """3 equals 3.0, but true doesn't equal 1. A null is left out: Arrow adds one for an absent key."""
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return isinstance(value, bool), value
