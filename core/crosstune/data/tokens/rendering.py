"""The text to tokenise for a content, and the characters of it that are to be learned."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs

from crosstune.config.schema import own_value
from crosstune.data.chat.chats import ChatReader
from crosstune.data.chat.replies import UnclearSpanError
from crosstune.data.chat.template import ChatTemplate, check_cost
from crosstune.data.chat.turns import find_turn_markers
from crosstune.data.examples import Chat, Completion, Text
from crosstune.data.formats.cells import read_text
from crosstune.data.formats.markers import MARKER
from crosstune.data.formats.messages import read_messages
from crosstune.data.formats.rows import fold, without
from crosstune.data.formats.tools import read_tools
from crosstune.data.images.reader import ImageReader
from crosstune.data.samples import Image
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import Notes
from crosstune.data.stats.keys import check_message
from crosstune.data.tokens.options import EncodingOptions
from crosstune.decoding import first_surrogate
from crosstune.errors import RowError, UserError

Span = tuple[int, int]
_TRIAL_MESSAGES = 64


@attrs.frozen
class Rendered:
    text: str
    learn_from: int | None = None
    """Every token from this character on is a target, and so is an EOS that is added."""
    replies: list[Span] = attrs.field(factory=list)
    """The replies that are targets."""
    muted: list[Span] = attrs.field(factory=list)
    """The replies that are not, whatever `learn_from` says."""
    is_chat: bool = False
    """A template wrote it, special tokens included."""
    images: list[tuple[Image, Span]] = attrs.field(factory=list)

    def with_images(self, images: Sequence[Image], reader: ImageReader) -> "Rendered":
        """With the characters of each image's tokens where its placeholder was."""
        text, places = reader.expand(self.text, images)
        width = len(reader.processor.placeholder)

        def moved(at: int) -> int:
            return at + sum(stop - start - width for before, start, stop in places if before < at)

        return Rendered(
            text,
            None if self.learn_from is None else moved(self.learn_from),
            [(moved(start), moved(end)) for start, end in self.replies],
            [(moved(start), moved(end)) for start, end in self.muted],
            self.is_chat,
            [(image, (start, stop)) for image, (_, start, stop) in zip(images, places, strict=True)],
        )


