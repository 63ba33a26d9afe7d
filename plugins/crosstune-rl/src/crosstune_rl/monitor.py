"""What a run shows of its rollouts: metrics, the lines of completions.jsonl, and warnings."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from crosstune import Prompts
from crosstune_rl.advantages import Floats, deviation, mean
from crosstune_rl.episodes import Episode, Episodes

logger = logging.getLogger(__name__)

PATIENCE = 10
"""Rollouts in a row with no signal, between two warnings."""


def rollout_metrics(episodes: Episodes, rewards: Any, total: Floats, group: int, training: bool) -> Any:
    lengths, sessions = [sum(each.own) for each in episodes.each], episodes.sessions
    metrics = {
        "reward": mean(total).item(),
        "reward_std": deviation(total).item(),
        **{f"rewards/{name}": mean(scores).item() for name, scores in rewards.items()},
        "completions/mean_length": float(np.mean(lengths)),
        "completions/clipped_ratio": float(np.mean([each.truncated for each in episodes.each])),
    }
    if group > 1:
        metrics["frac_reward_zero_std"] = float(np.mean(deviation(total.reshape(-1, group), 1) == 0))
    if training:  # An evaluation's metrics are means over its batches, which would make no sense of a count.
        metrics["completion_tokens"] = sum(lengths)
    if any(session.tools for session in sessions):
        calls = sum(len(results) for session in sessions for results in session.results)
        metrics["tools/call_frequency"] = calls / len(sessions)
        metrics["tools/failure_frequency"] = sum(session.failures for session in sessions) / max(calls, 1)
    return metrics


def completion_lines(
    prompts: Prompts, episodes: list[Episode], rewards: Mapping[str, Floats], advantages: Floats, extra: Any
) -> list[dict[str, Any]]:
    def line(index: int, completion: Any, ids: list[int]) -> dict[str, Any]:
        is_one_message = isinstance(completion, list) and len(completion) == 1
        return {
            "row": prompts.row_numbers[index],
            "completion": completion[0]["content"] if is_one_message else completion,
            "completion_ids": ids,
            "rewards": {
                name: None if np.isnan(each[index]) else each[index] for name, each in rewards.items()
            },
            "advantage": advantages[index],
            "extra": {name: values[index] for name, values in extra.items() if index < len(values)},
        }

    lines = [line(index, each.completion, each.ids) for index, each in enumerate(episodes)]
    return list(json.loads(json.dumps(lines, default=str)))


class Monitor:
    """Warns when a run goes on without learning."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def watch(self, prompts: Prompts, total: Floats, advantages: Floats, lengths: Any) -> dict[str, int]:
        """Gives the trainer's state, so that the count goes on after a resume."""
        if np.isnan(total).any():
            self._once("Every reward gave None for some replies, which are left out of their groups.")
        if prompts.training and not lengths.any():
            self._once(
                "Every reply of a step was cut short, and `mask_truncated_completions` leaves nothing to "
                "learn from. Raise `max_completion_length`."
            )
        has_signal = (advantages * lengths).any()
        idle = 0 if has_signal or not prompts.training else prompts.state.get("without_signal", 0) + 1
        if idle and idle % PATIENCE == 0:
            logger.warning(
                "%d sets of rollouts in a row had no signal: no reply scored above or below its group. The "
                "task may be too hard, or solved. Read some replies (`log_completions`), and try a "
                "reward with partial credit, more `num_generations` or a higher `temperature`.",
                idle,
            )
        return {"without_signal": idle}

    def watch_sampler(self, out_of_bounds: float) -> None:
        if out_of_bounds > 0.5:
            self._once(
                "The sampler is so far from the model that most importance weights are out of bounds. Check "
                "that it has the same base model, or set `vllm_importance_sampling_mode: token_truncate`."
            )

    def _once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)
