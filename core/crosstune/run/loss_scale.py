"""Keeps fp16 gradients in range. A step that overflows is computed again, so that none is ever skipped."""

import attrs

FIRST_SCALE = 2.0**16
STEPS_BEFORE_DOUBLING = 2000


@attrs.define
class LossScale:
    """The factor on the loss. A power of two changes only what underflows, so no checkpoint holds it."""

    value: float = FIRST_SCALE
    _steps_in_range: int = 0

    def halve(self) -> bool:
        """After an overflow. False if no scale helps, and then the next step starts afresh."""
        if self.value <= 1:
            self.value, self._steps_in_range = FIRST_SCALE, 0
            return False
        self.value, self._steps_in_range = self.value / 2, 0
        return True

    def count_step(self) -> None:
        self._steps_in_range += 1
        if self._steps_in_range == STEPS_BEFORE_DOUBLING:
            self.value, self._steps_in_range = self.value * 2, 0
