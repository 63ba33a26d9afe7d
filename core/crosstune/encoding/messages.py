"""Normalises the turns and tools of a chat to the form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from crosstune.encoding.cells import brief, read_nested, read_text
from crosstune.encoding.rows import fold
from crosstune.errors import RowError, did_you_mean
from crosstune.examples import Message

ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any) -> list[Message]:
    """OpenAI or ShareGPT turns (a list, one turn, or JSON text) as chat templates expect them.

    Every message gets a standard `role` and a string `content`. Tool calls take OpenAI's form, with parsed
    `arguments`. Keys whose value is None are dropped, and other keys are kept.
    """
    turns = read_nested(value, "The conversation")
    if isinstance(turns, Mapping):
        turns = [turns]
    if not isinstance(turns, list | tuple):
        raise RowError(f"A conversation must be a list of messages, not {brief(value)}.")
    return [_read_message(turn, number) for number, turn in enumerate(turns, 1)]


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


def read_tools(value: Any) -> list[Any] | None:
    """The JSON schemas of a chat's tools, or None if it has none."""
    tools = read_nested(value, "`tools`")
    if not tools:
        return None
    schemas = [
        read_nested(tool, "A tool") for tool in (tools if isinstance(tools, list | tuple) else [tools])
    ]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise RowError(f"`tools` must be a list of JSON schemas, not {brief(value)}.")
    return schemas


def _read_message(turn: Any, number: int) -> Message:
    if type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str:  # noqa: SIM102
        if turn.get("role") in ("user", "assistant", "system"):
            return turn
    what = f"Message {number}"
    if not isinstance(turn, Mapping):
        raise RowError(f"{what} must be an object with `role` and `content`, not {brief(turn)}.")
    message = {_SHAREGPT_KEYS.get(fold(k), fold(k)): v for k, v in turn.items() if v is not None}
    if "role" not in message:
        raise RowError(f"{what} has no `role` (or `from`): {brief(turn)}.")
    spelled = fold(str(message["role"]))
    if spelled not in ROLES:
        hint = did_you_mean(spelled, ROLES) or " The roles are system, user, assistant and tool."
        raise RowError(f"{what} has the unknown role {brief(message['role'])}.{hint}")
    message["role"] = ROLES[spelled]

    if spelled in ("function_call", "tool_call"):
        message["tool_calls"] = message.pop("content", None)
    calls = read_nested(message.pop("tool_calls", None) or message.pop("function_call", None), what)
    if calls:
        calls = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_read_call(call, what) for call in calls]

    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:
        # Templates disagree on the name; `apply_chat_template` fills in these two as well.
        message["reasoning_content"] = message["thinking"] = read_text(reasoning, f"{what}'s reasoning")
    if "weight" in message and message["weight"] not in (0, 1):
        raise RowError(f"{what} has `weight` {brief(message['weight'])}. Use 0 (not learned) or 1.")

    named = {_SHAREGPT_KEYS.get(fold(key), fold(key)) for key in turn}
    if "content" not in named and not calls and (stray := _stray_text(message)):
        raise RowError(f"{what} has no `content` (or `value`). If its text is in `{stray}`, rename that key.")
    message["content"] = _read_content(message.get("content", ""), message["role"], what)
    return message


def _stray_text(message: Message) -> str | None:
    expected = ("role", "name", "tool_call_id", *_REASONING_KEYS)
    return next(
        (key for key, value in message.items() if key not in expected and isinstance(value, str)), None
    )


def _read_content(content: Any, role: str, what: str) -> str:
    if isinstance(content, str):
        return content
    content = read_nested(content, what)
    parts = content if isinstance(content, list | tuple) else [content]
    if all(isinstance(p, Mapping) and p.get("type") in _TEXT_PARTS and "text" in p for p in parts) and (
        parts or role != "tool"
    ):
        return "".join(read_text(part["text"], f"{what}'s text") for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    kinds = {str(part.get("type")) for part in parts if isinstance(part, Mapping) and "type" in part}
    if others := sorted(kinds.difference(_TEXT_PARTS)):
        raise RowError(f"{what} has a part of type {others[0]!r}, and only text can be trained on.")
    return read_text(content, f"{what}'s content")


def _read_call(given: Any, what: str) -> dict[str, Any]:
    call = _without_none(given)
    function = _without_none(call.get("function", call))
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RowError(f"{what} has a tool call with no function `name`: {brief(given)}.")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = read_nested(arguments, f"{what}: `arguments` of {function['name']!r}")
    if not isinstance(arguments, Mapping | None):
        raise RowError(f"{what}: `arguments` must be a JSON object, not {brief(arguments)}.")
    outer = {key: value for key, value in call.items() if key not in ("name", "arguments", "parameters")}
    parsed = {"name": function["name"], "arguments": arguments or {}}
    return {**outer, "type": outer.get("type", "function"), "function": parsed}


def _without_none(value: Any) -> dict[str, Any]:
    return {fold(k): v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else {}
