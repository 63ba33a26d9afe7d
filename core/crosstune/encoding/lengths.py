"""Brings sequences within `max_length`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from crosstune.encoding.sequences import Whole
from crosstune.samples import IGNORE, TokenSequence


def split(sequence: TokenSequence, max_length: int) -> list[TokenSequence]:
    """Fragments that overlap by one token, so that every target is still predicted, and only once."""
    starts = range(0, len(sequence) - 1, max_length - 1)
    return [sequence.fragment(start, start + max_length) for start in starts]


def truncate(wholes: Sequence[Whole], max_length: int, side: Literal["left", "right"]) -> list[TokenSequence]:
    """The sequences of one sample, cut so that they still start alike. Some may be left with no target."""
    start = 0
    if side == "left":
        start = max(0, max(len(whole.sequence) for whole in wholes) - max_length)
        if len(wholes) > 1:  # Only the prompt is common to all, and its last token predicts the first target.
            start = min(start, *(int(np.argmax(whole.sequence.labels != IGNORE)) - 1 for whole in wholes))
    limit = start + max_length
    cut = []
    for whole in wholes:
        whole_replies = [end for end in whole.reply_ends if start + 1 < end <= limit]
        stop = max(whole_replies, default=limit) if len(whole.sequence) > limit else limit
        cut.append(whole.sequence.fragment(start, stop))
    return cut
