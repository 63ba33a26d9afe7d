"""All that a run needs of a trainer, as values and functions. Nothing below `trainers/` has the trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from crosstune.backend.engine import Tensor
from crosstune.backend.objective import Objective
from crosstune.data.examples import Example, Row
from crosstune.data.samples import Sample
from crosstune.layout.batch import Unit
from crosstune.run.options import TrainerConfig
from crosstune.run.rollouts import Online


@attrs.frozen(kw_only=True, eq=False)
class Recipe:
    """`Trainer` documents each of these."""

    transform: Callable[[Row], Example | None]
    formatting_func: Callable[[Any], Any] | None
    data_collator: Callable[[Any], Any] | None
    splits_long_text: bool
    stratify: str | None
    online: Online | None

    unit: Unit
    objective: Objective
    needs_reference: bool
    frozen_models: Mapping[str, str]
    adapt_model: Callable[[Any], None] | None
    summarize: Callable[[Mapping[str, Tensor]], Mapping[str, Any]]
    score_predictions: Callable[[Sequence[Sample], Sequence[Tensor]], Mapping[str, float]] | None
    """Further metrics of an evaluation set, from all its samples and a classifier's logits for each."""

    hooks: Mapping[str, Callable[..., object]]
    """The trainer's own run events, by name."""
    callbacks: Sequence[Any]
    python_only: Mapping[str, Any]
    """Markers for `run.yaml`, in place of what was given in Python and has no name."""


Configure = Callable[[TrainerConfig, Iterator[Row], Any], tuple[TrainerConfig, Recipe]]
"""(config with its defaults, the training rows, the model's config) -> the trainer's config and recipe."""
