"""Detects the format of a row from its columns, and reads it as an `Example`."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import attrs
import numpy as np

from crosstune.data.examples import Chat, Completion, Content, Example, Message, Row, Text, Tokens
from crosstune.data.formats.cells import brief, read_integers, read_nested, read_text
from crosstune.data.formats.messages import holds_messages, read_messages
from crosstune.data.formats.parts import read_parts
from crosstune.data.formats.rows import RowView, fold, folded
from crosstune.data.formats.tools import read_tools
from crosstune.data.samples import IGNORE
from crosstune.errors import RowError

__all__ = ["FORMAT_COLUMNS", "LABEL_COLUMNS", "SYSTEM_COLUMNS", "read_example", "read_messages"]

LABEL_COLUMNS = frozenset({"label", "labels", "category", "class"})
SYSTEM_COLUMNS = ("system", "systeminstruction", "system_instruction")
_PREFERENCE_COLUMNS = ({"chosen", "rejected"}, {"preferred_output", "non_preferred_output"})


@attrs.frozen
class Format:
    name: str
    columns: tuple[str, ...]
    """A row has this format when it has all of these."""
    read: Callable[..., Content]
    """Takes the row, then the value of each column."""
    fallback: bool = False
    """Its columns have such common names that it is chosen only if no other format fits."""


def read_example(row: Row) -> Example:
    """What a row of text, chat, prompt and completion, or token ids asks to be learned."""
    viewed = row if isinstance(row, RowView) else RowView(row, {})
    found = _detect(viewed)
    viewed.format = found.name
    return Example(found.read(viewed, *(viewed[column] for column in found.columns)))


def _text(row: Row, text: Any) -> Content:
    if not isinstance(text, str) and holds_messages(text):
        return _messages(row, text)
    return Text(read_text(text, "`text`"))


def _messages(row: Row, messages: Any) -> Content:
    return _chat(row, read_messages(messages))


def _conversation(row: Row, conversation: Any) -> Content:
    """Messages, or ms-swift's exchanges: `{"human": ..., "assistant": ...}`."""
    turns = read_nested(conversation, "`conversation`")
    if isinstance(turns, list) and all(folded(turn).keys() == {"human", "assistant"} for turn in turns):
        turns = [_turn(role, folded(turn)[role], role) for turn in turns for role in ("human", "assistant")]
    return _messages(row, turns)


def _completion(row: Row, prompt: Any, completion: Any) -> Content:
    if not holds_messages(prompt) and not holds_messages(completion):
        return Completion(read_text(prompt, "`prompt`"), read_text(completion, "`completion`"))
    before = read_messages(prompt) if holds_messages(prompt) else [_turn("user", prompt, "prompt")]
    after = read_messages(completion) if holds_messages(completion) else [_turn("assistant", completion)]
    chat = _chat(row, before + after)
    return attrs.evolve(chat, prompt_messages=len(chat.messages) - len(after))


def _question(row: Row, question: Any, answer: Any) -> Content:
    exchange = [_turn("user", question, "question"), _turn("assistant", answer, "answer")]
    return _chat(row, _history(row) + exchange)


def _alpaca(row: Row, instruction: Any, output: Any) -> Content:
    request = read_text(instruction, "`instruction`")
    extra = _optional(row, "input", "context")
    if extra is not None and (extra := read_text(extra, "`input`")).strip():
        request = f"{request}\n\n{extra}"
    return _chat(row, [*_history(row), _turn("user", request), _turn("assistant", output, "output")])


def _history(row: Row) -> list[Message]:
    history = read_nested(_optional(row, "history"), "`history`") or []
    if not isinstance(history, list | tuple):
        history = [history]
    if all(isinstance(turn, Mapping) for turn in history):
        return read_messages(history)
    messages = []
    for exchange in history:
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise RowError(
                f"`history` must be a list of [request, reply] pairs, but holds {brief(exchange)}."
            )
        messages += [_turn("user", exchange[0], "history"), _turn("assistant", exchange[1], "history")]
    return messages


def _tokens(row: Row, input_ids: Any) -> Content:
    ids = read_integers(input_ids, "`input_ids`")
    given = {}
    for name in ("labels", "completion_mask", "assistant_masks", "attention_mask"):
        value = read_nested(_optional(row, name), f"`{name}`")
        if value is None:
            continue
        if name == "labels" and isinstance(value, int | float):
            raise RowError(
                f"`labels` is the single value {value}. For one label a row, use `trainer: classify`."
            )
        given[name] = array = read_integers(value, f"`{name}`")
        if len(array) != len(ids):
            raise RowError(f"`{name}` has {len(array)} entries for {len(ids)} `input_ids`. They must match.")
        if name != "labels" and np.any((array != 0) & (array != 1)):
            raise RowError(f"`{name}` must hold only 0 and 1, not {brief(value)}.")
    labels = given.pop("labels", ids)
    real = given.pop("attention_mask", np.ones_like(ids)) == 1
    for mask in given.values():
        labels = np.where(mask == 1, labels, IGNORE)
    return Tokens(ids[real], labels[real])


