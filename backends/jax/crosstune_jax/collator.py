"""Fixed shapes. One number, the bucket, decides all of a batch's, so each bucket compiles once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np

from crosstune import UserError
from crosstune.backend import Batch, ImageTokens

_NOT_ARRAYS = ["unit", "images"]
jax.tree_util.register_dataclass(
    Batch, [field.name for field in attrs.fields(Batch) if field.name not in _NOT_ARRAYS], _NOT_ARRAYS
)


@attrs.frozen
class Buckets:
    """Pads a batch to the smallest bucket that holds it."""

    smallest: int = 128
    """Every bucket is a multiple of this many tokens."""
    per_doubling: int = 8
    """Buckets between one power of two and the next. More waste less, and compile more."""

    def __attrs_post_init__(self) -> None:
        if min(self.smallest, self.per_doubling) < 1:
            raise UserError(f"The collator's `smallest` and `per_doubling` must be at least 1, not {self}.")

    def __call__(self, batch: Batch) -> Batch:
        tokens, targets, sequences = batch.sizes
        bucket = next(
            size
            for size in self._sizes()
            if size >= tokens and _targets(size) >= targets and _sequences(size) >= sequences
        )
        return batch.padded(bucket, _targets(bucket), _sequences(bucket))

    def at_most(self, tokens: int) -> int:
        return max(itertools.takewhile(lambda size: size <= tokens, self._sizes()), default=self.smallest)

    def at_least(self, tokens: int) -> int:
        return next(size for size in self._sizes() if size >= tokens)

    def _sizes(self) -> Iterator[int]:
        size = self.smallest
        while True:
            yield size
            stride = 2 ** (size.bit_length() - 1) // self.per_doubling
            size += max(stride // self.smallest, 1) * self.smallest


def _targets(bucket: int) -> int:
    """Room to spare is free, since the head stops at the last real target. A tree can have more than T."""
    return 2 * bucket


def _sequences(bucket: int) -> int:
    return max(min(bucket, 256), bucket // 8)


def stack(batches: Sequence[Batch], multiple: int) -> Batch:
    """A round as one batch with a leading axis R, in the shape of its largest member. Images stay behind."""
    tokens, targets, sequences = np.max([batch.sizes for batch in batches], axis=0).tolist()
    padded = [batch.padded(-(-tokens // multiple) * multiple, targets, sequences) for batch in batches]
    if any(batch.token_type_ids is not None for batch in padded):
        padded = [attrs.evolve(batch, token_type_ids=_types(batch)) for batch in padded]
    if any(batch.image_tokens for batch in padded):
        padded = [attrs.evolve(batch, images=(), image_tokens=_image_tokens(batch)) for batch in padded]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *padded)  # type: ignore[no-any-return]


def _image_tokens(batch: Batch) -> ImageTokens:
    return batch.image_tokens or ImageTokens.of_text(batch.position_ids)


def _types(batch: Batch) -> Any:
    return np.zeros_like(batch.input_ids) if batch.token_type_ids is None else batch.token_type_ids
