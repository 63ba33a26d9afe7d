"""The conformance checks for packers and collators. Neither needs a framework."""

import itertools
from collections.abc import Iterator
from typing import Any, get_args

import attrs
import numpy as np

from crosstune.config.components import build_component
from crosstune.data.feeds.packing import Ints, pack
from crosstune.data.samples import IGNORE, Sample, TokenSequence
from crosstune.errors import UserError
from crosstune.layout.batch import Batch, Unit
from crosstune.layout.build import Reading, build_batch
from crosstune.testing.bench import require


def check_packer(packer: Any) -> None:
    """Raise `AssertionError` unless a packer's rows hold every token once, fit, and are the same each time.

    `packer` is a callable, or is named as in a config.
    """
    rng = np.random.default_rng(0)
    for lengths, capacity in _length_cases(rng):
        case = f"On {len(lengths)} lengths that start {lengths[:8].tolist()}, with a capacity of {capacity}"
        splittable, built = rng.random(len(lengths)) < 0.5, build_component("packer", packer)
        try:
            packings = [pack(built, lengths, capacity, splittable) for _ in range(2)]
        except UserError as error:
            raise AssertionError(f"{case}: {error}") from error
        first, second = ([each.pieces(row) for row in range(len(each))] for each in packings)
        require(first == second, f"{case}: a second call gave other rows, so a run could not resume.")


def check_collator(collator: Any, *, backend: str | None = None) -> None:
    """Raise `AssertionError` unless a collator changes only a batch's shapes, and the same way each time.

    `collator` is a callable from `Batch` to `Batch`, or is named as in a config.
    """
    built, rng = build_component("collator", collator, backend), np.random.default_rng(0)
    for unit, share, count in itertools.product(get_args(Unit), (False, True), (1, 3, 20)):
        samples = [_sample(rng, members=2 if unit == "group" else 1) for _ in range(count)]
        batch = build_batch(samples, Reading(unit=unit), share=share)
        sharing = " with shared prefixes" if share else ""
        case = f"On {count} samples{sharing}, whose unit is the {unit}, the collator"
        first, second = (built(batch.map(np.copy)) for _ in range(2))
        require(isinstance(first, Batch), f"{case} returned a {type(first).__name__}, and not a Batch.")
        require(first.sizes == second.sizes, f"{case} gave the sizes {first.sizes}, then {second.sizes}.")
        if fault := _difference(first, batch):
            raise AssertionError(f"{case} {fault}. `Batch.padded` changes shapes and nothing else.")


def _length_cases(rng: np.random.Generator) -> Iterator[tuple[Ints, int]]:
    for lengths in ([1], [8], [9], [9, 3, 2], [4, 4, 4], [1] * 17, [8, 8], [5, 30, 3, 30], [7, 1, 7, 1, 2]):
        yield np.array(lengths, np.int64), 8
    for count, capacity in itertools.product((2, 30, 500), (1, 64, 2048)):
        yield np.ceil(rng.lognormal(3, 1, count)).astype(np.int64), capacity


def _sample(rng: np.random.Generator, members: int) -> Sample:
    prompt, sequences = np.r_[1, 2, rng.integers(3, 50, rng.integers(4))], []
    for _ in range(members):
        ids = np.r_[prompt, rng.integers(3, 50, rng.integers(1, 12))].astype(np.int32)
        labels = np.where(np.arange(len(ids)) < len(prompt), IGNORE, ids).astype(np.int32)
        sequences.append(TokenSequence(ids, labels, np.zeros_like(ids), {"token": rng.random(len(ids))}))
    return Sample(tuple(sequences), {"sample": rng.random(2)})


def _difference(found: Batch, given: Batch) -> str | None:
    """How `found` is anything but `given` with harmless padding after it."""
    arrays, originals = _arrays(found), _arrays(given)
    for name, original in originals.items():
        array = arrays.get(name)
        if not isinstance(array, np.ndarray) or array.dtype != original.dtype:
            return f"did not keep `{name}` a numpy array of {original.dtype}"
        if not np.array_equal(array[: len(original)], original):
            return f"changed `{name}`"
    for name, like in _arrays(given.padded(*found.sizes)).items():
        if arrays[name].shape != like.shape:
            return f"made `{name}` {arrays[name].shape}, where the other arrays need {like.shape}"

    extra = {name: arrays[name][len(original) :] for name, original in originals.items()}
    tokens, _, sequences = given.sizes
    if found.unit != given.unit or extra["target_weights"].any() or extra["unit_weights"].any():
        return "added padding that counts towards the loss"
    if np.any(extra["ends"] <= np.arange(tokens, found.sizes[0])) or np.any(extra["ends"] > found.sizes[0]):
        return "added a padding token whose `ends` is not past itself and within the batch"
    if np.any(extra["sequence_sources"] >= sequences):
        return "added an empty sequence, by whose length a loss may divide"
    if np.any(np.r_[extra["target_tokens"], extra["pool_tokens"]] >= found.sizes[0]):
        return "added padding that points past the last token"
    return None


def _arrays(batch: Batch) -> dict[str, Any]:
    fields = attrs.asdict(batch, recurse=False)
    del fields["unit"], fields["images"], fields["image_tokens"]
    for group in ("target_values", "unit_values"):
        fields |= {f"{group}[{name!r}]": array for name, array in fields.pop(group).items()}
    return fields
