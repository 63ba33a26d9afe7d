"""Trainers that learn which answers are preferred. None of them imports a framework."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosstune_preference.base import PreferenceConfig, PreferenceTrainer, log_sigmoid, reward_metrics
    from crosstune_preference.dpo import DPOConfig, DPOTrainer
    from crosstune_preference.kto import KTOConfig, KTOTrainer
    from crosstune_preference.orpo import ORPOConfig, ORPOTrainer
    from crosstune_preference.pairs import read_pair
    from crosstune_preference.reward import RewardConfig, RewardTrainer
    from crosstune_preference.simpo import SimPOConfig, SimPOTrainer

_HOMES = {
    "base": ["PreferenceConfig", "PreferenceTrainer", "log_sigmoid", "reward_metrics"],
    "dpo": ["DPOConfig", "DPOTrainer"],
    "kto": ["KTOConfig", "KTOTrainer"],
    "orpo": ["ORPOConfig", "ORPOTrainer"],
    "pairs": ["read_pair"],
    "reward": ["RewardConfig", "RewardTrainer"],
    "simpo": ["SimPOConfig", "SimPOTrainer"],
}

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "ORPOConfig",
    "ORPOTrainer",
    "PreferenceConfig",
    "PreferenceTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SimPOConfig",
    "SimPOTrainer",
    "log_sigmoid",
    "read_pair",
    "reward_metrics",
]


def __getattr__(name: str) -> Any:
    """Every command loads this package to find its entries, and few need the trainers."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
