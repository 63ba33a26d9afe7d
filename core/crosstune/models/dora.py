"""DoRA: each output's row of `W + scale * B @ A` is given a trained length, its magnitude."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstune.errors import UserError

MAGNITUDE = ".lora_magnitude_vector"
"""What PEFT stores after a target's name: [outputs]."""


def row_norms(name: str, matrix: NDArray[Any]) -> NDArray[np.float32]:
    """[outputs, inputs] -> [outputs]. Those of a layer's weight are the magnitudes that leave it as it is."""
    norms: NDArray[np.float32] = np.linalg.norm(matrix.astype(np.float32, copy=False), axis=1)
    if not norms.all():
        raise UserError(
            f"{name} has a row of zeros, which has no direction for DoRA to scale. Put that layer in "
            "`lora_exclude_modules`, or remove `use_dora`."
        )
    return norms
