"""A row as a question: what the model is asked, and the columns that its reply is judged by."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from crosstune.data.examples import Chat, Completion, Content, Document, Message, Row, Text, Tokens, Words
from crosstune.data.formats.detect import read_example
from crosstune.data.formats.messages import holds_messages, read_messages
from crosstune.data.formats.rows import RowView
from crosstune.data.formats.tools import read_tools
from crosstune.data.samples import IGNORE
from crosstune.data.tokens.prompts import read_prompt
from crosstune.data.tokens.tokenizer import decode
from crosstune.errors import RowError

_NOT_COLUMNS = ("prompt", "prompts", "completion", "completions", "completion_ids")


@attrs.frozen
class Question:
    prompt: str | Chat | list[int]
    columns: Mapping[str, Any]
    """With the reference reply as `answer`, if the row has a reply and no such column."""


def question_in_row(row: RowView, tokenizer: Any) -> Question:
    """For a row as `Learner.sample` reads it: in any format, with its reply or without."""
    return question_about(read_prompt(row.data, row.columns), row, tokenizer)


def question_about(prompt: str | Chat | list[int], row: RowView, tokenizer: Any) -> Question:
    """For a prompt that has been read from `row` already."""
    try:
        reference = _split(read_example(row).contents[0], tokenizer)[1]
    except RowError:  # The prompt could be read, so it is the reply that is missing.
        chosen = row.get("chosen")
        reference = _written(read_messages(chosen)[-1]) if chosen and holds_messages(chosen) else chosen
    return Question(prompt, _columns(row, reference))


def question_in_content(content: Content, row: RowView, tokenizer: Any) -> Question:
    """For what a trainer made of `row`."""
    prompt, reference = _split(content, tokenizer)
    return Question(prompt, _columns(row, reference))


def by_column(questions: Sequence[Question]) -> dict[str, list[Any]]:
    """None stands in for a column that only other rows have."""
    names = dict.fromkeys(name for question in questions for name in question.columns)
    return {name: [question.columns.get(name) for question in questions] for name in names}


def _split(content: Content, tokenizer: Any) -> tuple[str | Chat | list[int], str | None]:
    """The prompt, and the text of the last reply if there is one."""
    match content:
        case Text(text) | Document(text) | Words(text=text):
            return text, None
        case Completion(prompt, completion):
            return prompt, completion
        case Chat():
            messages, reply = read_messages(content.messages), None
            if messages and messages[-1]["role"] == "assistant":
                reply = _written(messages.pop())
            return Chat(messages, read_tools(content.tools), content.template_kwargs), reply
        case Tokens(input_ids, labels):
            ids, targets = np.asarray(input_ids), np.asarray(input_ids if labels is None else labels)
            given = read_prompt({"input_ids": ids, "labels": targets}, {})
            assert isinstance(given, list)
            rest = ids[len(given) :][targets[len(given) :] != IGNORE]
            # Before a run there may be no tokenizer, and it is enough to know that there is a reply.
            return given, (
                decode(tokenizer, rest.tolist()) if tokenizer else " ".join(map(str, rest))
            ) or None


def _written(reply: Message) -> str:
    """Its calls follow its text, in one syntax whatever the model's, so that an answer is always a text."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls", ())]
    return "\n".join(filter(None, [reply["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]))


def _columns(row: RowView, reference: str | None) -> Row:
    """A column that `columns` renames is there under both names."""
    columns = {name: value for name, value in {**row.data, **row}.items() if name not in _NOT_COLUMNS}
    answer = reference if row.get("answer") is None else row["answer"]
    return columns if answer is None else columns | {"answer": answer}
