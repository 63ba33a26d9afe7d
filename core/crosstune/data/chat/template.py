"""Renders a chat as `apply_chat_template` does, but on a fixed date and without its cost per call."""

import datetime
import json
import re
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import attrs

from crosstune.data.examples import Chat, Message
from crosstune.data.formats.markers import MARKER
from crosstune.errors import RowError, UserError

DEFAULT_DATE = "2025-01-01"
"""What a template takes for today, so that the ids of a run don't depend on the day."""

# Stand-ins for a user's text. They are digits, which pass unchanged through escaping and changes of case.
ASKED, ANSWERED = "5820174396", "6931285407"
USER: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": ANSWERED}
_FUNCTION = {"name": "probe", "arguments": {"key": ANSWERED}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": ASKED}
_TOOL = {"name": "probe", "description": ANSWERED, "parameters": {"type": "object", "properties": {}}}

_TESTED_TEXT = re.compile(r"""['"]([^'"\n]+)['"]\s+(?:not\s+)?in\s|(?:starts|ends)with\(\s*['"]([^'"\n]+)""")
_KEY = re.compile(r"""\w\.(\w+)|\]\.(\w+)|(?:\[|get\()\s*['"](\w+)['"]|['"](\w+)['"]\s+in\s""")
_MOST_RENDERED = 500_000
"""Messages, over all the renderings of one chat: a few seconds' work."""
_FEW_MESSAGES = 256
_MOST_STEPS = 250_000
_CHARACTERS_A_MESSAGE = 500
"""So much text costs about as much as one more message."""


def check_cost(chat: Chat, renderings: int, why: str) -> None:
    """Refuse a chat that would take minutes to render so many times."""
    characters = sum(len(message["content"]) for message in chat.messages)
    if renderings * (len(chat.messages) + characters // _CHARACTERS_A_MESSAGE) > _MOST_RENDERED:
        raise RowError(
            f"A chat of {len(chat.messages):,} messages and {characters:,} characters is too long, because"
            f" {why}. Split it into shorter ones."
        )


@attrs.define
class _BoundedRange:
    """`range` for one rendering. At each message, Gemma 4's template loops over all those before it."""

    messages: int
    steps: int = 0

    def __call__(self, *bounds: int) -> range:
        self.steps += len(numbers := range(*bounds))
        if self.steps > _MOST_STEPS:
            raise RowError(
                f"A chat of {self.messages:,} messages is too long for this template, which goes through them"
                " all again at each one. Split it into shorter ones, or use `chat_template: chatml`."
            )
        return numbers


@attrs.frozen
class Dialect:
    """The forms that a template needs where it can't read the normalised ones."""

    content_parts: bool = False
    text_arguments: bool = False
    wrapped_tools: bool = False


class ChatTemplate:
    """A tokenizer's chat template, with the run's variables."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "The data holds chats, but the tokenizer has no chat template. Set `chat_template: chatml`,"
                " or use the model's instruction-tuned version."
            )
        self.tokenizer = tokenizer
        self.eos: str | None = tokenizer.eos_token
        self._variables = {"documents": None, **tokenizer.special_tokens_map, **(kwargs or {})}
        self._compiled: dict[bool, Any] = {}
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        spelled = [token for token in added if token in self.source() or token in self._variables.values()]
        tags = [*map(re.escape, sorted(spelled, key=len, reverse=True)), r"<[^<>\s]+>", r"\[/?[A-Z_]+\]"]
        self.marker = re.compile("|".join(tags))
        """Matches a control token, or a tag that looks like one."""
        self._atom = re.compile(rf"{self.marker.pattern}|\w+|.", re.DOTALL)
        self._switches = {one or other for one, other in _TESTED_TEXT.findall(self.source())}
        self._keys = {"".join(key) for key in _KEY.findall(self.source() + self.source(True))}

    def reads(self, key: str) -> bool:
        """Whether the template looks up this key, as some do a message's `tool_plan`."""
        return key in self._keys

    def reacts_to(self, text: str) -> bool:
        """Whether `text` holds something that the template looks for, such as "/no_think"."""
        return any(switch in text for switch in self._switches)

    def source(self, with_tools: bool = False) -> str:
        try:
            return str(self.tokenizer.get_chat_template(None, [_TOOL] if with_tools else None))
        except ValueError:
            names = ", ".join(self.tokenizer.chat_template)
            raise UserError(
                f"The tokenizer has several templates. Set `chat_template` to one of {names}."
            ) from None

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """The text of a chat; with `prompt`, followed by the generation prompt."""
        return self._render(chat, prompt, self._dialect)

    def check_syntax(self) -> None:
        self._compile(False)

    def shared_length(self, first: str, second: str) -> int:
        """The length of the common start of two texts, never ending inside a tag or a word."""
        if second.startswith(first):
            return len(first)
        length = 0
        for one, other in zip(self._atom.finditer(first), self._atom.finditer(second), strict=False):
            if one[0] != other[0]:
                break
            length = one.end()
        return length

    @property
    def shows_tools(self) -> bool:
        return ANSWERED in self.render(Chat([USER], [_TOOL]))

    @cached_property
    def _dialect(self) -> Dialect:
        def shows(chat: Chat, dialect: Dialect) -> bool:
            try:
                return ANSWERED in self._render(chat, False, dialect)
            except RowError:
                return False

        dialect = Dialect()
        for form, chat in {
            "content_parts": Chat([USER, REPLY]),
            "text_arguments": Chat([USER, CALL]),
            "wrapped_tools": Chat([USER], [_TOOL]),
        }.items():
            other = attrs.evolve(dialect, **{form: True})
            if not shows(chat, dialect) and shows(chat, other):
                dialect = other
        return dialect

    def _render(self, chat: Chat, prompt: bool, dialect: Dialect) -> str:
        messages, tools = chat.messages, chat.tools
        messages = [_in_parts(m) if dialect.content_parts or "images" in m else m for m in messages]
        if dialect.text_arguments:
            messages = [_with_text_arguments(message) for message in messages]
        if dialect.wrapped_tools and tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        variables = {"tools": tools, **self._variables, **chat.template_kwargs}
        variables["messages"], variables["add_generation_prompt"] = messages, prompt
        variables["strftime_now"] = partial(_format_date, variables.get("date", DEFAULT_DATE))
        if len(messages) > _FEW_MESSAGES:
            variables["range"] = _BoundedRange(len(messages))
        template = self._compile(tools is not None)
        try:
            return str(template.render(variables))
        except UserError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(
                f"The chat template rejects this conversation: {error}. Mend the row, or use"
                " `chat_template: chatml`, which takes any order of roles, and tools."
            ) from error

    def _compile(self, with_tools: bool) -> Any:
        if with_tools not in self._compiled:
            from jinja2 import TemplateSyntaxError

            # transformers' own sandbox and filters. Its public renderer can't be given a clock.
            from transformers.utils.chat_template_utils import _compile_jinja_template

            try:
                self._compiled[with_tools] = _compile_jinja_template(self.source(with_tools))
            except TemplateSyntaxError as error:
                raise UserError(
                    f"The chat template is not valid Jinja: line {error.lineno}: {error}"
                ) from error
            # Jinja copies these for every rendering, and its chain of mappings is slow to copy.
            self._compiled[with_tools].globals = dict(self._compiled[with_tools].globals)
        return self._compiled[with_tools]


def _format_date(date: Any, pattern: str) -> str:
    try:
        return datetime.datetime.fromisoformat(str(date)).strftime(pattern)
    except ValueError:
        raise UserError(
            f"`date` in `chat_template_kwargs` must look like {DEFAULT_DATE}, not {date!r}."
        ) from None


def _in_parts(message: Message) -> Message:
    if "images" not in message:
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    pieces = filter(None, re.split(f"({MARKER})", message["content"]))
    parts = [{"type": "image"} if each == MARKER else {"type": "text", "text": each} for each in pieces]
    return {**{key: value for key, value in message.items() if key != "images"}, "content": parts}


def _with_text_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message
