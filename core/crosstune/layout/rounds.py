"""Lays out a step as rounds. In a round, every data-parallel replica runs one micro-batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import attrs
import numpy as np

from crosstune.config.schema import Options, option, options
from crosstune.data.samples import IGNORE, Sample, TokenSequence
from crosstune.layout.batch import Batch
from crosstune.layout.build import Reading, build_batch
from crosstune.layout.split import Members, split_plain, split_shared
from crosstune.layout.tree import distinct_tokens

Collator = Callable[[Batch], Batch]
"""Gives a micro-batch the shapes that an engine likes, with `Batch.padded`."""

WORTHWHILE_SAVING = 1.03
"""Attention over a tree needs masks, which cost about this much."""
WORTHWHILE_STRETCH = 1.1
"""The saving for which a micro-batch may take more memory than usual."""


@options
class LayoutOptions(Options):
    """Layout: speed and memory only"""

    micro_batch_tokens: Literal["auto"] | int = option(
        default="auto",
        help="Most tokens computed at once on a device. A longer sample runs alone.",
        at_least=1,
        alters_run=False,
    )
    share_prefixes: Literal["auto"] | bool = option(
        default="auto", help="Compute once a prefix that several sequences of a step share.", alters_run=False
    )
    sampling_memory_gb: Literal["auto"] | float = option(
        default="auto",
        help="For the keys, values and states of replies in progress, on each device.",
        above=0,
        alters_run=False,
        yields=True,
    )
    collator: object = option(
        default=None,
        help="A registered collator, by name or as {name, options}. Default: the backend's.",
        alters_run=False,  # One that sets targets changes the data's fingerprint.
    )


@attrs.frozen(eq=False)
class Round:
    """One micro-batch for each replica. A replica with nothing to do gets a weightless filler."""

    batches: list[Batch]
    samples: list[list[Sample]]
    """What each batch holds; empty for a filler."""


def total_weight(rounds: Iterable[Round]) -> float:
    """How many real units they have."""
    return sum(float(batch.unit_weights.sum(dtype=np.float64)) for each in rounds for batch in each.batches)


@attrs.frozen(kw_only=True)
class Layout:
    reading: Reading
    collator: Collator
    micro_batch_tokens: int
    stretch_tokens: int = 0
    worthwhile_stretch: float = WORTHWHILE_STRETCH
    replicas: int = 1
    share: Literal["auto"] | bool = False
    on_round: Callable[[Round], None] = lambda each: None
    """Is told of each round as soon as it is laid out."""

    def rounds(self, samples: Sequence[Sample]) -> list[Round]:
        # A packer may leave a fragment of one token, which has no target and needs no computing.
        counted = [sample for sample in samples if self.reading.unit_count(sample)]
        ordinary = [sample for sample in counted if not self.reading.is_long(sample)]
        share = self._shares(ordinary)
        parts = [([ordinary[index] for index in members], share) for members in self._split(ordinary, share)]
        parts += [([sample], False) for sample in counted if self.reading.is_long(sample)]
        built = [(self.collator(build_batch(part, self.reading, share=tree)), part) for part, tree in parts]
        # A round lasts as long as its largest batch, so batches of a size go together.
        built.sort(key=lambda pair: -pair[0].sizes[0])
        if idle := -len(built) % self.replicas if built else self.replicas:
            built += [(self._filler(counted or [_with_a_target(samples[0])]), [])] * idle
        groups = (built[start : start + self.replicas] for start in range(0, len(built), self.replicas))
        rounds = [Round([batch for batch, _ in each], [part for _, part in each]) for each in groups]
        for each in rounds:
            self.on_round(each)
        return rounds

    def idle_round(self, like: Sample) -> Round:
        """One that adds nothing to the loss or the gradient."""
        return Round([self._filler([like])] * self.replicas, [[]] * self.replicas)

    def _split(self, samples: Sequence[Sample], share: bool) -> list[Members]:
        if not samples:
            return []
        needed = [self.reading.needed_ids(sample) for sample in samples]
        usual = (split_shared if share else split_plain)(needed, self.micro_batch_tokens, self.replicas)
        if not share or self.stretch_tokens <= self.micro_batch_tokens:
            return usual

        def computed(parts: list[Members]) -> int:
            return sum(distinct_tokens([ids for index in part for ids in needed[index]]) for part in parts)

        stretched = split_shared(needed, self.stretch_tokens, self.replicas)
        return stretched if computed(usual) > self.worthwhile_stretch * computed(stretched) else usual

    def _shares(self, samples: Sequence[Sample]) -> bool:
        token_types = (sequence.token_type_ids for sample in samples for sequence in sample.sequences)
        if not self.share or any(types is not None and types.any() for types in token_types):
            return False
        return self.share is True or prefix_saving(samples, self.reading) >= WORTHWHILE_SAVING

    def _filler(self, samples: Sequence[Sample]) -> Batch:
        smallest = min(samples, key=lambda sample: sample.token_count)
        # As text, an image's tokens cost no pass through the tower.
        sequences = tuple(attrs.evolve(sequence, images=()) for sequence in smallest.sequences)
        batch = self.collator(build_batch([attrs.evolve(smallest, sequences=sequences)], self.reading))
        return attrs.evolve(batch, unit_weights=np.zeros_like(batch.unit_weights))


def _with_a_target(sample: Sample) -> Sample:
    token = sample.sequences[0].input_ids[0]
    sequence = TokenSequence(np.array([token, token], np.int32), np.array([IGNORE, token], np.int32))
    return attrs.evolve(sample, sequences=(sequence,))


def prefix_saving(samples: Sequence[Sample], reading: Reading) -> float:
    """Tokens to compute without sharing, over tokens to compute with it."""
    sequences = [ids for sample in samples for ids in reading.needed_ids(sample)]
    return sum(map(len, sequences)) / distinct_tokens(sequences) if sequences else 1.0
