"""A collator with an option."""

import attrs

from crosstune import Batch, UserError


@attrs.frozen
class PadToMultiple:
    """Rounds a micro-batch's sizes up, for kernels that want aligned shapes or are tuned for each shape."""

    multiple: int = 64

    def __attrs_post_init__(self) -> None:
        if self.multiple < 1:
            raise UserError(f"The collator's `multiple` must be at least 1, not {self.multiple}.")

    def __call__(self, batch: Batch) -> Batch:
        return batch.padded(*(size + -size % self.multiple for size in batch.sizes))
