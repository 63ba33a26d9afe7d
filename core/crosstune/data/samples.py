"""The records that flow from a source to a step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import xxhash
from numpy.typing import NDArray

IGNORE = -100
"""The label of a token that is not a target."""

Ids = NDArray[np.int32]


@attrs.frozen
class SourceRow:
    """A row as its source holds it, and where it came from."""

    data: dict[str, Any]
    index: int
    """Counts from 0 over the rows of its source, bad and filtered ones included."""
    place: str
    """For messages: `train.jsonl, line 7`."""
    columns: Mapping[str, str] = attrs.field(factory=dict)
    """Canonical name -> this source's name."""
    folder: str = ""
    """Of its file, where the paths of its images start. Empty for the working directory."""
    class_names: Mapping[str, Sequence[str]] = attrs.field(factory=dict)
    """For each column that holds the ids of a `ClassLabel`, their names."""


@attrs.frozen(kw_only=True, eq=False)
class Image:
    """An image as a model's processor will read it. It holds no pixels."""

    source: str | bytes = attrs.field(repr=False)
    """A path, or the file itself if it came inside a row."""
    key: int
    """A negative digest of the file, which can stand among token ids for each of its tokens."""
    size: tuple[int, int]
    """Width and height."""
    token_id: int
    tokens: int
    """How many times `token_id` stands for it: once for each row of its features."""
    grid: tuple[int, int] | None = None
    """The rows and columns of those tokens, for multi-axis RoPE."""


class PlacedImage(NamedTuple):
    """`start:stop` are an image's tokens, with any that the processor puts around and between them."""

    image: Image
    start: int
    stop: int


@attrs.frozen(eq=False)
class TokenSequence:
    """Tokens that attend to each other. Every array has one entry for each token."""

    input_ids: Ids
    labels: Ids
    """`labels[i]` is predicted from the tokens before `i`, or is `IGNORE`. `labels[0]` is `IGNORE`.

    For a head that tags, it is the class of token `i` itself.
    """
    token_type_ids: Ids | None = None
    token_values: Mapping[str, NDArray[Any]] = attrs.field(factory=dict)
    images: tuple[PlacedImage, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE))

    @property
    def keyed_ids(self) -> NDArray[Any]:
        """`input_ids` with each image's key for its tokens, so that other images give other ids."""
        ids = self.input_ids.astype(np.int64) if self.images else self.input_ids
        for image, start, stop in self.images:
            ids[start:stop][ids[start:stop] == image.token_id] = image.key
        return ids

    def fragment(self, start: int, stop: int) -> "TokenSequence":
        """Tokens `start:stop` as a sequence of their own. Nothing predicts its first token."""
        labels = self.labels[start:stop].copy()
        labels[:1] = IGNORE
        return TokenSequence(
            self.input_ids[start:stop],
            labels,
            None if self.token_type_ids is None else self.token_type_ids[start:stop],
            {name: values[start:stop] for name, values in self.token_values.items()},
            tuple(
                PlacedImage(image, first - start, last - start)
                for image, first, last in self.images
                if start <= first and last <= stop
            ),
        )


@attrs.frozen(eq=False)
class Sample:
    """What `batch_size` counts: one sequence, or a group such as a preference pair."""

    sequences: tuple[TokenSequence, ...]
    values: Mapping[str, NDArray[Any]] = attrs.field(factory=dict)
    """Named arrays of the whole sample, such as its class."""
    row: int = 0
    """The `SourceRow.index` it was made from."""
    source: int = 0
    """Which entry of `dataset` that row is in."""
    splittable: bool = False
    """Plain text, which may be cut anywhere into fragments."""
    index: int = -1
    """Its place among the prepared samples of its dataset; -1 in a stream and for a fragment."""

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def images(self) -> list[Image]:
        return [placed.image for sequence in self.sequences for placed in sequence.images]

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)


@attrs.frozen(eq=False)
class Step:
    """The samples of one optimiser step, over all devices."""

    samples: list[Sample]
    epoch: int = 0
    """Counts from 0."""
    ends_epoch: bool = False
    position: Mapping[str, Any] = attrs.field(factory=dict)
    """JSON from which the feed continues with the step after this one."""


def digest_of(samples: Iterable[Sample]) -> str:
    """A digest of the samples' tokens and targets. A stream's checkpoint stores this."""
    digest = xxhash.xxh3_64()
    for sample in samples:
        for sequence in sample.sequences:
            digest.update(sequence.keyed_ids.tobytes() + sequence.labels.tobytes())
    return digest.hexdigest()
