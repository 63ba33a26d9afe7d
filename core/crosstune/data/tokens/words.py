"""Tokenises words as one text, and puts each word's label on its first token."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from crosstune.data.examples import Words
from crosstune.data.samples import IGNORE, TokenSequence
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import Notes
from crosstune.data.tokens.options import EncodingOptions
from crosstune.data.tokens.sequences import FullSequence
from crosstune.data.tokens.tokenised import Affixes, Tokenised, find_affixes
from crosstune.errors import RowError, UserError


class _Word(NamedTuple):
    place: int
    """Among its row's words."""
    ids: list[int]
    labelled: int
    """Which of its tokens is the first that is more than the space before it."""


def check_words(content: Words) -> Words:
    for name, values in {"labels": content.labels, **content.word_values}.items():
        if np.shape(values)[:1] != (len(content.words),):
            raise RowError(
                f"`{name}` has shape {np.shape(values)}, but there are {len(content.words)} words."
            )
    return content


class WordLabeller:
    def __init__(self, tokenizer: Any, options: EncodingOptions, max_length: int) -> None:
        self._affixes = find_affixes(tokenizer) if options.add_special_tokens else Affixes([], [])
        self._room = max_length - len(self._affixes.opening) - len(self._affixes.closing)
        self._options = options
        unknown = tokenizer.unk_token_id
        self._stand_in = (tokenizer.pad_token_id or 0) if unknown is None else unknown

    def label(self, content: Words, tokens: Tokenised, notes: Notes) -> FullSequence:
        """`tokens` are those of `content.text`."""
        words = list(self._words(content.words, tokens, notes))
        whole = self._sequence(content, words)
        if sum(len(word.ids) for word in words) <= self._room:
            return FullSequence(whole)
        if self._room < 1:
            raise UserError("`max_length` has room only for special tokens. Raise it.")
        fitting = [self._within_room(word) for word in words]
        if self._options.overlong:
            runs = [self._kept_end(fitting)]
        else:
            runs = self._even_runs(fitting)
            if fitting != words:
                notes[counted.WORD_CUT] = []
        windows = (self._sequence(content, run) for run in runs)
        return FullSequence(whole, windows=tuple(each for each in windows if each.target_count))

    def _words(self, words: Sequence[str], tokens: Tokenised, notes: Notes) -> Iterator[_Word]:
        start = taken = 0
        for place, word in enumerate(words):
            first, stop = max(tokens.first_token(start), taken), tokens.stop_token(start + len(word))
            if word and first < stop:
                yield _Word(place, tokens.ids[taken:stop], first - taken)
                taken = stop
            else:
                notes.setdefault(counted.WORD_LOST, []).append(word)
                yield _Word(place, [self._stand_in], 0)
            start += len(word) + 1

    def _within_room(self, word: _Word) -> _Word:
        if len(word.ids) <= self._room:
            return word
        return _Word(word.place, word.ids[word.labelled :][: self._room], 0)

    def _kept_end(self, words: list[_Word]) -> list[_Word]:
        step = 1 if self._options.truncation_side == "right" else -1
        count = sum(size <= self._room for size in accumulate(len(word.ids) for word in words[::step]))
        return words[::step][:count][::step]

    def _even_runs(self, words: list[_Word]) -> list[list[_Word]]:
        """Of about one length, so that the last is not a word or two with no context."""
        total = sum(len(word.ids) for word in words)
        share = total / -(-total // self._room)
        runs: list[list[_Word]] = [[]]
        size = 0
        for word in words:
            if size >= share or size + len(word.ids) > self._room:
                runs.append([])
                size = 0
            runs[-1].append(word)
            size += len(word.ids)
        return runs

    def _sequence(self, content: Words, words: list[_Word]) -> TokenSequence:
        ids, firsts = list(self._affixes.opening), []
        for word in words:
            firsts.append(len(ids) + word.labelled)
            ids += word.ids
        ids += self._affixes.closing

        def on_tokens(of_words: Any, elsewhere: int) -> Any:
            values = np.asarray(of_words)
            spread = np.full((len(ids), *values.shape[1:]), elsewhere, values.dtype)
            spread[firsts] = values[[word.place for word in words]]
            return spread

        return TokenSequence(
            np.array(ids, np.int32),
            on_tokens(np.asarray(content.labels, np.int32), IGNORE),
            token_values={name: on_tokens(values, 0) for name, values in content.word_values.items()},
        )
