"""Language modelling on plain text, often from scratch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune.trainers.sft import SFTTrainer


class LMTrainer(SFTTrainer):
    """Like `sft`, but long text is split and never lost, and perplexity is reported."""

    splits_long_text = True

    def summarize(self, means: Mapping[str, NDArray[Any]]) -> Mapping[str, Any]:
        with np.errstate(over="ignore"):
            return {**super().summarize(means), "perplexity": np.exp(means["loss"])}
