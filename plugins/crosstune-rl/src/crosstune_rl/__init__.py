"""Trainers that learn from rewards for the model's own replies. None of them imports a framework."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosstune_rl.config import GRPOConfig, RLOOConfig
    from crosstune_rl.trainer import GRPOTrainer, RLOOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer"]


def __getattr__(name: str) -> Any:
    """Every command loads this package to find its entries, and few need the trainers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("crosstune_rl.trainer"), name)
