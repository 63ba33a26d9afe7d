"""Accounts for every key of a row and of a message: it is used, harmless, reported, or refused.

What may change what is learned is refused, unless `ignore_keys` names it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from numbers import Number
from typing import Any

import attrs
import numpy as np

from crosstune.config.values import strings_in
from crosstune.data.examples import Chat, Completion, Content, Document, Example, Message, Text, Tokens
from crosstune.data.formats.cells import brief, is_blank, read_integers, read_truth
from crosstune.data.formats.detect import SYSTEM_COLUMNS
from crosstune.data.formats.messages import REASONING_KEYS, SWITCHES
from crosstune.data.formats.rows import fold
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import Notes
from crosstune.errors import RowError

MEDIA = frozenset(
    {f"{kind}{ending}" for kind in ("image", "video", "audio") for ending in ("", "s", "_url", "_path")}
    | {"pixel_values", "input_features", "rejected_images"}
)
_MEDIA_MARKER = re.compile("<(image|video|audio)>")
_WEIGHTS = frozenset({*SWITCHES, "weights", "sample_weight", "loss_weight", "loss_weights", "loss_scale"})
_MASKS = frozenset(
    {"mask", "masks", "loss_mask", "loss_masks", "label_mask", "response_mask", "action_mask"}
    | {"completion_mask", "assistant_mask", "assistant_masks", "train_detail", "training_detail"}
)
_SYSTEM_PROMPTS = frozenset({"system_prompt", "system_message"})
_CHAT_SETTINGS = frozenset(
    {*SYSTEM_COLUMNS, "history", "tools", "functions", "toolconfig", "chat_template_kwargs"}
)
_CONTEXTS = frozenset({"input", "context"})
_DOUBTFUL = frozenset({*REASONING_KEYS, "documents", "enable_thinking", "query"})
_TEXTUAL = _SYSTEM_PROMPTS | _CHAT_SETTINGS | _CONTEXTS | _DOUBTFUL
_CONVERSATIONS = frozenset({"messages", "conversations", "conversation", "contents"})
_PACKING = frozenset({"position_ids", "seq_lengths"})

_MESSAGE_KEYS = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", "name", "images", *REASONING_KEYS}
)
_HARMLESS_MESSAGE_KEYS = frozenset({"id", "timestamp", "created_at", "annotations", "cache_control"})


def check_columns(
    row: Mapping[str, Any], read: Collection[str], example: Example, notes: Notes, *, custom: bool
) -> None:
    """Refuse or note the columns of `row` that were not `read` in making `example`.

    With a `custom` formatting function, what goes into the text was the user's own choice.
    """
    first = example.contents[0]
    if isinstance(first, Document) and not example.values:  # Only to be classified: nothing is learned.
        return
    for column, value in row.items():
        if column in read or is_blank(value):
            continue
        name = fold(column)
        if fault := _fault(name, column, value, first):
            raise RowError(f"The column {column!r} {fault} {_way_out(column)}")
        # A finished text, or its ids, often has beside it the columns that it was made from.
        may_belong = isinstance(first, Chat | Completion) and (
            name in _TEXTUAL or _may_be_prompt(value, row, example.contents)
        )
        if may_belong and not _is_in_sample(value, example.contents):
            whole_chat = not _CONVERSATIONS.isdisjoint(map(fold, read))
            if not custom and (advice := _how_to_use(name, column, whole_chat)):
                raise RowError(f"The column {column!r} would be left out. {advice} {_way_out(column)}")
            notes.setdefault(counted.TEXT_UNUSED, []).append(column)


def boolean_labels(row: Mapping[str, Any], read: Collection[str]) -> dict[str, bool]:
    """The unread columns that say whether this row's reply is a good one, as in KTO data."""
    unread = (column for column in row if column not in read and fold(column) in ("label", "kto_tag"))
    words = {column: str(row[column]).lower() for column in unread}
    return {column: word == "true" for column, word in words.items() if word in ("true", "false")}


