"""Shapes for an eager framework."""

from crosstune.backend import Batch


def dynamic_shapes(batch: Batch) -> Batch:
    """torch runs any shape, so nothing is padded."""
    return batch