class Renderer:
    def __init__(self, tokenizer: Any, options: EncodingOptions) -> None:
        if options.split_turns and not options.assistant_only_loss:
            raise UserError(
                "`split_turns` learns only the assistant's turns. Remove it, or `assistant_only_loss: false`."
            )
        self._tokenizer = tokenizer
        self._options = options
        self.ignored = frozenset(map(fold, own_value(options, "ignore_keys")))
        if needed := self.ignored & {"role", "content"}:
            raise UserError(f"`ignore_keys` can't hold `{min(needed)}`, which every message needs.")
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        spellings = sorted(filter(str.strip, special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or tokenizer.sep_token or ""

    def turns(self, given: Chat, notes: Notes) -> list[Rendered]:
        """One text for each turn that is learned, with only that turn as its target."""
        chat, wanted, _ = self._read(given, notes)
        check_cost(chat, len(wanted), "`split_turns` renders it again for each reply")
        turns = []
        for index in wanted:
            text, reply, found = self._reader.served(attrs.evolve(chat, messages=chat.messages[: index + 1]))
            check_unicode(text)
            notes.update({phrase: [] for phrase in sorted(found)})
            turns.append(Rendered(text, None, [(reply.start, reply.end)], is_chat=True))
        return turns or [self.render(given, notes)]

    def cured_by_splitting(self, given: Chat, phrases: set[str]) -> list[str]:
        """The warnings among `phrases` that `split_turns` would prevent, by a trial on the chat's start."""
        if self._options.split_turns or not self._options.assistant_only_loss:
            return []
        remaining: Notes = {}
        try:
            self.turns(
                attrs.evolve(given, messages=read_messages(given.messages)[:_TRIAL_MESSAGES]), remaining
            )
        except UserError:
            return []
        return sorted(phrases - remaining.keys())

    def render(self, content: Text | Completion | Chat, notes: Notes, placeholder: str = "") -> Rendered:
        """`placeholder` stands for an image in a plain text."""
        if isinstance(content, Chat):
            rendered = self._chat(content, notes)
        elif isinstance(content, Completion):
            prompt = read_text(content.prompt, "The prompt")
            completion = read_text(content.completion, "The completion")
            if not completion.strip():
                notes[counted.EMPTY_REPLY] = []
            rendered = Rendered(prompt + completion, len(prompt) if self._options.completion_only_loss else 0)
        else:
            rendered = Rendered(read_text(content.text, "The text"), 0)
            if self._role_marker and self._role_marker in rendered.text:
                notes[counted.ROLE_MARKERS] = [self._role_marker]
        if not rendered.is_chat:
            body = rendered.text.removeprefix(self._bos).rstrip().removesuffix(self._eos)
            self.note_special_tokens(body.replace(placeholder, "") if placeholder else body, notes)
        check_unicode(rendered.text)
        return rendered

    def note_special_tokens(self, text: str, notes: Notes) -> None:
        if found := self._special.search(text):
            notes[counted.SPECIAL_TEXT] = [found[0]]

    @cached_property
    def _reader(self) -> ChatReader:
        return ChatReader(self._tokenizer, self._options.chat_template_kwargs)

    @cached_property
    def _role_marker(self) -> str:
        try:
            template = ChatTemplate(self._tokenizer, self._options.chat_template_kwargs)
            return find_turn_markers(template).header.strip()
        except UserError:
            return ""  # Plain text needs no working template.

    def _read(self, given: Chat, notes: Notes) -> tuple[Chat, list[int], list[bool]]:
        """The normalised chat, the replies whose spans are needed, and which of those are learned."""
        messages = read_messages(given.messages)
        if not messages:
            raise RowError("The conversation has no messages.")
        first = given.prompt_messages if self._options.completion_only_loss else 0
        if first and len(messages) != len(given.messages):  # Reading joined or parted some.
            first = len(read_messages(given.messages[:first]))
        if self.ignored:
            messages = [without(message, self.ignored - {"images"}) for message in messages]
        chat = Chat(messages, read_tools(given.tools), given.template_kwargs, first)
        everything = not self._options.assistant_only_loss
        wanted, learned = [], []
        for index, message in enumerate(messages):
            content = message["content"]
            if "images" in message:
                self.note_special_tokens(content.replace(MARKER, ""), notes)
            else:
                self.note_special_tokens(content if len(message) == 2 else str(message), notes)
            if message["role"] == "user" and not content.strip():
                notes[counted.EMPTY_REQUEST] = []
            learn = len(message) == 2 or check_message(
                message, index + 1, notes, all_roles=everything, in_template=self._reader.template.reads
            )
            if not learn:
                notes[counted.TURN_OFF] = []
            if message["role"] == "assistant" and index >= first and (learn or everything):
                wanted.append(index)
                learned.append(learn)
                if learn and not content.strip() and "tool_calls" not in message:
                    notes[counted.EMPTY_REPLY] = []
        if chat.tools:
            self.note_special_tokens(str(chat.tools), notes)
        return chat, wanted, learned

    def _chat(self, given: Chat, notes: Notes) -> Rendered:
        chat, wanted, learned = self._read(given, notes)
        first, everything = chat.prompt_messages, not self._options.assistant_only_loss
        text = self._reader.template.render(chat)
        try:
            replies, found = self._reader.replies(chat, text, tuple(wanted))
        except UnclearSpanError:
            if not everything or first or not all(learned):
                raise
            return Rendered(text, 0, is_chat=True)
        if counted.REASONING_DROPPED in found and wanted and wanted[-1] == len(chat.messages) - 1:
            text, replies, found = self._reader.with_last_reasoning(chat, text, replies, found)
        for phrase in sorted(found):
            notes[phrase] = []
        spans = [(reply.start, reply.end) for reply in replies]
        if not everything:
            return Rendered(text, None, spans, is_chat=True)
        return Rendered(
            text,
            0 if not first else spans[0][0] if spans else None,
            [span for span, learn in zip(spans, learned, strict=True) if learn],
            [span for span, learn in zip(spans, learned, strict=True) if not learn],
            is_chat=True,
        )


def check_unicode(text: str) -> None:
    """JSON can spell half of a surrogate pair, on which a tokenizer fails without naming the row."""
    if (at := first_surrogate(text)) is not None:
        raise RowError(f"The text holds {text[at]!r}, half of a character that was cut in two.")
