"""A reward's score over many rows: its mean, its standard error, and their names in the log."""

import math
from collections.abc import Iterable, Mapping

import attrs
import numpy as np

REWARDS, STANDARD_ERRORS = "rewards/", "reward_stderr/"


@attrs.frozen
class Estimate:
    mean: float
    """NaN of no values."""
    error: float | None
    """None of fewer than two."""
    count: int


def estimate(values: Iterable[float | None]) -> Estimate:
    """None is left out."""
    known = np.array([value for value in values if value is not None], np.float64)
    error = float(known.std(ddof=1)) / math.sqrt(len(known)) if len(known) > 1 else None
    return Estimate(float(known.mean()) if len(known) else math.nan, error, len(known))


def metric_prefix(evaluation_set: str) -> str:
    return f"eval_{evaluation_set}_" if evaluation_set else "eval_"


def error_metric(metric: str) -> str | None:
    """Where a reward's standard error is logged. None for any other metric."""
    return metric.replace(REWARDS, STANDARD_ERRORS, 1) if REWARDS in metric else None


def described(metrics: Mapping[str, float]) -> list[str]:
    """`name value` for each metric. A standard error stands beside its mean."""

    def margin(name: str) -> str:
        error = error_metric(name)
        return f" +/- {metrics[error]:.4f}" if error and error in metrics else ""

    errors = set(map(error_metric, metrics))
    return [f"{name} {value:.4f}{margin(name)}" for name, value in metrics.items() if name not in errors]
