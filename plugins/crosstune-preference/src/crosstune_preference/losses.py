"""The losses that `trainer: dpo` can mix, under TRL's names. Each gives a value for each pair."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from crosstune_preference.base import log_sigmoid, sigmoid


class Pairs(NamedTuple):
    """What a loss is made from. Each array is [pairs]."""

    chosen: Any
    """The chosen answer's log-ratio of the model to the reference."""
    rejected: Any
    gap: Any
    """The chosen answer's score minus the rejected one's. Under the reverse KL, a score is the log-ratio."""
    mean_gap: Any
    """The same, with each score divided by its answer's length."""
    nll: Any
    """The chosen answer's negative log-likelihood, averaged over its targets."""
    beta: float
    smoothing: float
    """The share of pairs that are taken to be the wrong way round."""
    tau: float


def score(log_ratio: Any, divergence: str, alpha: float, xp: Any) -> Any:
    """f'(ratio), for the f-divergence that keeps the model near the reference (Wang et al., 2023)."""
    if divergence == "js_divergence":
        return math.log(2) + log_sigmoid(log_ratio, xp)
    if divergence == "forward_kl":
        return -xp.expm1(-log_ratio)
    if divergence == "alpha_divergence" and abs(alpha - 1) >= 1e-6:  # At 1, its limit is the reverse KL.
        return xp.expm1(xp.clip((alpha - 1) * log_ratio, max=80.0)) / (alpha - 1)
    return log_ratio


def logistic(p: Pairs, xp: Any) -> Any:
    return -log_sigmoid(p.beta * p.gap, xp, p.smoothing)


def sigmoid_norm(p: Pairs, xp: Any) -> Any:
    return -log_sigmoid(p.beta * p.mean_gap, xp)


def hinge(p: Pairs, xp: Any) -> Any:
    return xp.clip(1 - p.beta * p.gap, min=0.0)


def ipo(p: Pairs, xp: Any) -> Any:
    return (p.mean_gap - 1 / (2 * p.beta)) ** 2


def robust(p: Pairs, xp: Any) -> Any:
    """An unbiased estimate of the loss on clean labels."""
    right, wrong = -log_sigmoid(p.beta * p.gap, xp), -log_sigmoid(-p.beta * p.gap, xp)
    return ((1 - p.smoothing) * right - p.smoothing * wrong) / (1 - 2 * p.smoothing)


def exo_pair(p: Pairs, xp: Any) -> Any:
    """KL(the model's preference between the two answers || the smoothed label)."""
    right, wrong = log_sigmoid(p.beta * p.gap, xp), log_sigmoid(-p.beta * p.gap, xp)
    return xp.exp(right) * (right - math.log1p(-p.smoothing)) + xp.exp(wrong) * (
        wrong - math.log(p.smoothing)
    )


def udpo(p: Pairs, xp: Any) -> Any:
    """The likelihood of a label that may be flipped, scaled so that its steepest slope is 1."""
    right, wrong = log_sigmoid(p.beta * p.gap, xp), log_sigmoid(-p.beta * p.gap, xp)
    if not p.smoothing:
        return -right
    odds = p.smoothing / (1 - p.smoothing)
    return -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * xp.logaddexp(right, math.log(odds) + wrong)


def discopop(p: Pairs, xp: Any) -> Any:
    """The logistic loss below a gap of 0, turning into the exponential loss above it."""
    logit = p.beta * p.gap
    above = log_sigmoid(logit / p.tau, xp)
    # One exponent, since exp(-logit) alone overflows just where its weight is 0.
    return xp.exp(above - logit) - sigmoid(-logit / p.tau, xp) * log_sigmoid(logit, xp)


def nca_pair(p: Pairs, xp: Any) -> Any:
    pushed_down = log_sigmoid(-p.beta * p.chosen, xp) + log_sigmoid(-p.beta * p.rejected, xp)
    return -log_sigmoid(p.beta * p.chosen, xp) - pushed_down / 2


def bco_pair(p: Pairs, xp: Any) -> Any:
    return -log_sigmoid(p.beta * p.chosen, xp) - log_sigmoid(-p.beta * p.rejected, xp)


def sppo_hard(p: Pairs, xp: Any) -> Any:
    aim = 1 / (2 * p.beta)
    return (p.chosen - aim) ** 2 + (p.rejected + aim) ** 2


def apo_zero(p: Pairs, xp: Any) -> Any:
    return sigmoid(-p.beta * p.chosen, xp) + sigmoid(p.beta * p.rejected, xp)


def apo_down(p: Pairs, xp: Any) -> Any:
    return sigmoid(p.beta * p.chosen, xp) + sigmoid(p.beta * (p.rejected - p.chosen), xp)


def sft(p: Pairs, xp: Any) -> Any:
    return p.nll


Loss = Callable[[Pairs, Any], Any]


def _by_name(*losses: Loss) -> dict[str, Loss]:
    return {loss.__name__: loss for loss in losses}


OF_EACH_SIDE = _by_name(nca_pair, bco_pair, sppo_hard, apo_zero, apo_down)
"""Only the reverse KL has a reward for one answer alone. Any other divergence has only their difference."""
WITH_NOISE = _by_name(robust, exo_pair, udpo)
"""Those that TRL gives `label_smoothing` to."""
LOSSES = {"sigmoid": logistic} | _by_name(sigmoid_norm, hinge, ipo, discopop, sft) | WITH_NOISE | OF_EACH_SIDE
