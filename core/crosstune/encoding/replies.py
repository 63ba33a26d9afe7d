"""Finds the characters of a rendered chat that the model must generate when it is served.

A reply starts where the generation prompt ends and runs through the end-of-turn marker. Nothing here knows
any template: each fact comes from rendering, and is checked against the real text.
"""

import json
import re
from collections.abc import Sequence

import attrs

from crosstune.encoding import report
from crosstune.encoding.marks import Part, locate_parts, parts_of, split_at
from crosstune.encoding.template import ChatTemplate
from crosstune.encoding.tokenised import common_length
from crosstune.encoding.turns import TurnMarkers
from crosstune.errors import RowError, UserError
from crosstune.examples import Chat, Message

_ROLE_NAME = re.compile("assistant|model|bot", re.IGNORECASE)


class UnclearSpanError(RowError):
    """The template renders the chat, but not in a way that shows which text is the assistant's."""

    def __init__(self, index: int, why: str) -> None:
        super().__init__(
            f"The targets of message {index + 1} can't be established: {why}. Use `chat_template: chatml`,"
            " or learn every token with `assistant_only_loss: false`."
        )


@attrs.frozen
class Reply:
    start: int
    end: int
    unmatched: str = ""
    """The end of the generation prompt, where this turn is rendered without it."""


def find_replies(
    template: ChatTemplate, markers: TurnMarkers, chat: Chat, text: str, wanted: Sequence[int]
) -> tuple[list[Reply], set[str]]:
    """The spans in `text` of the messages `wanted`, and the phrases to count in the report."""
    located = locate_parts(template, chat, text)
    notes = _check_nothing_dropped(chat, located, wanted)
    if chat.tools and template.render(attrs.evolve(chat, tools=None)) == text:
        notes.add(report.TOOLS_DROPPED)
    places = {part: place for part, place in located.items() if place is not None}

    replies: list[Reply] = []
    for index in wanted:
        if not markers.found:
            raise UnclearSpanError(
                index, "the template fails on a trial chat, which would show how turns end"
            )
        if any(part[0] == index and part not in places for part in located):
            raise UnclearSpanError(index, "the template rearranges it")
        own = [place for part, place in places.items() if part[0] == index]
        start, unmatched = _start(template, markers, chat, text, index, places)
        end, closed = _end(markers, chat, text, index, max(own, default=start), places)
        if start > min(own, default=start) or (replies and start < replies[-1].end):
            raise UnclearSpanError(index, "the template doesn't write it after its generation prompt")
        if any(start < place <= end for part, place in places.items() if part[0] != index):
            raise UnclearSpanError(index, "the template writes another message inside it")
        if not closed:
            notes.add(report.UNCLOSED)
        notes |= _changes(chat.messages[index], text[replies[-1].end if replies else 0 : end])
        replies.append(Reply(start, end, unmatched))
    return replies, notes


def _check_nothing_dropped(chat: Chat, located: dict[Part, int | None], wanted: Sequence[int]) -> set[str]:
    notes = set()
    for index, key in parts_of(chat):
        if (index, key) in located:
            continue
        if key == "reasoning_content":
            notes.add(report.REASONING_DROPPED)
        elif index not in wanted:
            notes.add(report.CONTEXT_DROPPED)
        else:
            # Not a `RowError`: the row is sound, and skipping its like would skew the data.
            raise UserError(
                f"The chat template drops the {'content' if key == 'content' else 'tool calls'} of message"
                f" {index + 1}, so the model would learn to answer without. Set `chat_template: chatml`,"
                " which keeps content and tool calls."
            )
    return notes


def _start(
    template: ChatTemplate, markers: TurnMarkers, chat: Chat, text: str, index: int, places: dict[Part, int]
) -> tuple[int, str]:
    if index == 0:  # Templates can't render a prompt for no messages.
        if not markers.header.strip() or markers.header not in text:
            raise UnclearSpanError(index, "nothing comes before it")
        return text.index(markers.header) + len(markers.header), ""

    history = attrs.evolve(chat, messages=chat.messages[:index])
    prompt = template.render(history, prompt=True)
    if text.startswith(prompt + markers.missing_prompt):
        return len(prompt + markers.missing_prompt), ""

    # Earlier turns may read differently once more follow, so compare only from the latest message on.
    tail, position = prompt, 0
    latest = max((part for part in places if part[0] == index - 1), key=places.__getitem__, default=None)
    if latest and (around := split_at(template, history, latest, prompt=True)):
        tail, position = around[1], places[latest]
    tail += markers.missing_prompt
    shared = template.shared_length(tail, text[position:])
    unmatched = tail[shared:]
    if unmatched.strip():
        # Only the generation prompt may differ, and not the role's name in it.
        generation_prompt = prompt[common_length(prompt, template.render(history)) :]
        if len(unmatched) > len(generation_prompt) or _ROLE_NAME.search(unmatched):
            raise UnclearSpanError(
                index, f"its prompt ends in {unmatched[-60:]!r}, which the whole chat lacks"
            )
    return position + shared, unmatched


def _end(
    markers: TurnMarkers, chat: Chat, text: str, index: int, written: int, places: dict[Part, int]
) -> tuple[int, bool]:
    """Where the turn whose own text reaches to `written` ends, and whether a marker ends it."""
    calls = chat.messages[index].get("tool_calls")
    ends = markers.call_ends if calls else markers.reply_ends
    if calls and any(end in json.dumps(calls[-1], ensure_ascii=False, default=str) for end in ends):
        raise UnclearSpanError(index, "a tool call spells the end-of-turn token")
    following = (_begin(chat, text, part, place) for part, place in places.items() if place > written)
    limit = min(following, default=len(text))
    if found := [(at, len(end)) for end in ends if (at := text.find(end, written, limit)) >= 0]:
        return sum(min(found)), True
    if not calls:
        return written, False
    if index == len(chat.messages) - 1:
        return len(text.rstrip()), False
    raise UnclearSpanError(index, "no marker ends its tool call")


def _begin(chat: Chat, text: str, part: Part, place: int) -> int:
    """Where a part that ends at `place` begins, if it was copied as it is; else `place`."""
    index, key = part
    body = "" if isinstance(key, int) else chat.messages[index][key].strip()
    return place - len(body) if text.endswith(body, 0, place) else place


def reasoning_of(reply: Message) -> str:
    """From its own key, or from think tags in the content."""
    inline = reply["content"].rpartition("</think>")[0].replace("<think>", "")
    return str(reply.get("reasoning_content") or inline).strip()


def _changes(reply: Message, rendered: str) -> set[str]:
    """What the template did to a reply that it didn't copy as it is."""
    names = [str(name) for call in reply.get("tool_calls", ()) for name in call["function"]["arguments"]]
    thought, _, answer = reply["content"].rpartition("</think>")
    notes = set()
    if any(piece not in rendered for piece in [answer.strip(), *filter(str.isidentifier, names)]):
        notes.add(report.REPLY_ALTERED)
    if thought.replace("<think>", "").strip() not in rendered:
        notes.add(report.REASONING_DROPPED)
    return notes
