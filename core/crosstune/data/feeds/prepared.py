"""A feed over tokenised stores. Any step follows from its number, so resuming is a seek."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import xxhash

from crosstune.data.cache.store import TokenStore
from crosstune.data.feeds.batching import Batching, count_cuts, cuts, piece
from crosstune.data.feeds.feed import generator
from crosstune.data.feeds.packing import Ints
from crosstune.data.samples import Sample, Step
from crosstune.data.sources.limits import MAX_REPEATED_SAMPLES, MAX_REPEATS
from crosstune.data.stats.counts import SourceStats
from crosstune.errors import UserError


@attrs.frozen(eq=False)
class SourceSamples:
    """The samples that one source gives to a feed."""

    store: TokenStore
    report: SourceStats
    items: Ints  # [samples], ascending places in the store
    weight: float = 1.0


class PreparedFeed:
    steps_per_epoch: int | None
    sample_count: int | None
    token_count: int | None
    packing_fill: float | None

    def __init__(self, parts: Sequence[SourceSamples], batching: Batching, *, endless: bool) -> None:
        self._batching, self._endless = batching, endless
        self._stores = [part.store for part in parts]
        self.reports = [part.report for part in parts]

        taken = [_weighted(part, batching.seed, number) for number, part in enumerate(parts)]
        items = [np.unique(chosen, return_inverse=True) for chosen in taken]
        firsts = np.cumsum([0, *(len(distinct) for distinct, _ in items)])
        self._firsts = firsts  # [sources + 1], the `Sample.index` at which each source starts
        self._items = np.concatenate([distinct for distinct, _ in items])  # [samples]
        self._epoch = np.concatenate([firsts[n] + inverse for n, (_, inverse) in enumerate(items)])

        def column(name: str) -> Any:
            return np.concatenate([part.store.index[name][t] for part, t in zip(parts, taken, strict=True)])

        lengths = column("tokens").astype(np.int64)
        self._rows = batching.rows(lengths, column("splittable"), generator(batching.seed, "packing"))
        for place, starts in cuts(self._rows):
            sample = self._sample(int(self._epoch[place]))
            count_cuts(sample, starts, self.reports[sample.source])

        self.steps_per_epoch = -(-len(self._rows) // batching.batch_size)
        self.sample_count, self.token_count = len(lengths), int(lengths.sum())
        self.packing_fill = self._rows.fill(batching.max_length) if batching.packer is not None else None
        self.fingerprint = xxhash.xxh3_128_hexdigest(column("digest").tobytes())

    def samples(self) -> Iterator[Sample]:
        return map(self._sample, range(len(self._items)))

    def row_indices(self) -> list[set[int]]:
        """For each source, the `SourceRow.index` of the rows that have a sample here."""
        items = np.split(self._items, self._firsts[1:-1])
        return [set(store.index["row"][own].tolist()) for store, own in zip(self._stores, items, strict=True)]

    def steps(self, position: Mapping[str, Any] | None = None) -> Iterator[Step]:
        first_epoch, start = (position["epoch"], position["offset"]) if position else (0, 0)
        size, rows = self._batching.batch_size, len(self._rows)
        for epoch in itertools.count(first_epoch) if self._endless else range(first_epoch, 1):
            order = self._batching.order(rows, generator(self._batching.seed, "order", epoch))
            for at in range(start, rows, size):
                samples = [
                    piece(self._sample(int(self._epoch[place])), first, last)
                    for row in order[at : at + size]
                    for place, first, last in self._rows.pieces(row)
                ]
                ends = at + size >= rows
                after = {"epoch": epoch + 1, "offset": 0} if ends else {"epoch": epoch, "offset": at + size}
                yield Step(samples, epoch, ends, after)
            start = 0

    def _sample(self, index: int) -> Sample:
        source = int(self._firsts.searchsorted(index, "right")) - 1
        return self._stores[source].sample(self._items[index], source=source, index=index)


def _weighted(part: SourceSamples, seed: int, source: int) -> Ints:
    """The items of one epoch: all of them for each whole unit of weight, then a share for the rest."""
    times, share = divmod(part.weight, 1)
    count = len(part.items)
    if times > MAX_REPEATS and times * count > MAX_REPEATED_SAMPLES:
        raise UserError(
            f"`weight: {part.weight:g}` repeats the {count:,} samples of {part.report.name} to over "
            f"{MAX_REPEATED_SAMPLES:,} an epoch, which is the limit. Lower it, or set `streaming: true`."
        )
    extra = max(round(share * count), 0 if times else min(count, 1))
    if not times and extra < count:
        part.report.count("samples left out by `weight`", part.report.name, count - extra)
    chosen = np.sort(generator(seed, "weight", source).choice(part.items, extra, replace=False))
    return np.concatenate([np.tile(part.items, int(times)), chosen])
