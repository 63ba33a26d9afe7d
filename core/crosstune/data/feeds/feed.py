"""What the loop is given: feeds of steps, and the reports on their sources."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import attrs
import numpy as np

from crosstune.data.samples import Sample, SourceRow, Step
from crosstune.data.stats.counts import SourceStats

logger = logging.getLogger(__name__)


class Feed(Protocol):
    steps_per_epoch: int | None
    """None for a stream, as are `sample_count`, `token_count` and `packing_fill`."""
    sample_count: int | None
    """In one epoch, so a sample counts as often as its weight repeats it."""
    token_count: int | None
    packing_fill: float | None
    """The share of the packed rows' room that holds tokens; None without packing."""
    fingerprint: str
    """A digest of the prepared samples; for a stream, of what identifies its sources."""
    reports: list[SourceStats]
    """One for each source. A stream's grow as it is read."""

    def steps(self, position: Mapping[str, Any] | None = None) -> Iterator[Step]:
        """The steps after the one with this `position`: endless for training, one pass for evaluation."""

    def samples(self) -> Iterator[Sample]:
        """Each sample once, in file order and unpacked."""


@attrs.frozen
class Data:
    train: Feed | None
    evaluation: dict[str, Feed]
    """By name. A set with no name is under `""`."""
    evaluation_rows: Mapping[str, Callable[[], Iterator[SourceRow]]] = attrs.field(factory=dict)
    """For each of those, reads again the rows that gave its samples."""

    @property
    def reports(self) -> list[SourceStats]:
        """Each report once: a held-out set shares those of the training data."""
        feeds = [*([self.train] if self.train else []), *self.evaluation.values()]
        return list({id(report): report for feed in feeds for report in feed.reports}.values())

    def log_reports(self) -> None:
        for report in self.reports:
            for line in report.summary():
                logger.info("%s", line)
            for line in report.warnings():
                logger.warning("%s", line)


def generator(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    """Random numbers that depend on these arguments alone, so that any part of a run can be made again."""
    return np.random.default_rng([seed, int.from_bytes(purpose.encode()), *numbers])
