"""What an engine does for the scheduler."""

from collections.abc import Sequence
from typing import Protocol

import attrs

from crosstune.layout.batch import Array
from crosstune.sampling.choice import Chooser, Draws
from crosstune.sampling.passes import Pass


@attrs.frozen(kw_only=True)
class DecoderSizes:
    vocabulary: int
    """V, the width of the logits."""
    token_bytes: int
    """One token's keys and values, in all layers."""
    state_bytes: int
    """One sequence's recurrent state, in all layers."""
    replies: int
    """The most that are worth decoding at once on one replica."""
    prefill_tokens: int
    """The most in one pass, but for the rest of an image."""


class Decoder(Protocol):
    """A model's current weights with a cache, which is freed with this object.

    Its methods are collective, as an engine's are. `passes` has one for each replica, which may be empty.
    """

    @property
    def sizes(self) -> DecoderSizes: ...

    def reserve(self, pages: int, states: int) -> None:
        """Give each replica a new cache, of zeros."""

    def prefill(self, passes: Sequence[Pass]) -> None:
        """Only store the tokens."""

    def decode(
        self, passes: Sequence[Pass], draws: Sequence[Draws], choose: Chooser
    ) -> Sequence[tuple[Array, Array]]:
        """Store one token of each sequence. Give what `choose` makes of their logits, in numpy.

        Rows past a pass's own T are ignored.
        """
