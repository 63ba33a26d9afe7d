"""Reads the forms in which a prompt may be given."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import attrs
import numpy as np

from crosstune.data.examples import Chat, Completion, Text, Tokens
from crosstune.data.formats.cells import brief
from crosstune.data.formats.detect import FORMATS, read_example
from crosstune.data.formats.messages import read_messages
from crosstune.data.formats.rows import RowView, fold
from crosstune.data.samples import IGNORE
from crosstune.errors import UserError

_STAND_IN = "..."


def read_prompt(prompt: Any, columns: Mapping[str, str]) -> str | Chat | list[int]:
    """Plain text, a conversation that awaits a reply, or token ids."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str | Chat):
        return prompt
    if isinstance(prompt, Mapping):
        return _without_last_reply(_with_a_reply(RowView(prompt, columns)))
    if not isinstance(prompt, list | tuple):
        raise UserError(
            f"A prompt is a list of messages, a text, a list of ids or a row, not {brief(prompt)}."
        )
    if all(isinstance(each, Integral) for each in prompt):
        return list(map(int, prompt))
    return Chat(read_messages(prompt))


def prompt_of_row(row: RowView) -> str | Chat | list[int]:
    """The prompt of a row whose other columns are for rewards, whatever they are called.

    It is in the column that `columns` names, or else in `prompt`, or else where the row's format has it.
    """
    leads, filled = {each.columns[0] for each in FORMATS}, row.filled()
    chosen = (leads.intersection(map(fold, row.columns)) or {"prompt"}) & filled
    unwanted = leads - chosen if chosen else set()
    return read_prompt({name: row[name] for name in row if fold(name) not in unwanted}, {})


def _with_a_reply(row: RowView) -> Mapping[str, Any]:
    """A row may lack its reply, or have a preference pair there. Then it gets one, to be left off."""
    data = {name: row[name] for name in row if name not in ("chosen", "rejected")}
    filled = RowView(data, {}).filled()
    if any(filled.issuperset(each.columns) for each in FORMATS):
        return data
    return data | next(({each.columns[-1]: _STAND_IN} for each in FORMATS if each.columns[0] in filled), {})


def _without_last_reply(row: Mapping[str, Any]) -> str | Chat | list[int]:
    match read_example(row).contents[0]:
        case Text(text) | Completion(text, _):
            return text
        case Chat(messages) as chat:
            has_reply = bool(messages) and messages[-1]["role"] == "assistant"
            return attrs.evolve(chat, messages=messages[:-1] if has_reply else messages, prompt_messages=0)
        case Tokens(ids, labels):
            # The last reply is the last stretch of targets. If every token is one, all is prompt.
            is_target = np.asarray(labels) != IGNORE
            starts = np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1
            return list(map(int, np.asarray(ids)[: starts[-1] if len(starts) else None]))
    raise AssertionError("No format gives a document.")
