"""Tiny offline models, and conformance checks for plugins."""

from crosstune.testing.backends import check_backend
from crosstune.testing.components import check_collator, check_packer
from crosstune.testing.tiny import tiny_model, tiny_pairs, tiny_rows, tiny_tokenizer
from crosstune.testing.trainers import check_trainer

__all__ = [
    "check_backend",
    "check_collator",
    "check_packer",
    "check_trainer",
    "tiny_model",
    "tiny_pairs",
    "tiny_rows",
    "tiny_tokenizer",
]
