"""Token classification: a tag for each word. Nothing here imports a framework."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosstune_tag.trainer import TagConfig, TagTrainer

__all__ = ["TagConfig", "TagTrainer"]


def __getattr__(name: str) -> Any:
    """Every command loads this package to find its entries, and few need the trainer."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("crosstune_tag.trainer"), name)
