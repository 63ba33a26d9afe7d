"""One prompt's continuation while it grows: its random numbers, its turns, and what ends them."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.data.samples import Image
from crosstune.sampling.choice import Chooser, Draws, draw_noise

LEAD_TOKENS = 8
"""Decoded before a stop text's own, so that its first character and a space before it come out whole."""


@attrs.frozen(eq=False)
class Reply:
    text: str
    """Without the token or the text that stopped it."""
    token_ids: list[int]
    """With the token that stopped it."""
    logprobs: NDArray[Any]
    """One for each token, at the sampling temperature (1 when greedy), before any penalty or cutoff."""
    finish_reason: Literal["stop", "length"]
    prompt_ids: list[int] = attrs.field(factory=list, repr=False)
    """Those of the prompt as it was given, without any earlier turns."""
    response_ids: list[int] = attrs.field(factory=list)
    """In `Learner.converse`, what was added after it."""


@attrs.frozen
class Stops:
    ids: Collection[int]
    texts: Sequence[str]
    decode: Callable[[Sequence[int]], str]

    def has_text(self, ids: list[int], start: int) -> bool:
        """Whether the last token of the reply `ids[start:]` completes one of the texts."""
        # A token has at least one byte, so only the last few can hold a stop that is new.
        recent = self.decode(ids[-max(len(text.encode()) for text in self.texts) - LEAD_TOKENS :])
        return self._first(recent) is not None and self._first(self._whole(ids, start)) is not None

    def text(self, ids: list[int], start: int) -> str:
        whole = self._whole(ids[:-1] if ids[-1] in self.ids else ids, start)
        return whole[: self._first(whole)]

    def settled(self, text: str) -> str:
        """`text` without an end that may yet become a stop, or the rest of a character."""
        text = text.rstrip("\ufffd")
        begun = [n for stop in self.texts for n in range(1, len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)]

    def _whole(self, ids: list[int], start: int) -> str:
        # Decoding with the prompt keeps the spacing that a tokenizer drops at the start of a text.
        return self.decode(ids)[len(self.decode(ids[:start])) :]

    def _first(self, text: str) -> int | None:
        return min((text.index(each) for each in self.texts if each in text), default=None)


@attrs.define(eq=False, slots=False, kw_only=True)
class Rollout:
    """It has one turn, unless `has_turns`: then it waits after each for a response."""

    prompt: list[int]
    """With the key of each of its `images` for that one's tokens."""
    images: Sequence[Image] = ()
    index: int
    """Of its prompt."""
    number: int
    """Among its prompt's rollouts."""
    seed: int
    room: int
    """How many tokens may follow the prompt."""
    stops: Stops
    has_turns: bool = False

    added: list[int] = attrs.Factory(list)
    """All that follows the prompt."""
    turns: list[Reply] = attrs.Factory(list)
    status: Literal["sampling", "waiting", "done"] = "sampling"
    _logprobs: list[float] = attrs.Factory(list)
    """Of the turn in progress."""

    def add(self, token: int, logprob: float) -> None:
        self.added.append(token)
        self._logprobs.append(logprob)
        if token in self.stops.ids or (self.stops.texts and self.stops.has_text(*self._turn())):
            self._end_turn("stop")
        elif len(self.added) == self.room:
            self._end_turn("length")

    def respond(self, ids: list[int] | None) -> None:
        if ids is None or len(self.added) + len(ids) >= self.room:
            self._finish()
        else:
            self.turns[-1] = attrs.evolve(self.turns[-1], response_ids=ids)
            self.added += ids
            self.status = "sampling"

    def settled_text(self) -> str:
        """As much of the latest turn's text as can't change."""
        return self.stops.settled(self.stops.text(*self._turn())) if self._logprobs else self.turns[-1].text

    @cached_property
    def model_ids(self) -> list[int]:
        """The prompt, with the model's own id for the tokens of images."""
        return [self.images[0].token_id if i < 0 else i for i in self.prompt] if self.images else self.prompt

    @cached_property
    def generator(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.index, self.number])

    def _turn(self) -> tuple[list[int], int]:
        ids = self.model_ids + self.added
        return ids, len(ids) - len(self._logprobs)

    def _end_turn(self, reason: Literal["stop", "length"]) -> None:
        ids, start = self._turn()
        logprobs, self._logprobs = np.array(self._logprobs, np.float32), []
        self.turns.append(Reply(self.stops.text(ids, start), ids[start:], logprobs, reason, self.prompt))
        if self.has_turns and reason == "stop":
            self.status = "waiting"
        else:
            self._finish()

    def _finish(self) -> None:
        self.status = "done"
        vars(self).pop("generator", None)


def next_draws(rollouts: Sequence[Rollout], choose: Chooser, vocabulary: int) -> Draws:
    """Each rollout has its own random numbers, so none depends on the company that it runs in."""
    noise = seen = None
    if choose.temperature:
        noise = draw_noise([each.generator for each in rollouts], vocabulary)
    if choose.repetition_penalty != 1:
        seen = np.zeros((len(rollouts), vocabulary), bool)
        for row, each in zip(seen, rollouts, strict=True):
            row[each.model_ids + each.added] = True
    return Draws(noise, seen)