def _turn(role: str, content: Any, column: str = "completion") -> Message:
    return {"role": role, "content": read_text(content, f"`{column}`")}


def _optional(row: Row, *columns: str) -> Any:
    """The value of the first of `columns` that has one."""
    for name in columns:
        if name in row and (value := row[name]) is not None:
            return value
    return None


def _chat(row: Row, messages: list[Message]) -> Chat:
    """The messages, with the columns that any chat may have beside them."""
    if system := _system_prompt(row):
        opening = _turn("system", system, "system")
        if not messages or messages[0]["role"] != "system":
            messages = [opening, *messages]
        elif messages[0]["content"] != opening["content"]:
            raise RowError(
                "The `system` column and the first message give different system prompts. Keep one."
            )
    tools = read_tools(_optional(row, "tools", "functions"))
    if not tools and (config := _optional(row, "toolconfig")):  # Bedrock.
        tools = read_tools(folded(read_nested(config, "`toolConfig`")).get("tools"))
    kwargs = read_nested(_optional(row, "chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(kwargs, Mapping):
        raise RowError(f"`chat_template_kwargs` must be an object, not {brief(kwargs)}.")
    return Chat(messages, tools, {key: value for key, value in kwargs.items() if value is not None})


def _system_prompt(row: Row) -> str:
    """Text, or parts as Anthropic and Bedrock give them, or a message as Gemini does."""
    system = _optional(row, *SYSTEM_COLUMNS)
    if isinstance(system, Mapping):
        system = folded(system).get("parts", system)
    if (parts := read_parts("" if system is None else system, "`system`")).images:
        raise RowError("`system` holds an image. Move it to a message.")
    return parts.text


FORMATS = (
    Format("text", ("text",), _text),
    Format("messages", ("messages",), _messages),
    Format("ShareGPT", ("conversations",), _messages),
    Format("prompt/completion", ("prompt", "completion"), _completion),
    Format("question/answer", ("question", "answer"), _question),
    Format("Alpaca", ("instruction", "output"), _alpaca),
    Format("Alpaca", ("instruction", "response"), _alpaca),
    Format("pretokenised", ("input_ids",), _tokens),
    Format("query/response", ("query", "response"), _question, fallback=True),
    Format("messages", ("conversation",), _conversation, fallback=True),
    Format("Gemini", ("contents",), _messages, fallback=True),
)
FORMAT_COLUMNS = frozenset(column for each in FORMATS for column in each.columns)


def _detect(row: RowView) -> Format:
    filled, named = frozenset(row.filled()), FORMAT_COLUMNS.intersection(map(fold, row.columns))
    fitting = _fitting(filled, named)
    preference = not named and any(pair <= filled for pair in _PREFERENCE_COLUMNS)
    if len(fitting) == 1 and not preference:
        return fitting[0]

    found = (
        ", ".join(f"{key!r} (null)" if value is None else repr(key) for key, value in row.data.items())
        or "none"
    )
    if preference:
        raise RowError(
            f"This is preference data (columns: {found}). Train it with a preference trainer such as"
            " `trainer: dpo`, or say what to imitate with `columns` or a `formatting_func`."
        )
    if fitting:
        choices = " or ".join(
            "`columns: {" + ", ".join(f"{c}: {c}" for c in each.columns) + "}`" for each in fitting
        )
        names = " and ".join(each.name for each in fitting)
        raise RowError(f"The row fits the formats {names} (columns: {found}). Choose with {choices}.")
    if absent := [wanted for name, wanted in row.columns.items() if fold(name) in named - filled]:
        raise RowError(f"The config names the column {absent[0]!r}, which this row lacks (columns: {found}).")
    expected = "; ".join(" + ".join(each.columns) for each in FORMATS)
    classify = " To predict a label, use `trainer: classify`." if filled & LABEL_COLUMNS else ""
    if "tokens" in filled:
        classify = " To predict a tag for each word, use `trainer: tag`."
    raise RowError(
        f"The row fits no format (columns: {found}). Expected one of: {expected}. Map your columns, as in"
        f" `columns: {{question: NAME, answer: NAME}}`, or pass a `formatting_func`.{classify}"
    )


@lru_cache(maxsize=256)
def _fitting(filled: frozenset[str], named: frozenset[str]) -> list[Format]:
    """The formats whose columns are all filled. Naming a format's column in `columns` chooses it."""
    fitting = [f for f in FORMATS if filled.issuperset(f.columns) and (not named or named & set(f.columns))]
    # Tokenising with `Dataset.map` leaves the text beside the ids that were made from it.
    return (
        [f for f in fitting if f.name == "pretokenised"] or [f for f in fitting if not f.fallback] or fitting
    )
