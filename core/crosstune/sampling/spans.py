"""The cache, as the host sees it: a tree of spans, each of which is computed once and stored once."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from crosstune.data.samples import Image
from crosstune.layout.images import Array, ImageTokens

PAGE = 32
"""The cache holds keys and values in pages of this many tokens."""
SHORTEST_SHARED = 16
"""A shorter prefix is repeated, since it would leave most of a page empty."""

SPARE = 0
"""The page, and the recurrent state, to which padding is written."""
EMPTY = 1
"""The recurrent state before any token. It is never written."""


@attrs.frozen(eq=False)
class PromptImages:
    """The images of a prompt, whose ids have their keys."""

    by_key: dict[int, Image]
    tokens: ImageTokens
    """Of the prompt, and of one token of text after it."""

    @classmethod
    def of(cls, ids: Sequence[int], images: Sequence[Image]) -> "PromptImages | None":
        by_key = {image.key: image for image in images}
        return cls(by_key, ImageTokens.of_sequence(np.array([*ids, 0], np.int64), by_key)) if images else None

    def at(self, positions: Array) -> ImageTokens:
        """They may be past the prompt's end."""
        inside = np.minimum(positions, len(self.tokens.rows) - 1)
        rows, ahead, rope = (each[inside] for each in self.tokens)
        return ImageTokens(rows, ahead, rope + (positions - inside)[:, None])


@attrs.define(eq=False)
class Span:
    """Tokens that follow those of `parent`: a part of some prompts, or one reply."""

    ids: list[int]
    parent: "Span | None" = None
    start: int = attrs.field(init=False)
    """The position of its first token."""
    readers: int = 0
    """Unfinished replies that attend to it."""
    pages: list[int] = attrs.Factory(list)
    """Empty unless it is in the cache."""
    state: int = EMPTY
    """Which recurrent state is that after its stored tokens."""
    stored: int = 0
    """How many of its tokens have been through the model."""
    images: PromptImages | None = None
    """Those of any prompt that reads it."""

    def __attrs_post_init__(self) -> None:
        self.start = self.parent.start + len(self.parent.ids) if self.parent else 0

    def to_end_of_image(self, count: int) -> int:
        """`count` of its next tokens, and any more that are of the last one's image: those may see ahead."""
        last = np.array([self.start + self.stored + count - 1])
        return count + (int(self.images.at(last).ahead[0]) if self.images else 0)

    def lineage(self) -> list["Span"]:
        """From the root down to this one."""
        spans = [self]
        while parent := spans[-1].parent:
            spans.append(parent)
        return spans[::-1]


def page_count(tokens: int) -> int:
    return -(-tokens // PAGE)


def prefix_tree(prompts: Sequence[list[int]]) -> Iterator[tuple[int, Span | None]]:
    """Each prompt's index and last span, depth first, so that those that share a span come together."""
    stack: list[tuple[Span | None, list[int]]] = [(None, list(range(len(prompts))))]
    while stack:
        parent, members = stack.pop()
        done = parent.start + len(parent.ids) if parent else 0
        branches: dict[tuple[int, ...], list[int]] = {}
        for index in members:
            branches.setdefault(tuple(prompts[index][done : done + SHORTEST_SHARED]), []).append(index)
        yield from ((index, parent) for index in branches.pop((), ()))
        for branch in reversed(branches.values()):
            stack.append((Span(_common_prefix([prompts[index][done:] for index in branch]), parent), branch))


def _common_prefix(sequences: list[list[int]]) -> list[int]:
    first, last = min(sequences), max(sequences)
    return first[: next((i for i, token in enumerate(first) if token != last[i]), len(first))]


class Pool:
    """The pages and recurrent states of one replica's cache, which it lends to spans."""

    def __init__(self, pages: int, states: int) -> None:
        self._pages, self._states = list(range(pages - 1, SPARE, -1)), list(range(states - 1, EMPTY, -1))
        self._spans: set[Span] = set()

    def lend(self, tokens: dict[Span, int]) -> bool:
        """Give every one of these spans room for so many tokens, or else none of them."""
        missing = {span: max(0, page_count(count) - len(span.pages)) for span, count in tokens.items()}
        new = [span for span in tokens if span not in self._spans]
        if sum(missing.values()) > len(self._pages) or len(new) > len(self._states):
            return False
        for span in new:
            span.state = self._states.pop()
        for span, count in missing.items():
            span.pages += [self._pages.pop() for _ in range(count)]
        self._spans.update(new)
        return True

    def take_back(self, span: Span) -> None:
        if span in self._spans:
            self._spans.remove(span)
            self._pages += reversed(span.pages)
            self._states.append(span.state)
            span.pages, span.state, span.stored = [], EMPTY, 0

    def clear(self) -> None:
        for span in sorted(self._spans, key=lambda span: span.state):  # The same order in every process.
            self.take_back(span)
