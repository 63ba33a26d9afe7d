"""One forward pass over tokens of many sequences, with all that it reads and writes in the cache."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from crosstune.data.samples import Image
from crosstune.layout.batch import Array
from crosstune.layout.images import ImageTokens
from crosstune.sampling.spans import EMPTY, PAGE, SPARE, PromptImages, Span, page_count

ALONE, TOGETHER, PREFILL = (1, 1), (8, 1), (64, 4)
"""(Q, P) of visits: by a reply to its own pages, by replies to pages that they share, and by a prompt."""


class Visits(NamedTuple):
    """Attention, in N pieces of one shape. In each, Q tokens of the pass read P pages of one span.

    A token's visits cover each key that it may see exactly once, and its softmax runs over all of them.
    """

    queries: Array
    """[N, Q] Which tokens."""
    pages: Array
    """[N, P]"""
    query_positions: Array
    """[N, Q] -1 for padding, which sees nothing."""
    key_positions: Array
    """[N, P * PAGE] -1 where a page has no key."""
    ahead: Array
    """[N, Q] As in `ImageTokens`."""

    def sees(self, window: int | Array | None, whole_images: bool | Array = False) -> Array:
        """[N, Q, P * PAGE] With `whole_images`, a token of an image also sees the rest of it."""
        keys = self.key_positions[:, None]
        distances = self.query_positions[..., None] - keys
        seen = (keys >= 0) & ((distances >= 0) | (whole_images & (-distances <= self.ahead[..., None])))
        return seen if window is None else seen & (distances < window)

    def padded(self, count: int) -> "Visits":
        return Visits(*map(_padded, self, [count] * 5, (0, SPARE, -1, -1, 0)))


class Pass(NamedTuple):
    """T tokens of one replica. Each layer stores its keys and values for all of them, and then attends."""

    input_ids: Array
    """[T]"""
    position_ids: Array
    """[T]"""
    slots: Array
    """[T] Where each token's key and value go: its page times `PAGE`, plus its place in the page."""
    states_before: Array
    """[T] The recurrent state that each token reads. In a prefill, an earlier token may have written it."""
    states_after: Array
    """[T] The one that it writes. Neighbours that write the same one are of the same sequence."""
    visits: tuple[Visits, ...]
    image_tokens: ImageTokens | None = None
    """If any of its tokens is in an image, or follows one."""
    images: tuple[Image, ...] = ()
    """As in a `Batch`."""

    def padded(self, tokens: int, visits: Sequence[int]) -> "Pass":
        arrays = map(_padded, self[:5], [tokens] * 5, (0, 0, SPARE * PAGE, EMPTY, SPARE))
        seen = self.image_tokens and self.image_tokens.padded(tokens)
        return Pass._make([*arrays, tuple(map(Visits.padded, self.visits, visits)), seen, self.images])

    @classmethod
    def of_sequence(
        cls, ids: Sequence[int], stored: int, *, decoding: bool, images: Sequence[Image] = ()
    ) -> "Pass":
        """The tokens after the first `stored`, of a sequence that has the cache to itself, and 3 states.

        Each of the `images` is in `ids` by its key.
        """
        pages = list(range(SPARE + 1, SPARE + 1 + page_count(len(ids))))
        span = Span(list(ids), pages=pages, state=EMPTY + 1, stored=stored)
        span.images = PromptImages.of(ids, images)
        return take_pass({span: len(ids) - stored}, decoding=decoding)


def take_pass(counts: Mapping[Span, int], *, decoding: bool) -> Pass:
    """The next so many tokens of each span, which from now on count as stored. Parents come first."""
    tokens: list[tuple[int, ...]] = []
    readers: dict[Span, list[int]] = {}
    for span, count in counts.items():
        for each in span.lineage():
            readers.setdefault(each, []).extend(range(len(tokens), len(tokens) + count))
        state = span.state if span.stored else span.parent.state if span.parent else EMPTY
        for at in range(span.stored, span.stored + count):
            slot = span.pages[at // PAGE] * PAGE + at % PAGE
            tokens.append((span.ids[at], span.start + at, slot, state, span.state))
            state = span.state
        span.stored += count

    keyed_ids, *others = np.array(tokens, np.int64).reshape(-1, 5).T
    ids, positions, slots, before, after = (each.astype(np.int32) for each in (keyed_ids, *others))
    seen, images = ImageTokens.of_text(positions), tuple[Image, ...]()
    if known := {key: each for span in counts if span.images for key, each in span.images.by_key.items()}:
        for (span, count), stop in zip(counts.items(), accumulate(counts.values()), strict=True):
            own = slice(stop - count, stop)
            for whole, part in zip(seen, span.images.at(positions[own]) if span.images else (), strict=False):
                whole[own] = part
        ids, seen, images = seen.gathered(keyed_ids, known)

    by_shape = {PREFILL: readers}
    if decoding:
        by_shape = {ALONE: {}, TOGETHER: {}}
        for span, queries in readers.items():
            by_shape[ALONE if len(queries) == 1 else TOGETHER][span] = queries
    visits = tuple(_visits(each, positions, seen.ahead, *shape) for shape, each in by_shape.items())
    return Pass(ids, positions, slots, before, after, visits, seen if known else None, images)


def _visits(
    readers: Mapping[Span, list[int]], positions: Array, ahead: Array, width: int, depth: int
) -> Visits:
    last_seen = positions + ahead
    queries, pages, bounds = [], [], []
    for span, tokens in readers.items():
        for group in (tokens[at : at + width] for at in range(0, len(tokens), width)):
            visible = min(span.stored, max(last_seen[each] for each in group) + 1 - span.start)
            for first in range(0, page_count(visible), depth):
                queries.append((group + [-1] * width)[:width])
                pages.append((span.pages[first : first + depth] + [SPARE] * depth)[:depth])
                bounds.append((span.start + first * PAGE, span.start + visible))

    asking, read, limits = (
        np.array(rows, np.int32).reshape(-1, size)
        for rows, size in ((queries, width), (pages, depth), (bounds, 2))
    )
    keys = limits[:, :1] + np.arange(depth * PAGE, dtype=np.int32)
    return Visits(
        queries=asking.clip(min=0),
        pages=read,
        query_positions=np.where(asking < 0, -1, positions[asking]),
        key_positions=np.where(keys < limits[:, 1:], keys, -1),
        ahead=np.where(asking < 0, 0, ahead[asking]),
    )


def _padded(array: Array, rows: int, value: int) -> Array:
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), value, array.dtype)])
