"""Ollama's template, which is in Go's language, found from what a model's own template renders."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from crosstune import UserError

Messages = Sequence[Mapping[str, str]]

# Digits pass unchanged through escaping, trimming and changes of case.
_SYSTEM = {"role": "system", "content": "7042196385"}
_TURNS = [{"role": role, "content": f"815307294{n}"} for n, role in enumerate(["user", "assistant"] * 3)]


@attrs.frozen
class Frame:
    """The fixed text around the messages of a chat in which the user and the assistant take turns."""

    opening: str
    """Before the first question, if there is no system prompt. It may hold a default one."""
    around_system: tuple[str, str] | None
    """In its place if there is one. None for a template that takes none."""
    before_reply: str
    after_reply: str
    ending: str
    """After the last question."""

    def render(self, messages: Messages) -> str:
        """What `in_go` renders, for a chat that ends in a question."""
        text = self.opening
        if self.around_system and messages[0]["role"] == "system":
            text = messages[0]["content"].join(self.around_system)
        for message in messages:
            if message["role"] == "user":
                text += message["content"]
            elif message["role"] == "assistant":
                text += self.before_reply + message["content"] + self.after_reply
        return text + self.ending

    def in_go(self) -> str:
        """A reply that comes last is left open, since Ollama continues it."""
        opening = _literal(self.opening)
        if self.around_system:
            system = "{{ .System }}".join(map(_literal, self.around_system))
            opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
        ending, before, after = map(_literal, (self.ending, self.before_reply, self.after_reply))
        return "".join([
            opening,
            "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}', ending, "{{ end }}",
            '{{ else if eq .Role "assistant" }}{{ if $last }}', ending, "{{ .Content }}",
            "{{ else }}", before, "{{ .Content }}", after, "{{ end }}{{ end }}{{ end }}",
        ])  # fmt: skip


def find_frame(prompt: Callable[[Messages], str]) -> Frame | None:
    """The frame that gives just what `prompt` does, or None if its text depends on more than the roles."""
    if (pieces := _between(prompt, _TURNS[:3])) is None:
        return None
    opening, before_reply, after_reply, ending = pieces
    system = _between(prompt, [_SYSTEM, _TURNS[0]])
    frame = Frame(opening, (system[0], system[1]) if system else None, before_reply, after_reply, ending)
    chats = [_TURNS[:length] for length in (1, 3, 5)]
    chats += [[_SYSTEM, *chat] for chat in chats if system]
    return frame if all(frame.render(chat) == prompt(chat) for chat in chats) else None


def _between(prompt: Callable[[Messages], str], messages: Messages) -> list[str] | None:
    """The text before, between and after the messages. None if one is refused, left out or moved."""
    try:
        rest = prompt(messages)
    except UserError:
        return None
    pieces = []
    for message in messages:
        piece, found, rest = rest.partition(message["content"])
        if not found:
            return None
        pieces.append(piece)
    return [*pieces, rest]


def _literal(text: str) -> str:
    """`text` as it is, or as a Go string where the template's or the Modelfile's parser would act on it."""
    is_plain = text.replace("\n", "").isprintable() and not any(mark in text for mark in '{"')
    if is_plain:
        return text
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return '{{ "' + "".join(escaped) + '" }}'
