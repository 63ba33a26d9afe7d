"""transformers' `compute_metrics`, for a classifier."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstune.errors import UserError


class EvalPrediction(NamedTuple):
    predictions: NDArray[Any]
    """[rows, classes]"""
    label_ids: NDArray[Any]
    """[rows], or [rows, classes] where each class has a value."""


def scorer(
    compute_metrics: Callable[[Any], Mapping[str, float]] | None, head: str, unit: str
) -> Callable[[Sequence[Any], Sequence[NDArray[Any]]], dict[str, float]] | None:
    """`compute_metrics` as a function of an evaluation set's samples and their logits."""
    if compute_metrics is None:
        return None
    if (head, unit) != ("classes", "sample"):
        raise UserError(
            "`compute_metrics` is for `trainer: classify`: no other trainer keeps its logits. Return metrics "
            "from `loss` (`score_logits` sees the logits), add them in an `on_evaluation` hook, or score "
            "replies with `eval_reward_funcs`."
        )

    def score(samples: Sequence[Any], logits: Sequence[NDArray[Any]]) -> dict[str, float]:
        labels = np.stack([sample.values["label"] for sample in samples])
        if labels.shape[1:] == (1,):
            labels = labels[:, 0]
        metrics = compute_metrics(EvalPrediction(np.concatenate(logits), labels))
        return {name.removeprefix("eval_"): float(value) for name, value in metrics.items()}

    return score
