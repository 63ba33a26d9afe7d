"""Brings a row's sequences within `max_length`, and counts what that costs."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs
import numpy as np

from crosstune.data.samples import IGNORE, TokenSequence
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import SourceStats
from crosstune.data.tokens.options import EncodingOptions
from crosstune.data.tokens.sequences import FullSequence, encode_documents
from crosstune.errors import UserError

LongText = Literal["cut", "split", "keep"]
Group = tuple[TokenSequence, ...]
"""The sequences of one sample."""


@attrs.frozen
class Fitter:
    tokenizer: Any
    options: EncodingOptions
    max_length: int
    long_text: LongText

    def fit(
        self, members: list[FullSequence], place: str, report: SourceStats, *, text: bool, turns: bool
    ) -> list[Group]:
        """The samples that one row gives: one, none, or for a text that is split, several.

        `members` are one plain `text`, or the `turns` of one chat, or else a group that stays complete.
        """
        group = tuple([full.sequence for full in members])
        if not all(map(len, group)):
            report.count(counted.EMPTY, place)
            return []
        if not all(full.document or full.target_count for full in members):
            report.count(counted.NO_TARGET, place)
            return []
        longest = max(full.length for full in members)
        if text and self.long_text != "cut":
            if longest <= self.max_length or self.long_text == "keep":
                return [group]
            report.count(counted.SPLIT, place)
            return [(part,) for part in split(group[0], self.max_length) if part.target_count]
        report.longest = max(report.longest, longest)
        if longest <= self.max_length:
            return [group]

        if members[0].windows and self.options.overlong is None:
            report.count(counted.WINDOWED, place)
            return [members[0].windows]

        estimated = any(full.omitted.tokens for full in members)
        report.estimated |= estimated
        if self.options.overlong == "error":
            raise UserError(
                f"{place}: The row has {'about ' if estimated else ''}{longest:,} tokens, over"
                f" `max_length: {self.max_length}`. Raise that, or set `overlong` to truncate or drop."
            )
        kept: Group = ()
        if self.options.overlong == "drop":
            report.count(counted.DROPPED_LONG, place)
        elif kept := self._shorten_turns(members) if turns else self._shorten(members):
            report.count(counted.TRUNCATED, place)
            report.count(counted.TOKENS_CUT, place, sum(m.length for m in members) - sum(map(len, kept)))
        else:
            has_images = any(sequence.images for sequence in group)
            report.count(counted.DROPPED_IMAGE if has_images else counted.DROPPED_PROMPT, place)
        report.targets_lost += sum(m.target_count for m in members) - sum(s.target_count for s in kept)
        return [kept] if kept else []

    def _shorten_turns(self, members: list[FullSequence]) -> Group:
        """Cutting on the right keeps the turns that fit, or else the first. On the left it keeps them all."""
        side = self.options.truncation_side
        if side == "right":
            members = [full for full in members if len(full.sequence) <= self.max_length] or members[:1]
        cut = (truncate([full], self.max_length, side)[0] for full in members)
        return tuple(sequence for sequence in cut if sequence.target_count)

    def _shorten(self, members: list[FullSequence]) -> Group:
        """The members cut to fit; nothing if one that had targets would be left with none."""
        if members[0].windows is not None:
            return members[0].windows
        side, special = self.options.truncation_side, self.options.add_special_tokens
        documents = [full.document for full in members if full.document]
        others = [full for full in members if not full.document]
        for document in documents:
            if special and self.max_length <= self.tokenizer.num_special_tokens_to_add(bool(document.pair)):
                raise UserError(
                    f"`max_length: {self.max_length}` has room only for special tokens. Raise it."
                )
        encoded = encode_documents(
            self.tokenizer, documents, add_special_tokens=special, max_length=self.max_length, side=side
        )
        again, cut = iter(encoded), iter(truncate(others, self.max_length, side) if others else [])
        group = tuple(next(again).sequence if full.document else next(cut) for full in members)
        usable = all(full.document or each.target_count for full, each in zip(members, group, strict=True))
        return group if usable else ()


def split(sequence: TokenSequence, max_length: int) -> list[TokenSequence]:
    """Fragments that overlap by one token, so that every target is still predicted, and only once."""
    starts = range(0, len(sequence) - 1, max_length - 1)
    return [sequence.fragment(start, start + max_length) for start in starts]


def truncate(
    members: Sequence[FullSequence], max_length: int, side: Literal["left", "right"]
) -> list[TokenSequence]:
    """The sequences of one sample, cut so that they still start alike. Some may be left with no target."""
    start = 0
    if side == "left":
        start = max(0, max(len(full.sequence) for full in members) - max_length)
        if len(members) > 1:  # Only the shared prompt is cut. Its last token predicts the first target.
            start = min(start, *(int(np.argmax(full.sequence.labels != IGNORE)) - 1 for full in members))
    limit = start + max_length
    cut = []
    for full in members:
        fitting_ends = [end for end in full.reply_ends if start + 1 < end <= limit]
        stop = max(fitting_ends, default=limit) if len(full.sequence) > limit else limit
        # What is kept may speak of any image before it, so it goes too if one of those isn't whole.
        is_sound = all(
            start <= first and last <= stop for _, first, last in full.sequence.images if first < stop
        )
        cut.append(full.sequence.fragment(start, stop if is_sound else start))
    return cut
