"""Normalises the turns of a chat to the form that chat templates read."""

from collections.abc import Mapping, Sequence
from typing import Any

from crosstune.data.examples import Message
from crosstune.data.formats.cells import brief, read_nested, read_text, read_truth
from crosstune.data.formats.markers import listed, marked
from crosstune.data.formats.parts import read_parts
from crosstune.data.formats.rows import fold
from crosstune.data.formats.tools import read_call
from crosstune.errors import RowError, did_you_mean

MAX_MESSAGES = 20_000
SWITCHES = ("weight", "loss", "train", "training")
"""The keys with which a message says whether it is to be learned."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"], "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response", "tool_result"], "tool"),
}
_OTHER_NAMES = {
    "from": "role",
    "value": "content",
    "toolcalls": "tool_calls",
    "toolcallid": "tool_call_id",
    "functioncall": "function_call",
    "reasoningcontent": "reasoning_content",
}


def read_messages(value: Any) -> list[Message]:
    """Any provider's turns (a list, one turn, or JSON text) as chat templates expect them.

    Every message gets a standard `role` and a string `content`. Tool calls take OpenAI's form, with parsed
    `arguments`: calls that are messages of their own join the assistant's turn before them, and results
    that are parts become messages. Each image becomes `<image>` in the content, and an entry of `images`.
    Keys whose value is None are dropped, and other keys are kept.
    """
    turns = read_nested(value, "The conversation")
    if isinstance(turns, Mapping):
        turns = [turns]
    if not isinstance(turns, list | tuple):
        raise RowError(f"A conversation must be a list of messages, not {brief(value)}.")
    if len(turns) > MAX_MESSAGES:
        raise RowError(f"The chat has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}. Split it.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        if _is_plain(turn):
            messages.append(turn)
        else:
            _add(messages, turn, f"Message {number}")
    return messages


def holds_messages(value: Any) -> bool:
    """Whether a value that may be either plain text or a conversation is a conversation."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0
    if not value.lstrip().startswith("[") or "{" not in value:
        return False
    try:
        turns = read_nested(value, "")
    except RowError:
        return False
    return isinstance(turns, list) and all(
        isinstance(turn, dict) and {"role", "from"} & set(map(fold, turn)) for turn in turns
    )


def _is_plain(turn: Any) -> bool:
    return (
        type(turn) is dict
        and len(turn) == 2
        and type(turn.get("content")) is str
        and turn.get("role") in ("user", "assistant", "system")
    )


def _add(messages: list[Message], turn: Any, what: str) -> None:
    message = _with_standard_keys(turn, what)
    spelled = fold(str(message["role"]))
    if spelled not in ROLES:
        hint = did_you_mean(spelled, ROLES) or " The roles are system, user, assistant and tool."
        raise RowError(f"{what} has the unknown role {brief(message['role'])}.{hint}")
    message["role"] = ROLES[spelled]
    if spelled in _CALL_ROLES and not message.get("tool_calls"):
        message["tool_calls"] = message.pop("content", None)
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")

    parts = read_parts(message.get("content", ""), what, from_tool=message["role"] == "tool")
    message["content"] = parts.text
    beside = [each for key in ("images", "image") for each in listed(message.pop(key, None))]
    if parts.images and beside:
        raise RowError(f"{what} has images both in its parts and under a key of their own. Keep one.")
    if images := parts.images or beside:
        message["content"], message["images"] = marked(parts.text, len(images)), images
    given = read_nested(message.pop("tool_calls", None) or message.pop("function_call", None), what) or []
    calls = [read_call(call, what) for call in (given if isinstance(given, list | tuple) else [given])]
    functions = [call["function"] for call in calls]  # A log may hold each call as a part too.
    if calls := calls + [call for call in parts.calls if call["function"] not in functions]:
        message["tool_calls"] = calls
    thoughts = [read_text(message[key], f"{what}'s reasoning") for key in REASONING_KEYS if key in message]
    if thoughts or parts.reasoning:
        # Templates disagree on the name; `apply_chat_template` fills in these two as well.
        message["reasoning_content"] = message["thinking"] = next(filter(None, thoughts), parts.reasoning)
    if read_truth(message.get("weight", 1)) is None:
        raise RowError(f"{what} has `weight` {brief(message['weight'])}. Use 0 (not learned) or 1.")
    if parts.unread:
        own = {key: message[key] for key in SWITCHES if key in message}
        message = _merged([own | keys for keys in parts.unread]) | _without_switches(message)

    messages += parts.results
    if spelled in _CALL_ROLES and messages and messages[-1]["role"] == "assistant":
        messages[-1] = _joined(messages[-1], message)
    elif parts.text or calls or not parts.results:
        messages.append(message)


def _with_standard_keys(turn: Any, what: str) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise RowError(f"{what} must be an object with `role` and `content`, not {brief(turn)}.")
    message: dict[str, Any] = {}
    for given, value in turn.items():
        key = _OTHER_NAMES.get(fold(given), fold(given))
        if key == "content" and value and message.get(key) not in (None, "", value):
            raise RowError(f"{what} has two different contents: {brief(turn)}. Keep one.")
        if value is not None and not (key == "content" and message.get(key)):
            message[key] = value
    if "parts" in message and "content" not in message:  # Gemini's, whose role is optional.
        message["content"] = message.pop("parts")
        message.setdefault("role", "user")
    if "role" not in message:
        raise RowError(f"{what} has no `role` (or `from`): {brief(turn)}.")
    named = {*message, *(_OTHER_NAMES.get(fold(key), fold(key)) for key in turn)}
    if "content" not in named and not (message.get("tool_calls") or message.get("function_call")):
        expected = ("role", "name", "tool_call_id", "refusal", *REASONING_KEYS)
        if stray := [key for key, value in message.items() if key not in expected and isinstance(value, str)]:
            raise RowError(
                f"{what} has no `content` (or `value`). If its text is in `{stray[0]}`, rename that key."
            )
    return message


def _joined(turn: Message, calling: Message) -> Message:
    joined = _merged([turn, calling])
    for key in ("content", "reasoning_content", "thinking"):
        if key in joined:
            joined[key] = turn.get(key, "") + calling.get(key, "")
    if "tool_calls" in joined:
        joined["tool_calls"] = [*turn.get("tool_calls", ()), *calling.get("tool_calls", ())]
    return joined


def _merged(pieces: Sequence[Message]) -> dict[str, Any]:
    """The keys of the pieces of one turn. A switch on which they disagree becomes a list of its values."""
    merged = {key: value for piece in reversed(pieces) for key, value in piece.items()}
    for key in merged.keys() & SWITCHES:
        values = [piece.get(key, True) for piece in pieces]
        merged[key] = values[0] if values.count(values[0]) == len(values) else values
    return merged


def _without_switches(message: Message) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in SWITCHES}
