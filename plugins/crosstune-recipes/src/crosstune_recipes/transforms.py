"""The transforms that give rows as the other tools would. A row without their columns passes unchanged."""

import json
import string
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from crosstune import RowError, UserError, import_object

Row = dict[str, Any]

# Stanford Alpaca's preambles: with an input, and without.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
_PREAMBLES = (
    f"{_TASK}, paired with an input that provides further context. {_REQUEST}",
    f"{_TASK}. {_REQUEST}",
)

STYLES = {
    "instruct": (
        "{system}\n\n### Instruction:\n{instruction}\n\n",
        "### Input:\n{input}\n\n### Response:\n",
        "### Response:\n",
    ),
    "chat": ("SYSTEM: {system}\nUSER: {instruction}\n", "{input}\nASSISTANT:", "ASSISTANT:"),
    "chatml": (
        "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{instruction}",
        "\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": (
        "<|system|>\n{system}<|end|>\n<|user|>\n{instruction}<|end|>",
        "{input}<|assistant|>",
        "\n<|assistant|>\n",
    ),
}
"""A prompt's start, its end in a row with an input, and its end in a row without."""


@attrs.frozen
class AlpacaPrompt:
    """Turns an instruction, an optional input and an output into a `prompt` and a `completion`, as text."""

    style: Literal["instruct", "chat", "chatml", "phi"] = "instruct"
    format: str | None = None
    """In place of a style: the prompt, with `{instruction}` and `{input}`."""
    no_input_format: str | None = None
    """The same, for a row with no input."""
    system_format: str = "{system}"
    """What comes before `format`, if there is a system prompt."""
    system_prompt: str = ""
    """For rows with no column `system`."""
    columns: dict[str, str] = attrs.field(factory=dict)
    """The file's names for `instruction`, `input`, `output` and `system`."""
    output_prefix: str = ""
    """What each completion starts with."""

    def __attrs_post_init__(self) -> None:
        for text in filter(None, (self.format, self.no_input_format, self.system_format)):
            try:
                names = {name for _, name, _, _ in string.Formatter().parse(text)}
            except ValueError as error:
                raise UserError(f"The prompt format {text!r} can't be read: {error}.") from error
            if names - {None, "system", "instruction", "input"}:
                raise UserError(
                    f"The prompt format {text!r} may have {{instruction}}, {{input}} and {{system}}."
                )

    def __call__(self, rows: Iterator[Row]) -> Iterator[Row | RowError]:
        names = {name: name for name in ("instruction", "input", "output", "system")} | self.columns
        for row in rows:
            cells = {name: row[column] for name, column in names.items() if row.get(column) is not None}
            if "instruction" not in cells:
                yield row
            elif "output" not in cells:
                yield RowError(f"The row has an instruction, but no `{names['output']}`.")
            else:
                output = f"{self.output_prefix}{cells['output']}" if self.output_prefix else cells["output"]
                yield {"prompt": self._prompt(cells), "completion": output}

    def fingerprint_parts(self) -> list[Any]:
        # An empty prefix is left out, so that runs from before it existed still resume.
        return [{key: value for key, value in attrs.asdict(self).items() if value or key != "output_prefix"}]

    def _prompt(self, cells: Row) -> str:
        has_input = bool(cells.get("input"))
        if self.format is None:
            start, with_input, without = STYLES[self.style]
            system = _PREAMBLES[0] if has_input else _PREAMBLES[1]
            text = start + (with_input if has_input else without)
        else:
            system = cells.get("system", self.system_prompt)
            turn = self.format if has_input else self.no_input_format or self.format
            text = self.system_format + turn if system else turn
        return text.format(system=system, instruction=cells["instruction"], input=cells.get("input", ""))


@attrs.frozen
class MapMessages:
    """Gives standard keys and roles to the messages in some `columns`."""

    columns: tuple[str, ...]
    keys: dict[str, str] = attrs.field(factory=dict)
    """The file's key -> ours, such as {speaker: role, text: content}."""
    roles: dict[str, str] = attrs.field(factory=dict)
    """The file's role -> ours."""
    drop_system: bool = False
    """Leave out a system message that opens a chat."""

    def __call__(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            yield row | {column: self._mapped(row[column]) for column in self.columns if column in row}

    def fingerprint_parts(self) -> list[Any]:
        return [attrs.asdict(self)]

    def _mapped(self, value: Any) -> Any:
        if isinstance(value, list):
            turns = [self._mapped(turn) for turn in value]
            opens_with_system = turns and isinstance(turns[0], Mapping) and turns[0].get("role") == "system"
            return turns[1:] if self.drop_system and opens_with_system else turns
        if not isinstance(value, Mapping):
            return value
        turn = {({"from": "role"} | self.keys).get(key, key): item for key, item in value.items()}
        role = str(turn.get("role"))
        return turn | {"role": self.roles[role]} if role in self.roles else turn


@attrs.frozen
class TypedParts:
    """Reads the `messages` of LLaMA-Factory's second trainer, whose parts have a `type` and a `value`."""

    def __call__(self, rows: Iterator[Row]) -> Iterator[Row | RowError]:
        for row in rows:
            try:
                yield row | {"messages": list(map(_untyped, row["messages"]))} if row.get("messages") else row
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                yield RowError(f"`messages` doesn't have LLaMA-Factory's typed parts: {error!r}.")

    def fingerprint_parts(self) -> list[Any]:
        return []


def _untyped(message: Row) -> Row:
    turn = {key: value for key, value in message.items() if key != "loss_weight"}
    if message["role"] == "assistant" and message.get("loss_weight") is not None:
        turn["weight"] = message["loss_weight"]
    if isinstance(message["content"], str):
        return turn
    turn["content"] = []
    for part in message["content"]:
        kind, value = part["type"], part["value"]
        if kind == "reasoning":
            turn["reasoning_content"] = turn.get("reasoning_content", "") + value
        elif kind == "tool_call":
            turn.setdefault("tool_calls", []).append(json.loads(value))
        else:
            kind = kind.removesuffix("_url")
            turn["content"].append({"type": kind, kind: value})
    return turn


@attrs.frozen
class AxolotlFunction:
    """Runs a user's `function(cfg)`, which gives a function of a row, and perhaps `remove_columns`."""

    function: str
    """As `file.py:name` or `module:name`."""

    def __call__(self, rows: Iterator[Row]) -> Iterator[Row]:
        made = import_object(self.function)({})
        change, arguments = made if isinstance(made, tuple) else (made, {})
        removed = arguments.get("remove_columns") or []
        removed = [removed] if isinstance(removed, str) else removed
        for row in rows:
            yield {key: value for key, value in row.items() if key not in removed} | change(dict(row))
