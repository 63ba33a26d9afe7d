"""Makes the `Batch` of some samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.data.samples import IGNORE, Ids, Image, Sample, TokenSequence
from crosstune.errors import UserError
from crosstune.layout.batch import Batch, Unit
from crosstune.layout.images import ImageTokens
from crosstune.layout.tree import PrefixTree, build_tree


@attrs.frozen(kw_only=True)
class Reading:
    """How a model and a trainer read sequences, which decides what has to be computed."""

    unit: Unit = "target"
    causal: bool = True
    classifies: bool = False
    tags: bool = False
    """A target is read from its own token's output, and not from that of the token before."""
    pad_id: int | None = None
    """A decoder pools its last token that is not this one, as transformers does."""
    rope_threshold: int | None = None
    """Longer sequences have rotary frequencies that depend on their length."""

    def is_long(self, sample: Sample) -> bool:
        return self.rope_threshold is not None and any(len(s) > self.rope_threshold for s in sample.sequences)

    def pool_position(self, sequence: TokenSequence) -> int:
        if not (self.classifies and self.causal):
            return 0
        return int(np.flatnonzero(sequence.input_ids != self.pad_id).max(initial=0))

    def needed_ids(self, sample: Sample) -> list[Ids]:
        """Each sequence up to the last token whose output is used. What follows can't affect the loss."""
        if not self.causal or self.is_long(sample):
            return [sequence.keyed_ids for sequence in sample.sequences]
        return [sequence.keyed_ids[: self._needed_length(sequence)] for sequence in sample.sequences]

    def _needed_length(self, sequence: TokenSequence) -> int:
        if self.classifies:
            length = self.pool_position(sequence) + 1
        elif self.tags:
            length = int(np.flatnonzero(sequence.labels != IGNORE).max(initial=0)) + 1
        else:
            length = int(np.flatnonzero(sequence.labels != IGNORE).max(initial=1))
        return next((stop for _, start, stop in sequence.images if start < length < stop), length)

    def unit_count(self, sample: Sample) -> int:
        return {"target": sample.target_count, "sample": len(sample.sequences), "group": 1}[self.unit]


def build_batch(samples: Sequence[Sample], reading: Reading, *, share: bool = False) -> Batch:
    """Targets, sequences and units come in the order of `samples`, however the tokens are stored."""
    if reading.unit == "group" and len({len(sample.sequences) for sample in samples}) > 1:
        raise UserError(
            "A trainer whose unit is a group must give each example as many contents as the rest."
        )
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    tree = build_tree([ids for sample in samples for ids in reading.needed_ids(sample)], share=share)
    places = [np.flatnonzero(sequence.labels != IGNORE) for sequence in sequences]
    units = [reading.unit_count(sample) for sample in samples]

    token_type_ids = None
    if any(sequence.token_type_ids is not None for sequence in sequences):
        token_type_ids = np.zeros_like(tree.input_ids)
        for sequence, path in zip(sequences, tree.paths, strict=True):
            if sequence.token_type_ids is not None:
                token_type_ids[path] = sequence.token_type_ids[: len(path)]

    def at_targets(arrays: Sequence[NDArray[Any]], shift: int = 0) -> NDArray[Any]:
        return _narrow(np.concatenate([a[p - shift] for a, p in zip(arrays, places, strict=True)]))

    pools = [path[reading.pool_position(s)] for s, path in zip(sequences, tree.paths, strict=True)]
    input_ids, image_tokens, images = _with_images(tree, {i.key: i for s in samples for i in s.images})
    return Batch(
        unit=reading.unit,
        input_ids=input_ids,
        position_ids=tree.position_ids,
        ends=tree.ends,
        token_type_ids=token_type_ids,
        target_tokens=at_targets(tree.paths, shift=0 if reading.tags else 1),
        target_ids=at_targets([sequence.labels for sequence in sequences]),
        target_sequences=np.repeat(np.arange(len(sequences), dtype=np.int32), list(map(len, places))),
        target_weights=np.ones(sum(map(len, places)), np.float32),
        target_values={n: at_targets(a) for n, a in _by_name([s.token_values for s in sequences]).items()},
        pool_tokens=np.array(pools, np.int32),
        sequence_sources=np.arange(len(sequences), dtype=np.int32),
        unit_weights=np.ones(sum(units), np.float32),
        unit_values={
            name: _narrow(np.repeat(np.stack(arrays), units, axis=0))
            for name, arrays in _by_name([sample.values for sample in samples]).items()
        },
        images=images,
        image_tokens=image_tokens,
    )


def _with_images(
    tree: PrefixTree, images: Mapping[int, Image]
) -> tuple[Ids, ImageTokens | None, tuple[Image, ...]]:
    if not (images and (tree.input_ids < 0).any()):
        return tree.input_ids.astype(np.int32, copy=False), None, ()
    tokens = ImageTokens.of_text(tree.position_ids)
    for path in tree.paths:
        for whole, own in zip(tokens, ImageTokens.of_sequence(tree.input_ids[path], images), strict=True):
            whole[path] = own
    return tokens.gathered(tree.input_ids, images)


def _by_name(values: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, list[NDArray[Any]]]:
    names = sorted({name for each in values for name in each})
    if missing := [name for name in names if any(name not in each for each in values)]:
        raise UserError(f"Only some examples have the value {missing[0]!r}. Give it to all of them.")
    return {name: [each[name] for each in values] for name in names}


def _narrow(array: NDArray[Any]) -> NDArray[Any]:
    """32 bits, which is what every device has."""
    return array.astype({"f": np.float32, "i": np.int32, "u": np.int32}.get(array.dtype.kind, array.dtype))
