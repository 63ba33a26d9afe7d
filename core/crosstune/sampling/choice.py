"""From logits to the next token. It is written once, in the array API, and runs on the engine's device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from crosstune.layout.batch import Array

BLOCK = 256
BISECTIONS = 24
"""Enough to tell apart two probabilities that differ by one part in a million."""

Largest = Callable[[Array, int], Array]
"""([T, V], k) -> [T, k], each row's largest values in descending order. The array API has no such call."""


class Draws(NamedTuple):
    """What differs between the T replies that are each about to get a token."""

    noise: Array | None
    """[T, blocks + BLOCK] See `draw_noise`. None when greedy."""
    seen: Array | None
    """[T, V] The tokens that each already has, those of its prompt too. None without a penalty."""

    def padded(self, rows: int) -> "Draws":
        return Draws(*(x if x is None else np.pad(x, ((0, rows - len(x)), (0, 0))) for x in self))


def draw_noise(generators: Sequence[np.random.Generator], vocabulary: int) -> Array:
    """A row from each. The largest product of weight and noise is a fair draw: this is exp(Gumbel noise)."""
    count = -(-vocabulary // BLOCK) + BLOCK
    times = np.array([each.standard_exponential(count) for each in generators]).reshape(-1, count)
    return (1 / times.clip(min=1e-30)).astype(np.float32)


@attrs.frozen(kw_only=True)
class Chooser:
    """The rules apply in transformers' order: penalty, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __call__(self, logits: Array, draws: Draws, xp: Any, largest: Largest) -> tuple[Array, Array]:
        """fp32 [T, V] -> tokens [T], and their log-probabilities at the temperature but before all else."""
        scores = self._scores(logits, xp)
        weights = favoured = xp.exp(scores)
        if draws.seen is not None:
            penalty = self.repetition_penalty
            logits = xp.where(draws.seen, xp.where(logits > 0, logits / penalty, logits * penalty), logits)
            favoured = xp.exp(self._scores(logits, xp))
        if draws.noise is None:
            tokens = xp.argmax(logits, axis=1)
        else:
            tokens = _drawn(self._filtered(favoured, xp, largest), draws.noise, xp)
        chosen = xp.take_along_axis(scores, tokens[:, None], axis=1)[:, 0]
        return tokens, chosen - xp.log(xp.sum(weights, axis=1))

    def _scores(self, logits: Array, xp: Any) -> Array:
        """The likeliest token's is 0, and so its weight is 1."""
        scores = logits - xp.max(logits, axis=1, keepdims=True)
        return scores if self.temperature in (0, 1) else scores / self.temperature

    def _filtered(self, weights: Array, xp: Any, largest: Largest) -> Array:
        candidates, cutoffs = weights, [xp.full_like(weights[:, :1], self.min_p)] if self.min_p else []
        if self.top_k and self.top_k < weights.shape[1]:
            candidates = largest(weights, self.top_k)
            cutoffs.append(candidates[:, -1:])
        if self.top_p < 1:
            cutoffs.append(_nucleus_cutoff(candidates, self.top_p, xp))
        return xp.where(weights >= xp.max(xp.stack(cutoffs), axis=0), weights, 0.0) if cutoffs else weights


def _nucleus_cutoff(weights: Array, share: float, xp: Any) -> Array:
    """[T, 1] The highest cutoff that keeps `share` of the weight. Bisection is far cheaper than a sort."""
    wanted = share * xp.sum(weights, axis=1, keepdims=True)
    low, high = xp.full_like(wanted, (1 - share) / weights.shape[1]), xp.ones_like(wanted)
    for _ in range(BISECTIONS):
        middle = xp.sqrt(low * high)
        enough = xp.sum(xp.where(weights >= middle, weights, 0.0), axis=1, keepdims=True) >= wanted
        low, high = xp.where(enough, middle, low), xp.where(enough, high, middle)
    return low


def _drawn(weights: Array, noise: Array, xp: Any) -> Array:
    """Gumbel-max in two levels: a block of the vocabulary, and then a token in it.

    Backends' logits differ in the last digits. That changes this draw only where the two best products
    nearly tie, whereas it would shift every later boundary of a cumulative distribution.
    """
    rows, vocabulary = weights.shape
    if missing := -vocabulary % BLOCK:
        weights = xp.concat([weights, xp.zeros_like(noise[:, :missing])], axis=1)
    blocks = xp.reshape(weights, (rows, -1, BLOCK))
    block = xp.argmax(xp.sum(blocks, axis=2) * noise[:, :-BLOCK], axis=1)
    inside = xp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
    return block * BLOCK + xp.argmax(inside * noise[:, -BLOCK:], axis=1)
