"""What `crosstune predict` does with a token classifier."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune import Example, RowError, UserError, Words
from crosstune_tag.rows import WORD_COLUMNS, read_words
from crosstune_tag.trainer import TagConfig, TagTrainer


class TagPredictor(TagTrainer):
    def configure(self, rows: Iterator[Mapping[str, Any]], model_config: Any) -> TagConfig:
        if self.config.overlong == "truncate":
            raise UserError("`predict` tags every word, and reads a long row in windows. Remove `overlong`.")
        return super().configure(rows, model_config)

    def transform(self, row: Mapping[str, Any]) -> Example | None:
        words = _words(row)
        return Example(Words(words, np.zeros(len(words), int))) if words else None

    def fingerprint_parts(self) -> list[Any]:
        return []

    def prediction(self, row: Mapping[str, Any], logits: NDArray[Any] | None) -> dict[str, Any]:
        """`logits` are [words, tags], or None for a row that has no words."""
        names, words = self.config.label_names, _words(row)
        logits = np.empty((0, len(names))) if logits is None else logits.astype(np.float64)
        best = logits.argmax(axis=1)
        scores = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        line = {"tokens": words, "tags": [names[tag] for tag in best], "scores": scores.round(6).tolist()}
        return line | ({"entities": self._entities(words, best)} if self._scheme.marks_entities else {})

    def _entities(self, words: list[str], tags: NDArray[Any]) -> list[dict[str, Any]]:
        spans = self._scheme.spans(tags, np.arange(len(tags)) == 0, np)
        found = zip(np.flatnonzero(spans.counted).tolist(), spans.stop[spans.counted].tolist(), strict=True)
        return [
            {
                "type": self._scheme.kinds[spans.kind[start]],
                "text": " ".join(words[start:stop]),
                "start": start,
                "end": stop,
            }
            for start, stop in found
        ]


def _words(row: Mapping[str, Any]) -> list[str]:
    if not row:
        return []
    if "text" not in row or any(name in row for name in WORD_COLUMNS):
        return read_words(row)
    if not isinstance(text := row["text"], str | None):
        raise RowError(f"`text` must be text, not {text!r}.")
    return [word for piece in (text or "").split() for word in _split_punctuation(piece)]


def _split_punctuation(piece: str) -> list[str]:
    """Each mark at either end is a word of its own: `(Oslo),` is four, and `e-mail` is one."""
    inner = [at for at, character in enumerate(piece) if not unicodedata.category(character).startswith("P")]
    if not inner:
        return [piece]
    return [*piece[: inner[0]], piece[inner[0] : inner[-1] + 1], *piece[inner[-1] + 1 :]]
