"""Trainers that learn from a chosen and a rejected answer. None of them imports a framework."""

from crosstune_preference.base import PreferenceConfig, PreferenceTrainer, log_sigmoid, reward_metrics
from crosstune_preference.dpo import DPOConfig, DPOTrainer
from crosstune_preference.orpo import ORPOConfig, ORPOTrainer
from crosstune_preference.pairs import read_pair
from crosstune_preference.reward import RewardConfig, RewardTrainer
from crosstune_preference.simpo import SimPOConfig, SimPOTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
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
