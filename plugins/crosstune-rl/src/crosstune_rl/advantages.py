"""From scores to advantages. NaN is a reward that gave None: it is left out, and its advantage is 0."""

from typing import Any

import numpy as np

Floats = Any
"""A numpy array of float64."""
EPSILON = 1e-4


def weighted(scores: Floats, weights: Floats) -> Floats:
    """[..., rewards] -> [...] NaN only where every reward is."""
    return np.where(np.isnan(scores).all(-1), np.nan, np.nansum(scores * weights, -1))


def mean(values: Floats, axis: int | None = None) -> Any:
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis, keepdims=True) / _count(values, axis)


def centred(values: Floats, axis: int | None = None) -> Any:
    """The mean of eight times 0.1 isn't 0.1, so the largest comes off first: equal values give exactly 0."""
    shifted = values - np.fmax.reduce(values, axis, keepdims=True)
    return shifted - mean(shifted, axis)


def deviation(values: Floats, axis: int | None = None) -> Any:
    squares = np.nansum(centred(values, axis) ** 2, axis, keepdims=True)
    return np.sqrt(squares / np.maximum(_count(values, axis) - 1, 1))


def group_relative(scores: Floats, weights: Floats, config: Any) -> Floats:
    """[groups, replies, rewards] -> [groups, replies]"""
    if config.multi_objective_aggregation == "normalize_then_sum":
        rewards = weighted(centred(scores, 1) / (deviation(scores, 1) + EPSILON), weights)
        return np.nan_to_num(rewards / (deviation(rewards) + EPSILON))
    rewards = weighted(scores, weights)
    spread = deviation(rewards, None if config.scale_rewards == "batch" else 1) + EPSILON
    return np.nan_to_num(centred(rewards, 1) / (1 if config.scale_rewards in ("none", False) else spread))


def leave_one_out(rewards: Floats, *, normalize: bool) -> Floats:
    """[groups, replies] Each reward, less the mean of the others in its group."""
    count = _count(rewards, 1)
    advantages = centred(rewards, 1) * count / np.where(count > 1, count - 1, np.nan)
    return np.nan_to_num(advantages / (deviation(advantages) + EPSILON if normalize else 1))


def scales(lengths: Any, steps: list[list[int]], config: Any) -> Floats:
    """What multiplies the sum over each reply's tokens. The core then takes the mean over the replies."""
    found = 1 / np.maximum(lengths, 1)
    if config.variant == "dr_grpo":
        found[:] = 1 / config.max_completion_length
    elif config.variant in ("dapo", "cispo", "bnpo"):
        for part in steps if config.variant == "bnpo" else [list(range(len(lengths)))]:
            found[part] = len(part) / max(lengths[part].sum(), 1)
    return found


def _count(values: Floats, axis: int | None) -> Any:
    return np.sum(~np.isnan(values), axis, keepdims=True)