def check_message(
    message: Message, number: int, notes: Notes, *, all_roles: bool, in_template: Callable[[str], bool]
) -> bool:
    """Whether the message is to be learned. With `all_roles`, not only the assistant's turns are."""
    is_reply, learned = message["role"] == "assistant", True
    faults = {}
    for key, value in message.items():
        if key in _MESSAGE_KEYS or key in _HARMLESS_MESSAGE_KEYS or is_blank(value):
            continue
        fault, truth = "", read_truth(value)
        if key in SWITCHES and truth is None:
            fault = "A turn is learned whole or not at all, so use 0 or 1, the same for all of its parts."
        elif key in SWITCHES and is_reply:
            learned = learned and bool(truth)
        elif key in SWITCHES and truth == all_roles:
            continue
        elif key in SWITCHES and key != "weight":  # Some files give every message a weight.
            fault = "Only an assistant's turn can choose: `assistant_only_loss` decides for all the others."
        elif key in MEDIA:
            fault = (
                "Only text and images can be trained on, and a message has those in `content` or `images`."
            )
        elif key not in SWITCHES and in_template(key):
            continue
        elif is_reply and (isinstance(value, Number | np.bool_) or key in _WEIGHTS or key in _MASKS):
            fault = "It may say what to learn, which only `weight`, `loss` or `train` can do, as 0 or 1."
        else:
            notes.setdefault(counted.KEYS_UNUSED, []).append(key)
        if fault:
            faults[key] = f"Message {number} has `{key}` {brief(value)}. {fault}"
    if faults:
        raise RowError(f"{next(iter(faults.values()))} {_way_out(*faults)}")
    return learned


def _way_out(*keys: str) -> str:
    return f"To train without it, set `ignore_keys: [{', '.join(keys)}]`."


def _fault(name: str, column: str, value: Any, content: Content) -> str:
    """What is wrong with leaving out a column that isn't text."""
    if name in MEDIA:
        # A caption or an article is worth learning by itself, unless it marks a place for its picture.
        alone = isinstance(content, Text | Document) and not _MEDIA_MARKER.search(content.text)
        if name.startswith(("video", "audio", "input_features")):
            return "" if alone else "holds sound or video, and only text and images can be trained on."
        return "" if alone else "holds images, which are read only from `images`, beside a chat or a prompt."
    if name in _WEIGHTS and not read_truth(value):
        return (
            f"is {brief(value)}, but all rows of a source count alike. The `filter` transform chooses rows,"
            " and each entry of `dataset` takes a `weight`."
        )
    if name in _MASKS and isinstance(content, Tokens):
        return f"may choose the targets. If it is 1 at each, set `columns: {{completion_mask: {column}}}`."
    if name in _MASKS:
        return "may choose the targets, but a mask is read only beside `input_ids`."
    if name in _PACKING and isinstance(content, Tokens) and _is_packed(name, value):
        return "shows several samples, which would see each other. Give each a row, and set `packing: true`."
    if name == "token_type_ids" and isinstance(content, Tokens) and read_integers(value, name).any():
        return "marks segments, which this trainer doesn't read."
    return ""


def _is_packed(name: str, values: Any) -> bool:
    flat = read_integers(values, name)
    # Padding has position 0 or 1, so only a second climb shows a second sample.
    return len(flat) > 1 if name == "seq_lengths" else int(np.count_nonzero(flat == 2)) > 1


def _how_to_use(name: str, column: str, whole_chat: bool) -> str:
    """Advice on how to train on a column. There is none for one that may be only a note on the row."""
    if name in _SYSTEM_PROMPTS:
        return f"To make it a chat's system prompt, set `columns: {{system: {column}}}`."
    if name == "history" and whole_chat:
        return "Move its turns into the conversation."
    if name in _CHAT_SETTINGS or (name in _CONTEXTS and not whole_chat):
        return "It is read with an instruction, as in `columns: {instruction: NAME, output: NAME}`."
    return ""


def _may_be_prompt(value: Any, row: Mapping[str, Any], contents: tuple[Content, ...]) -> bool:
    """Whether this is prose, beside two answers whose prompt was taken from how they both start."""
    first = contents[0]
    if len(contents) < 2 or not isinstance(first, Completion) or not isinstance(value, str):
        return False
    is_prose = " " in value or "?" in value or not value.isascii()
    return is_prose and not any(isinstance(cell, str) and cell == first.prompt for cell in row.values())


def _is_in_sample(value: Any, contents: tuple[Content, ...]) -> bool:
    """`Dataset.map` leaves the columns that a sample was made from beside it."""
    sample = "\n".join(strings_in([attrs.astuple(content, recurse=False) for content in contents]))
    pieces = list(strings_in(value))
    return bool(pieces) and all(piece.strip() in sample for piece in pieces)
