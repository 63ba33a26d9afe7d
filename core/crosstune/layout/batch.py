"""The one form in which tokens reach a model, for every trainer, backend and layout."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
import numpy as np

from crosstune.data.samples import Image
from crosstune.layout.images import ImageTokens

Array = Any
"""A numpy array when it leaves the core; the backend's own array inside an engine."""

Unit = Literal["target", "sample", "group"]

TEMPERATURE = "crosstune.temperature"
"""The name under which `Batch.temperatures` travel in `Batch.target_values`."""


@attrs.frozen(eq=False)
class Batch:
    """A micro-batch: T tokens with no batch axis, N targets, S sequences and U units of loss.

    In a causal model, token `q` sees token `k` exactly when `k <= q < ends[k]`. With plain packing
    `ends[k]` is where `k`'s sequence ends. With sequences merged into a prefix tree, stored depth first,
    it is where `k`'s subtree ends. In an encoder, two tokens see each other when their `ends` are equal.
    """

    unit: Unit

    input_ids: Array
    """[T]"""
    position_ids: Array
    """[T] Each token's position in its own sequence. Sliding windows compare these."""
    ends: Array
    """[T]"""
    token_type_ids: Array | None
    """[T]"""

    target_tokens: Array
    """[N] The token whose output predicts the target. A shared token may predict several."""
    target_ids: Array
    """[N]"""
    target_sequences: Array
    """[N] Ascending over the real targets."""
    target_weights: Array
    """[N] 1, or 0 for padding, which comes last."""
    target_values: Mapping[str, Array]
    """Each [N, ...]"""

    pool_tokens: Array
    """[S] The token that stands for its sequence in a classifier. A group's sequences are adjacent."""
    sequence_sources: Array
    """[S] A sequence's own index, or for padding the index of the real sequence that it copies."""

    unit_weights: Array
    """[U] 0 for padding, and throughout a filler batch."""
    unit_values: Mapping[str, Array]
    """Each [U, ...]"""

    images: tuple[Image, ...] = ()
    """Each distinct one once. They stay on the host."""
    image_tokens: ImageTokens | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """(T, N, S)"""
        return self.input_ids.shape[-1], self.target_ids.shape[-1], self.pool_tokens.shape[-1]

    @property
    def group_size(self) -> int:
        """Sequences in each group, or 1."""
        return int(self.pool_tokens.shape[-1] // self.unit_weights.shape[-1]) if self.unit == "group" else 1

    @property
    def temperatures(self) -> Array | None:
        """[N] For sampled targets, what divides their logits. A head then also gives their `entropies`."""
        return self.target_values.get(TEMPERATURE)

    def token_counts(self) -> Array:
        """[T] How many real sequences need each token: several in a shared prefix, and none in padding.

        For a batch of numpy arrays.
        """
        last = np.array(self.pool_tokens)
        np.maximum.at(last, self.target_sequences, self.target_tokens)
        is_real = (self.sequence_sources == np.arange(len(last))) & self.unit_weights.any()
        ended_before = np.cumsum(np.bincount(last[is_real] + 1, minlength=len(self.ends) + 1))
        return (ended_before[self.ends] - ended_before[:-1]).astype(np.float32)

    def map(self, function: Callable[[Array], Array]) -> "Batch":
        """This batch with `function` applied to every array, as to move it to a device."""

        def apply(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: function(array) for name, array in value.items()}
            if isinstance(value, ImageTokens):
                return ImageTokens._make(map(function, value))
            return value if value is None or isinstance(value, str | tuple) else function(value)

        return Batch(**{name: apply(value) for name, value in attrs.asdict(self, recurse=False).items()})

    def padded(self, tokens: int = 0, targets: int = 0, sequences: int = 0) -> "Batch":
        """This batch grown to at least these sizes, with the same loss and gradient.

        A padding token sees only itself. Padding targets and units are weightless copies of real ones, so
        a loss never meets an empty sequence.
        """
        real_tokens, real_targets, real_sequences = self.sizes
        extra_tokens = np.arange(real_tokens, max(tokens, real_tokens), dtype=np.int32)
        group = self.group_size
        target_copies = _with_copies(real_targets, targets if real_targets else 0, 1)
        sequence_copies = _with_copies(real_sequences, -(-sequences // group) * group, group)
        unit_copies = target_copies if self.unit == "target" else sequence_copies[::group] // group

        def extend(array: Array, size: int) -> Array:
            return None if array is None else np.pad(array, (0, size - len(array)))

        total = real_tokens + len(extra_tokens)
        return Batch(
            unit=self.unit,
            input_ids=extend(self.input_ids, total),
            position_ids=extend(self.position_ids, total),
            ends=np.concatenate([self.ends, extra_tokens + 1]),
            token_type_ids=extend(self.token_type_ids, total),
            target_tokens=self.target_tokens[target_copies],
            target_ids=self.target_ids[target_copies],
            target_sequences=self.target_sequences[target_copies],
            target_weights=extend(self.target_weights, len(target_copies)),
            target_values={name: array[target_copies] for name, array in self.target_values.items()},
            pool_tokens=self.pool_tokens[sequence_copies],
            sequence_sources=self.sequence_sources[sequence_copies],
            unit_weights=extend(self.unit_weights, len(unit_copies)),
            unit_values={name: array[unit_copies] for name, array in self.unit_values.items()},
            images=self.images,
            image_tokens=self.image_tokens and self.image_tokens.padded(total),
        )


def _with_copies(real: int, size: int, period: int) -> Array:
    """Indices `0..real`, then the first `period` of them over and over, up to `size`."""
    return np.concatenate([np.arange(real), np.arange(max(size - real, 0)) % period])
