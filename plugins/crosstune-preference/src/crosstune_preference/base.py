"""What every preference trainer shares. A new one adds a config and a `loss`."""

from collections.abc import Mapping
from typing import Any

from crosstune import Example, Trainer, TrainerConfig, option, options
from crosstune_preference.pairs import read_pair


@options
class PreferenceConfig(TrainerConfig):
    """Preference training"""

    # Dropout would put noise into a difference that starts at zero, and would stop a prompt being shared.
    disable_dropout: bool = option(default=True, help="Train with all dropout off, LoRA's included.")


class PreferenceTrainer(Trainer):
    """Its `loss` gives a value for each pair, and `outputs.members` gives the chosen, then the rejected."""

    config_class = PreferenceConfig
    unit = "group"

    def transform(self, row: Mapping[str, Any]) -> Example:
        return read_pair(row)

    def fingerprint_parts(self) -> list[Any]:
        """`transform` reads nothing but the row. Saying so lets its tokens be cached."""
        return []


def log_sigmoid(x: Any, xp: Any, smoothing: float = 0.0) -> Any:
    """log σ(x); with `smoothing`, its expectation when the pair is the wrong way round that often."""
    # log σ(-x) = log σ(x) - x
    return -xp.logaddexp(xp.zeros_like(x), -x) - smoothing * x


def sigmoid(x: Any, xp: Any) -> Any:
    return xp.exp(log_sigmoid(x, xp))


def reward_metrics(chosen: Any, rejected: Any) -> dict[str, Any]:
    """What to log, from the rewards [pairs] of the two sides."""
    return {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": chosen > rejected,
    }
