"""Where the images of a batch go among its tokens, and what they do to positions and to attention."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstune.data.samples import Image

Array = Any


class ImageTokens(NamedTuple):
    """An entry for each token of a batch that has images. A model uses those that it has a use for."""

    rows: Array
    """[T] The row of the images' features, end to end, that replaces the token's embedding. -1 for text."""
    ahead: Array
    """[T] How many of the tokens that follow it are of the same image. In Gemma, it sees those too."""
    rope_positions: Array
    """[T, 3] Time, height and width, for multi-axis RoPE. Text has one position on all three."""

    def padded(self, tokens: int) -> "ImageTokens":
        extra = (0, tokens - len(self.rows))
        rows = np.pad(self.rows, extra, constant_values=-1)
        return ImageTokens(rows, np.pad(self.ahead, extra), np.pad(self.rope_positions, (extra, (0, 0))))

    @classmethod
    def of_text(cls, positions: Array) -> "ImageTokens":
        return cls(np.full_like(positions, -1), np.zeros_like(positions), np.stack([positions] * 3, -1))

    @classmethod
    def of_sequence(cls, keyed_ids: NDArray[Any], images: Mapping[int, Image]) -> "ImageTokens":
        """Here `rows` count from the start of each token's own image."""
        count = len(keyed_ids)
        rows, ahead, rope = cls.of_text(np.arange(count, dtype=np.int32))
        slots = np.flatnonzero(keyed_ids < 0)
        while len(slots):
            image = images[keyed_ids[slots[0]]]
            own, slots = slots[: image.tokens], slots[image.tokens :]
            rows[own] = np.arange(image.tokens)
            for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1):
                ahead[run] = run[-1] - run
            if image.grid:  # The text after it goes on from its longer side.
                rope[own] = rope[own[0]] + np.indices((1, *image.grid)).reshape(3, -1).T
                rope[own[-1] + 1 :] -= image.tokens - max(image.grid)
        return cls(rows, ahead, rope)

    def gathered(
        self, keyed_ids: NDArray[Any], images: Mapping[int, Image]
    ) -> tuple[Array, "ImageTokens", tuple[Image, ...]]:
        """From entries that `of_sequence` made: the model's own ids, the final `rows`, and their images."""
        ids, rows, first_row = keyed_ids.astype(np.int32), self.rows.copy(), 0
        distinct = tuple(images[key] for key in dict.fromkeys(keyed_ids[keyed_ids < 0].tolist()))
        for image in distinct:
            own = keyed_ids == image.key
            ids[own] = image.token_id
            rows[own] += first_row
            first_row += image.tokens
        return ids, self._replace(rows=rows), distinct
