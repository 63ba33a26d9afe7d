"""A value that travels from a row to the loss."""

import math
from collections.abc import Mapping
from typing import Any

from crosstune import Example, Outputs, RowError, SFTTrainer, linear_loss, read_example


class WeightedSFTTrainer(SFTTrainer):
    """`sft`, with each row's loss scaled by its `weight` column. The mean is still over all targets."""

    def transform(self, row: Mapping[str, Any]) -> Example:
        given = row["weight"]
        try:
            weight = float(given)
        except (TypeError, ValueError):
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise RowError(f"`weight` must be a number, 0 or more, not {given!r}.")
        return read_example(row).with_values(weight=weight)

    @linear_loss
    def loss(self, outputs: Outputs, xp: Any) -> Any:
        return -outputs["weight"] * outputs.logprobs
