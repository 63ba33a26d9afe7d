"""Reads a message's content: text, or a list of parts from OpenAI, Anthropic, Gemini or Bedrock.

The first two name a part's kind in its `type`. The others name it by the key that holds its body.
"""

import json
from collections.abc import Mapping
from typing import Any

import attrs

from crosstune.data.formats.cells import brief, is_blank, read_nested, read_text
from crosstune.data.formats.markers import MARKER
from crosstune.data.formats.rows import folded
from crosstune.data.formats.tools import read_call
from crosstune.errors import RowError

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document")
_IMAGE_TYPES = _MEDIA_TYPES[:3]
_FILE_KEYS = ("inline_data", "inlinedata", "file_data", "filedata")
_CALL_KEYS = ("tooluse", "functioncall", "function_call")
_RESULT_KEYS = ("toolresult", "functionresponse", "function_response")
_BOOKKEEPING = frozenset(
    {"type", "id", "index", "annotations", "citations", "logprobs", "closed", "cache_control", "cachepoint"}
    | {"signature", "thought", "thoughtsignature", "thought_signature"}
)


@attrs.define
class Parts:
    text: str = ""
    reasoning: str = ""
    images: list[Any] = attrs.field(factory=list)
    """One for each marker in `text`, if any part is an image. None where the part holds no file."""
    calls: list[dict[str, Any]] = attrs.field(factory=list)
    results: list[dict[str, Any]] = attrs.field(factory=list)
    """The tools' replies, each as a message of its own."""
    unread: list[dict[str, Any]] = attrs.field(factory=list)
    """For each part that a model would write, its keys that mean nothing here."""


def read_parts(content: Any, what: str, *, from_tool: bool = False) -> Parts:
    """A tool may reply with any JSON, so what is `from_tool` counts as parts only if it plainly is."""
    if isinstance(content, str):
        return Parts(content)
    content = read_nested(content, what)
    listed = isinstance(content, list | tuple)
    given = [folded(part) for part in (content if listed else [content])]
    if from_tool and not (given and all(map(_is_plainly_a_part, given))):
        return Parts(json.dumps(content, ensure_ascii=False, default=str))
    if not all(given) or not (listed or from_tool or "type" in given[0]):
        return Parts(read_text(content, f"{what}'s content"))
    parts = Parts()
    has_images = any(map(_is_image, given))
    for part in given:
        if _is_image(part):
            parts.text += MARKER
            parts.images.append(_file_of(part))
        else:
            _add(parts, part, what)
        parts.images += [None] * (parts.text.count(MARKER) - len(parts.images) if has_images else 0)
    return parts


def _is_image(part: Mapping[str, Any]) -> bool:
    if "type" in part:
        return part["type"] in _IMAGE_TYPES
    file = folded(_file_of(part))
    return "image" in part or str(file.get("mime_type") or file.get("mimetype")).startswith("image/")


def _file_of(part: Mapping[str, Any]) -> Any:
    if key := next((key for key in _FILE_KEYS if key in part), None):
        return part[key]
    held = {k: v for k, v in part.items() if k not in _BOOKKEEPING and k != "detail" and not is_blank(v)}
    return held or None


def _is_plainly_a_part(part: Mapping[str, Any]) -> bool:
    kind = part.get("type")
    if kind in _MEDIA_TYPES:
        return any(key in part for key in (kind, "source", "data"))
    is_result = kind == "tool_result" or any(key in part for key in _RESULT_KEYS)
    return is_result or (kind in _TEXT_TYPES and "text" in part)


def _add(parts: Parts, part: dict[str, Any], what: str) -> None:
    """Move the body of `part` into `parts`."""

    def take(*keys: str) -> Any:
        return next((part.pop(key) for key in keys if key in part), None)

    kind = part.get("type")
    if kind == "tool_result" or not part.keys().isdisjoint(_RESULT_KEYS):
        parts.results.append(_result(folded(take(*_RESULT_KEYS)) or part, what))
        return
    if part.keys() <= {"cachepoint", "thoughtsignature", "thought_signature"}:
        return
    if kind == "tool_use":
        parts.calls.append(_call({"id": take("id"), "name": take("name"), "input": take("input")}, what))
    elif (call := take(*_CALL_KEYS)) is not None:
        parts.calls.append(_call(call, what))
    elif kind in _REASONING_TYPES:
        parts.reasoning += read_parts(take("thinking", "text", "value") or "", what).text
    elif (reasoning := take("reasoningcontent")) is not None:
        parts.reasoning += read_text(folded(folded(reasoning).get("reasoningtext")).get("text"), what)
    elif kind == "redacted_thinking":  # It is encrypted, so all that can be done is to report it.
        parts.unread.append({kind: "encrypted"})
        return
    elif kind in _TEXT_TYPES or (kind is None and part.keys() - _BOOKKEEPING == {"text"}):
        text = read_text(take("text", "refusal", "value"), f"{what}'s text")
        if part.get("thought"):
            parts.reasoning += text
        else:
            parts.text += text
    else:
        found = f"a part of type {kind!r}" if kind else f"the part {brief(part)}"
        raise RowError(
            f"{what} has {found}, and only text, images, reasoning and tool use can be trained on."
        )
    parts.unread.append({key: value for key, value in part.items() if key not in _BOOKKEEPING})


def _call(given: Any, what: str) -> dict[str, Any]:
    call = folded(given)
    return read_call({"id": call.pop("tooluseid", None), **call}, what)


def _result(result: Mapping[str, Any], what: str) -> dict[str, Any]:
    content = result.get("content", result.get("response", ""))
    if "tooluseid" in result and isinstance(content, list):  # Bedrock's blocks are {text} or {json}.
        blocks = [
            {"text": json.dumps(block["json"], ensure_ascii=False)} if "json" in block else block
            for block in map(folded, content)
        ]
        parts = read_parts(blocks, what)
    else:
        parts = read_parts(content, what, from_tool=True)
    call_id = next((result[key] for key in ("tool_use_id", "tooluseid", "id") if key in result), None)
    message = {"role": "tool", "name": result.get("name"), "tool_call_id": call_id, "content": parts.text}
    return folded(message | {"images": parts.images or None})
