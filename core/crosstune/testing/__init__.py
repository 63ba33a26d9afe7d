"""Tiny offline models, and conformance checks for plugins."""

from crosstune.testing.tiny import tiny_model, tiny_rows, tiny_tokenizer

__all__ = ["tiny_model", "tiny_rows", "tiny_tokenizer"]
