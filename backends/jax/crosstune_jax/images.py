"""Runs images through the tower and the projector, and their features' gradients back, from the host.

The replicas share out the pieces of all of a round's images, so one that several have is computed once, and
a replica with no image of its own runs the same programs as the others.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np

from crosstune import UserError
from crosstune.backend import Batch, Image, Pass, Tensor, Vision
from crosstune_jax.cluster import gather
from crosstune_jax.collator import Buckets
from crosstune_jax.models.vision.patches import Patches
from crosstune_jax.programs import Programs
from crosstune_jax.sharding import REPLICAS
from crosstune_jax.step import Step
from crosstune_jax.weight import Values

Rows = dict[int, Tensor]
"""Under each image's key, fp32 [its tokens, width]."""


class Slot(NamedTuple):
    """The rows of an image's features that one piece gives."""

    key: int
    rows: slice


class Group(NamedTuple):
    """Pieces that ran together, with what the backward pass starts from."""

    slots: list[Slot]
    start: Any
    seed: Tensor
    shape: tuple[int, ...]
    """Of their features, padding included."""


@attrs.frozen
class Encoded:
    own: Rows = attrs.Factory(dict)
    reference: Rows = attrs.Factory(dict)
    """With the adapter off, if that was asked for and differs."""
    groups: list[Group] = attrs.Factory(list)


class Images:
    """Its methods are collective, and are called under `Programs.running`."""

    def __init__(self, step: Step, programs: Programs, vision: Vision) -> None:
        model, encoder = step.model, step.model.image_encoder
        assert encoder is not None
        self._programs, self._vision, self._encoder = programs, vision, encoder
        self._width, self._replicas = model.architecture.width, math.prod(map(step.mesh.shape.get, REPLICAS))
        self._buckets = Buckets(math.lcm(128, encoder.projector.merged), 4)
        trained, adapter = model.trained(), model.saved() if model.origin.adapter else {}
        self._trained = [name for name, w in trained.items() if w.label.is_in(encoder.modules)]
        self._trains_tower = any(w.label.is_in(encoder.tower_modules) for w in trained.values())
        self._is_adapted = any(w.label.is_in(encoder.modules) for w in adapter.values())
        self._tower_is_adapted = any(w.label.is_in(encoder.tower_modules) for w in adapter.values())

    def encode(
        self, values: Values, images: Iterable[Image], *, seed: int | None = None, reference: bool = False
    ) -> Encoded:
        """`seed` is given in training. With `reference`, the features without the adapter are found too."""
        distinct, encoded = list({image.key: image for image in images}.values()), Encoded()
        reference = reference and self._is_adapted
        # A real key is negative, which leaves its opposite for the reference.
        tables = [(encoded.own, 1), (encoded.reference, -1)][: 2 if reference else 1]
        wanted = [(table, sign, image) for image in distinct for table, sign in tables]
        lacking = {image.key for image in distinct}
        if self._vision.frozen:
            for table, sign, image in wanted:
                if (kept := self._vision.kept.get(attrs.evolve(image, key=sign * image.key))) is not None:
                    table[image.key] = kept
            # One process's disk may have filled, and all must run the same programs.
            own = [image.key for table, _, image in wanted if image.key not in table]
            lacking = {key for keys in gather(own) for key in keys}

        new = [(table, sign, image) for table, sign, image in wanted if image.key in lacking]
        for table, _, image in new:
            table[image.key] = np.empty((image.tokens, self._width), np.float32)
        for index, (slots, patches) in enumerate(self._grouped(i for i in distinct if i.key in lacking)):
            trains = seed is not None and bool(self._trained)
            key = np.random.SeedSequence([(seed or 0) % 2**64, index]).generate_state(2) if trains else None
            self._run(values, slots, patches, key, encoded, reference)
        for table, sign, image in new if self._vision.frozen else ():
            self._vision.kept.put(attrs.evolve(image, key=sign * image.key), table[image.key])
        return encoded

    def pull(self, gradients: Values, values: Values, encoded: Encoded, d_features: Rows) -> Values:
        """`gradients`, which are donated, plus those that come from the gradient of each image's features."""
        own = {name: gradients[name] for name in self._trained}
        for slots, start, seed, shape in encoded.groups:
            cotangents = np.zeros(shape, np.float32)
            for piece, (key, rows) in zip(cotangents, slots, strict=False):
                piece[: rows.stop - rows.start] = d_features[key][rows]
            own = self._programs.pull(own, values, start, seed, self._programs.to_replicas(cotangents))
        return gradients | own

    def _run(
        self,
        values: Values,
        slots: list[Slot],
        patches: Patches,
        seed: Tensor | None,
        encoded: Encoded,
        reference: bool,
    ) -> None:
        programs = self._programs
        states = programs.tower(values, patches, seed if self._trains_tower else None, True)
        features = np.asarray(programs.project(values, states, seed, True))
        _store(encoded.own, slots, features)
        if seed is not None:
            encoded.groups.append(
                Group(slots, patches if self._trains_tower else states, seed, features.shape)
            )
        if reference:
            states = programs.tower(values, patches, None, False) if self._tower_is_adapted else states
            _store(encoded.reference, slots, np.asarray(programs.project(values, states, None, False)))

    def _grouped(self, images: Iterable[Image]) -> Iterator[tuple[list[Slot], Patches]]:
        """Pieces of one shape, one for each replica. Copies fill a group that has too few."""

        def stacked(members: list[tuple[Slot, Patches]]) -> tuple[list[Slot], Patches]:
            slots, pieces = map(list, zip(*members, strict=True))
            pieces += pieces[:1] * (self._replicas - len(pieces))
            return slots, jax.tree.map(lambda *each: self._programs.to_replicas(np.stack(each)), *pieces)

        waiting: dict[int, list[tuple[Slot, Patches]]] = {}
        for image in images:
            for slot, piece in self._pieces(image):
                waiting.setdefault(size := len(piece.real), []).append((slot, piece))
                if len(waiting[size]) == self._replicas:
                    yield stacked(waiting.pop(size))
        yield from map(stacked, waiting.values())

    def _pieces(self, image: Image) -> Iterator[tuple[Slot, Patches]]:
        pieces = self._encoder.pieces(self._vision.pixels(image))
        bounds = np.cumsum([0, *(self._encoder.projector.rows(len(piece.real)) for piece in pieces)]).tolist()
        if bounds[-1] != image.tokens:
            raise UserError(
                f"The processor gives an image {image.tokens} tokens, but the model gives it {bounds[-1]}. "
                "Use the processor that was made for this model."
            )
        for piece, start, stop in zip(pieces, bounds, bounds[1:], strict=False):
            padded = (
                piece.padded(self._buckets.at_least(len(piece.real))) if self._encoder.any_size else piece
            )
            yield Slot(image.key, slice(start, stop)), padded


