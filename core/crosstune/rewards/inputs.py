"""Rows and replies, in the form in which TRL gives them to rewards."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

from crosstune.data.chat.template import ANSWERED, CALL, USER, ChatTemplate
from crosstune.data.examples import Chat, Row
from crosstune.data.formats.rows import RowView
from crosstune.data.tokens.tokenizer import decode
from crosstune.errors import UserError
from crosstune.rewards.call_syntax import SYNTAXES, Call, calls_in_any_syntax
from crosstune.rewards.questions import Question, by_column, question_about, question_in_row

logger = logging.getLogger(__name__)

CallReader = Callable[[str, Sequence[Any] | None], list[Call]]


class Reply(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def token_ids(self) -> Sequence[int]: ...


class RewardInputs(NamedTuple):
    """The first four arguments of `Rewards.score`."""

    prompts: list[Any]
    completions: list[Any]
    completion_ids: list[list[int]]
    columns: dict[str, list[Any]]


def reward_inputs(
    rows: Sequence[Row],
    replies: Sequence[Reply],
    tokenizer: Any,
    columns: Mapping[str, str] | None = None,
    *,
    prompts: Sequence[str | Chat | list[int]] | None = None,
) -> RewardInputs:
    """What rewards are given for `replies[i]` to `rows[i]`. `columns` is the config key of that name.

    Prompts and completions are lists of messages for chats, and strings otherwise. A message that calls
    tools in its template's syntax has `tool_calls`. Given `prompts`, the rows supply only the columns.
    """
    viewed = [row if isinstance(row, RowView) else RowView(row, columns or {}) for row in rows]
    if prompts is None:
        questions = [question_in_row(row, tokenizer) for row in viewed]
    else:
        questions = [question_about(*pair, tokenizer) for pair in zip(prompts, viewed, strict=True)]
    return inputs_for(questions, replies, tokenizer)


def reward_columns(rows: Sequence[Row], tokenizer: Any) -> dict[str, list[Any]]:
    """Only the `columns` of `reward_inputs`. The rows need no prompts."""
    viewed = (row if isinstance(row, RowView) else RowView(row, {}) for row in rows)
    return by_column([question_about("", row, tokenizer) for row in viewed])


def inputs_for(questions: Sequence[Question], replies: Sequence[Reply], tokenizer: Any) -> RewardInputs:
    chats = [question.prompt for question in questions if isinstance(question.prompt, Chat)]
    read_calls = _call_reader(tokenizer, any(chat.tools for chat in chats)) if chats else calls_in_any_syntax
    inputs = RewardInputs([], [], [list(reply.token_ids) for reply in replies], by_column(questions))
    for question, reply in zip(questions, replies, strict=True):
        if not isinstance(prompt := question.prompt, Chat):
            inputs.prompts.append(prompt if isinstance(prompt, str) else decode(tokenizer, prompt))
            inputs.completions.append(reply.text)
            continue
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        # The markers of a call may be special tokens, which `text` lacks.
        if calls := read_calls(decode(tokenizer, reply.token_ids, skip_special_tokens=False), prompt.tools):
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        inputs.prompts.append([dict(each) for each in prompt.messages])
        inputs.completions.append([message])
    return inputs


def _call_reader(tokenizer: Any, has_tools: bool) -> CallReader:
    """A server reads only the template's own syntax, so no other counts. Any does, if it writes no calls."""
    try:
        template = ChatTemplate(tokenizer)
        asked, called = template.render(Chat([USER]), prompt=True), template.render(Chat([USER, CALL]))
    except UserError:
        return calls_in_any_syntax
    written, name = called[template.shared_length(asked, called) :], CALL["tool_calls"][0]["function"]["name"]
    for syntax in SYNTAXES:
        if [call["name"] for call in syntax.calls(written)] == [name]:
            return syntax.calls
    if has_tools and ANSWERED in written:
        _warn_of_unknown_syntax(written.strip())
    return calls_in_any_syntax


@cache
def _warn_of_unknown_syntax(written: str) -> None:
    logger.warning(
        "The chat template writes a tool call as %r, which crosstune can't read, so rewards will see no "
        "`tool_calls`. Read them in a reward of your own, or use `chat_template: chatml`.",
        written,
    )
