"""From the config to the feeds of a run."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import chain, zip_longest

import attrs
import numpy as np

from crosstune.config.components import build_component
from crosstune.data.cache.lookup import cached_samples
from crosstune.data.feeds.batching import Batching
from crosstune.data.feeds.feed import Data, Feed
from crosstune.data.feeds.held_out import hold_out
from crosstune.data.feeds.options import DEFAULT_BATCH_SIZE, FeedOptions
from crosstune.data.feeds.packing import splits_text
from crosstune.data.feeds.prepared import PreparedFeed, SourceSamples
from crosstune.data.feeds.stream import StreamFeed
from crosstune.data.samples import SourceRow
from crosstune.data.sources.entries import held_out_fraction, parse_entries, parse_evaluation_sets
from crosstune.data.sources.source import Source, open_sources
from crosstune.data.tokens.encoder import Encoder
from crosstune.errors import UserError

logger = logging.getLogger(__name__)


def training_rows(options: FeedOptions) -> Iterator[SourceRow]:
    """One pass over `dataset`, with its transforms applied.

    The entries of a stream take turns, so that a reader who stops early has seen some of each.
    """
    passes = [source.rows() for source in _training_sources(options)]
    groups = zip_longest(*passes) if options.streaming else passes
    yield from (row for row in chain.from_iterable(groups) if row is not None)


def packer_splits(options: FeedOptions, backend: str | None = None) -> bool:
    """Whether long plain text is to be left whole, for the packer to cut."""
    return options.packing and splits_text(build_component("packer", options.packing_strategy, backend))


def open_feeds(
    options: FeedOptions,
    encoder: Encoder,
    stratify: str | None = None,
    backend: str | None = None,
    *,
    resuming: bool = False,
    batch_sizes: tuple[int, int] | None = None,
) -> Data:
    """Open, tokenise and check the data. Of a stream, that is its first window, or nothing if `resuming`.

    `stratify` is the key of `Sample.values` whose classes each give the same share to a held-out set.
    `batch_sizes` are for training and for evaluation, where those aren't the config's.
    """
    size, evaluation_size = batch_sizes or (options.batch_size or DEFAULT_BATCH_SIZE,) * 2
    packer = build_component("packer", options.packing_strategy, backend)
    if options.packing_strategy != "bfd" and not (options.packing or options.eval_packing):
        logger.warning("`packing_strategy` has no effect without `packing: true`.")
    training = Batching(
        size,
        encoder.max_length,
        packer if options.packing else None,
        long_text_kept=packer_splits(options, backend),
        seed=options.seed,
        shuffle=options.shuffle,
    )
    pack_evaluation = options.packing if options.eval_packing is None else options.eval_packing
    evaluating = attrs.evolve(
        training, batch_size=evaluation_size, packer=packer if pack_evaluation else None, shuffle=False
    )

    # Every source is found before any is tokenised, so that a mistyped path shows at once.
    fraction = held_out_fraction(options.eval_dataset)
    sources = _training_sources(options)
    evaluation_sources = {
        name: open_sources(entries, options, f"eval_dataset {name}".strip(), evaluation=True)
        for name, entries in parse_evaluation_sets(options.eval_dataset).items()
    }
    if fraction and (options.streaming or not sources):
        raise UserError(
            f"`eval_dataset: {fraction}` holds out a share of `dataset`, which "
            f"{'a stream never has whole' if sources else 'is not set'}. Name a file to evaluate on."
        )

    train: Feed | None = None
    evaluation_parts: dict[str, list[SourceSamples]] = {}
    if sources and options.streaming:
        train = StreamFeed(sources, encoder, training)
        if not resuming:
            train.start()
    elif sources:
        for source in sources:
            if source.origin.size is None and source.entry.max_rows is None:
                logger.info("Reading %s to its end first. `streaming: true` starts at once.", source.name)
        parts = [_part(source, encoder) for source in sources]
        if fraction:
            masks = hold_out([part.store for part in parts], fraction, options.seed, stratify)
            sides = list(zip(parts, masks, strict=True))
            evaluation_parts[""] = [attrs.evolve(p, items=p.items[held], weight=1) for p, held in sides]
            parts = [attrs.evolve(part, items=part.items[~held]) for part, held in sides]
        train = PreparedFeed(parts, training, endless=True)
    for name, named_sources in evaluation_sources.items():
        evaluation_parts[name] = [_part(source, encoder) for source in named_sources]
    feeds = {name: PreparedFeed(each, evaluating, endless=False) for name, each in evaluation_parts.items()}
    rows = {name: partial(_rows_of, feeds[name], each) for name, each in evaluation_sources.items()}
    if fraction and isinstance(train, PreparedFeed):
        rows[""] = partial(_rows_of, feeds[""], sources, train)
    return Data(train, dict(feeds), rows)


def _rows_of(
    feed: PreparedFeed, sources: list[Source], rest: PreparedFeed | None = None
) -> Iterator[SourceRow]:
    """The rows behind a feed, but for any that a transform made into several, with one in `rest`."""
    wanted = feed.row_indices()
    if rest:
        wanted = [own - other for own, other in zip(wanted, rest.row_indices(), strict=True)]
    for source, indices in zip(sources, wanted, strict=True):
        yield from (row for row in source.rows() if row.index in indices)


def _training_sources(options: FeedOptions) -> list[Source]:
    entries = parse_entries(options.dataset)
    return open_sources(entries, options, "dataset", evaluation=False, streaming=options.streaming)


def _part(source: Source, encoder: Encoder) -> SourceSamples:
    store, report = cached_samples(source, encoder)
    report.check()
    return SourceSamples(store, report, np.arange(len(store)), source.entry.weight)
