"""Reads a row that has one answer, and says whether it is a good one."""

from collections.abc import Iterator
from typing import Any

import attrs

from crosstune import Chat, Example, RowError, Text, read_example
from crosstune_preference.pairs import ANSWER_COLUMNS, PROMPT_COLUMNS, Row, read_pair

LABEL_COLUMNS = ["label", "kto_tag"]
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_rated(row: Row) -> Example:
    """The answer as `sft` reads it, with the value `desirable`. Of a whole chat, the last turn is judged."""
    desirable = _label(row)
    if row.get("prompt_ids") is not None:
        ids = {"prompt_ids": row["prompt_ids"], "chosen_ids": row["completion_ids"]}
        return Example(read_pair(ids | {"rejected_ids": ids["chosen_ids"]}).contents[0], desirable=desirable)
    (content,) = read_example(row).contents
    if isinstance(content, Text):
        raise RowError("A plain text has no prompt. Give `prompt` and `completion`, or a chat.")
    if isinstance(content, Chat):
        if not content.messages or content.messages[-1]["role"] != "assistant":
            raise RowError("The chat must end in the assistant's turn that its label judges.")
        content = attrs.evolve(content, prompt_messages=content.prompt_messages or len(content.messages) - 1)
    return Example(content, desirable=desirable)


def _label(row: Row) -> bool:
    column = next((name for name in LABEL_COLUMNS if row.get(name) is not None), None)
    if column is None:
        raise RowError(
            f"KTO needs a `label` that is true for a good answer, and this row has {list(row)}. Name it, "
            "with `columns: {label: NAME}`. For `chosen` and `rejected`, set `transforms: [unpair]`."
        )
    if (truth := _TRUTHS.get(str(row[column]).strip().lower())) is None:
        raise RowError(f"`{column}` must be true or false, or 1 or 0, not {row[column]!r}.")
    return truth


def unpair(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any] | RowError]:
    """Two rows for each that has a chosen and a rejected answer. Other rows pass unchanged."""
    answers = [column for pair in ANSWER_COLUMNS for column in pair]
    for row in rows:
        if all(row.get(column) is None for column in answers):
            yield row
            continue
        rest = {column: value for column, value in row.items() if column not in (*answers, *PROMPT_COLUMNS)}
        try:
            chosen, rejected = read_pair(row).contents
        except RowError as error:
            yield error
        else:
            yield rest | _columns(chosen) | {"label": True}
            yield rest | _columns(rejected) | {"label": False}


def _columns(side: Any) -> dict[str, Any]:
    if not isinstance(side, Chat):
        return attrs.asdict(side)
    before, after = side.messages[: side.prompt_messages], side.messages[side.prompt_messages :]
    settings = {"tools": side.tools, "chat_template_kwargs": side.template_kwargs}
    return {"prompt": before, "completion": after} | {key: value for key, value in settings.items() if value}
