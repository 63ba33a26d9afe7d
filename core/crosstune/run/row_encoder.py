"""Tokens for an online trainer that learns from replies which are in its rows."""

import logging
from collections.abc import Callable
from typing import cast

from crosstune.data.examples import Example, Row, Tokens
from crosstune.data.formats.rows import RowView
from crosstune.data.samples import SourceRow
from crosstune.data.stats.counts import SourceStats
from crosstune.data.tokens.encoder import Encoder
from crosstune.errors import UserError
from crosstune.run.learner import Learner
from crosstune.run.rollouts import Prompts

logger = logging.getLogger(__name__)


class RowEncoder:
    """Tokenises rows as a trainer with this `transform` would, if it were not online. It takes no images."""

    def __init__(self, learner: Learner, transform: Callable[[Row], Example]) -> None:
        own = learner.plan.encoder
        self._encoder = Encoder(
            own.tokenizer, own.options, transform, max_length=own.max_length, vocab_size=own.vocab_size
        )
        self._warned: set[str] = set()

    def encode(self, prompts: Prompts) -> list[Example]:
        """An example of `Tokens` for each prompt's row. A row that can't be used is an error."""
        examples = []
        for row, ids, place in zip(prompts.rows, prompts.token_ids, prompts.places, strict=True):
            if min(ids) < 0:
                raise UserError(f"{place} has an image, and this trainer learns from text alone.")
            view, report = cast(RowView, row), SourceStats(place)
            samples = self._encoder.encode([SourceRow(dict(view.data), 0, place, view.columns)], report)
            report.check()
            self._warn(report)
            sequences = (Tokens(each.input_ids, each.labels) for each in samples[0].sequences)
            examples.append(Example(*sequences, **samples[0].values))
        return examples

    def _warn(self, report: SourceStats) -> None:
        """Of the first row of each kind, and not at every step."""
        if not self._warned.issuperset(report.counts):
            self._warned.update(report.counts)
            for warning in report.warnings():
                logger.warning("%s Later rows like it get no warning.", warning)