def at_tokens(features: Rows, each_replica: Sequence[Batch | Pass], length: int) -> Tensor:
    """[R, length, width] Each token's row of the features. Text has zeros."""
    placed = np.zeros((len(each_replica), length, next(iter(features.values())).shape[1]), np.float32)
    for replica, each in enumerate(each_replica):
        if each.images and each.image_tokens:
            tokens = np.flatnonzero(each.image_tokens.rows >= 0)
            joined = np.concatenate([features[image.key] for image in each.images])
            placed[replica, tokens] = joined[each.image_tokens.rows[tokens]]
    return placed


def by_image(d_tokens: Tensor, batches: Sequence[Batch]) -> Rows:
    """The transpose of `at_tokens`: an image's gradient is the sum over all its uses."""
    summed: Rows = {}
    for own, batch in zip(d_tokens, batches, strict=True):
        if batch.image_tokens is None:
            continue
        tokens = np.flatnonzero(batch.image_tokens.rows >= 0)
        bounds = np.cumsum([0, *(image.tokens for image in batch.images)])
        joined = np.zeros((bounds[-1], own.shape[1]), np.float32)
        np.add.at(joined, batch.image_tokens.rows[tokens], own[tokens])
        for image, start, stop in zip(batch.images, bounds, bounds[1:], strict=False):
            summed[image.key] = summed.get(image.key, 0) + joined[start:stop]
    return summed


def _store(table: Rows, slots: Sequence[Slot], features: Tensor) -> None:
    for (key, rows), piece in zip(slots, features, strict=False):
        table[key][rows] = piece[: rows.stop - rows.start]
