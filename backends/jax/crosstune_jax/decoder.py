"""The passes of batched sampling, padded to a few shapes. Each is one program, and is donated the cache."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from crosstune.backend import PAGE, Chooser, DecoderSizes, Draws, Image, ImageTokens, Pass, Tensor, Visits
from crosstune_jax.collator import Buckets
from crosstune_jax.images import Encoded, Rows, at_tokens
from crosstune_jax.models.cached import PAGED, Cache
from crosstune_jax.programs import Programs
from crosstune_jax.sharding import REPLICAS
from crosstune_jax.step import Step
from crosstune_jax.weight import Values


class Shapes(NamedTuple):
    replies: tuple[int, ...]
    prefill_tokens: tuple[int, ...]
    chunk_visits: int
    chunk_scores: int
    """The most of each in one turn of attention's loop, for each head."""


CPU_SHAPES = Shapes((1, 8, 16, 32, 48, 64), (64, 256), 32, 2**12)
ACCELERATOR_SHAPES = Shapes((8, 64, 256), (256, 2048), 1024, 2**16)
OVERLONG = Buckets(per_doubling=2)
"""For a pass that goes on past the largest shape, to the end of an image."""


class JaxDecoder:
    """Implements `crosstune.backend.Decoder`."""

    def __init__(
        self, step: Step, programs: Programs, encode: Callable[[Values, Sequence[Image]], Encoded]
    ) -> None:
        state = step.state()
        self._step, self._programs, self._values = step, programs, state.trained | state.fixed
        self._shapes = CPU_SHAPES if step.platform == "cpu" else ACCELERATOR_SHAPES
        self._cache: Cache = {}
        self._encode, self._latest = encode, Rows()
        self.replicas = math.prod(step.mesh.shape[axis] for axis in REPLICAS)

    @property
    def sizes(self) -> DecoderSizes:
        model = self._step.model
        arrays = [
            (name in PAGED, len(layer.run) * like.size * like.dtype.itemsize)
            for layer in model.layers.runs
            for name, like in layer.cache(self._step.dtype).items()
        ]
        return DecoderSizes(
            vocabulary=model.architecture.text.vocab_size,
            token_bytes=sum(size for is_paged, size in arrays if is_paged),
            state_bytes=sum(size for is_paged, size in arrays if not is_paged),
            replies=self._shapes.replies[-1],
            prefill_tokens=self._shapes.prefill_tokens[-1],
        )

    def reserve(self, pages: int, states: int) -> None:
        self._cache, self._pages = {}, pages  # The old one is freed first.
        with self._programs.running():
            self._cache = self._programs.empty_cache(self.replicas, pages, states)

    def prefill(self, passes: Sequence[Pass], length: int = 1) -> None:
        self._extend(passes, length, decoding=False)

    def decode(
        self, passes: Sequence[Pass], draws: Sequence[Draws], choose: Chooser
    ) -> Sequence[tuple[Tensor, Tensor]]:
        logits = self._extend(passes, 1, decoding=True)
        with self._programs.running():
            stacked = self._stacked([each.padded(logits.shape[1]) for each in draws])
            return list(zip(*jax.device_get(self._programs.choose(choose, logits, stacked)), strict=True))

    def logits(self, step: Pass, length: int) -> Tensor:
        """[V] Decode one token of a sequence of `length`, on every replica."""
        logits = self._extend([step] * self.replicas, length, decoding=True)
        with self._programs.running():
            return np.array(self._programs.first_row(logits))

    def _extend(self, passes: Sequence[Pass], length: int, *, decoding: bool) -> jax.Array:
        longest = max(len(each.input_ids) for each in passes)
        buckets = self._shapes.replies if decoding else self._shapes.prefill_tokens
        tokens = next((size for size in buckets if size >= longest), OVERLONG.at_least(longest))
        by_shape = [self._chunked(each) for each in zip(*(step.visits for step in passes), strict=True)]
        counts, visits = zip(*by_shape, strict=True)
        padded = [
            step._replace(visits=()).padded(tokens, ())._replace(visits=own)
            for step, own in zip(self._alike(passes), zip(*visits, strict=True), strict=True)
        ]
        with self._programs.running():
            self._cache, logits = self._programs.extend(
                self._values,
                self._cache,
                self._stacked(padded),
                np.array(counts, np.int32),
                np.int32(length),
                decoding,
                self._features(passes, tokens),
            )
        return logits  # type: ignore[no-any-return]

    def _alike(self, passes: Sequence[Pass]) -> list[Pass]:
        """Without the images themselves, and all with `image_tokens` if the model would read any's."""
        has_axes = self._step.model.architecture.rope_sections is not None
        is_read = any(each.images or (has_axes and each.image_tokens) for each in passes)
        seen = (
            each.image_tokens or ImageTokens.of_text(each.position_ids) if is_read else None
            for each in passes
        )
        return [each._replace(images=(), image_tokens=own) for each, own in zip(passes, seen, strict=True)]

    def _features(self, passes: Sequence[Pass], tokens: int) -> jax.Array | None:
        """An image's tiles may take several passes in a row, so the latest features stay."""
        if not (images := [image for each in passes for image in each.images]):
            return None
        known = {image.key: self._latest[image.key] for image in images if image.key in self._latest}
        self._latest = known | self._encode(self._values, [i for i in images if i.key not in known]).own
        return self._programs.to_replicas(at_tokens(self._latest, passes, tokens))

    def _chunked(self, visits: Sequence[Visits]) -> tuple[int, list[Visits]]:
        """How many chunks are in use, and each replica's visits as a number that seldom changes."""
        width, depth = visits[0].queries.shape[1], visits[0].pages.shape[1]
        size = min(self._shapes.chunk_visits, max(1, self._shapes.chunk_scores // (width * depth * PAGE)))
        used, room = -(-max(len(each.queries) for each in visits) // size), -(-self._pages // size)
        while room < used:
            room *= 4
        return used, [
            Visits._make(array.reshape(room, size, -1) for array in each.padded(room * size))
            for each in visits
        ]

    def _stacked(self, each_replica: Sequence[Pass] | Sequence[Draws]) -> Pass | Draws:
        return jax.tree.map(lambda *each: self._programs.to_replicas(np.stack(each)), *each_replica)  # type: ignore[no-any-return]
