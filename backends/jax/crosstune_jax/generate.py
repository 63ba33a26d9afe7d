"""One sequence, whose logits go to the host. Unlike a batch, it may pass the length where RoPE changes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from crosstune.backend import PAGE, Image, Pass, Tensor
from crosstune_jax.decoder import JaxDecoder
from crosstune_jax.models.architecture import Architecture

SMALLEST_CACHE = 512


def with_keys(prompt: Sequence[int], images: Sequence[Image]) -> list[int]:
    """`prompt` with each image's key for that image's tokens."""
    ids = np.array(prompt, np.int64)
    for image in images:
        ids[np.flatnonzero(ids == image.token_id)[: image.tokens]] = image.key
    return list(map(int, ids))


def generate(
    architecture: Architecture,
    decoder: JaxDecoder,
    prompt: Sequence[int],
    limit: int,
    choose: Callable[[Tensor], int],
    images: Sequence[Image] = (),
) -> Iterator[int]:
    """`prompt` has the keys of its `images`."""
    a, ids, chunk = architecture, list(prompt), decoder.sizes.prefill_tokens
    ropes = {kind.rope for kind in a.kinds if kind.rope and kind.rope.settings["rope_type"] == "longrope"}
    stop = len(ids) + limit if a.longest is None else min(len(ids) + limit, a.longest + 1)
    capacity = 0
    while (length := len(ids)) < stop:
        # A cache doubles by being filled anew. So is one whose keys were turned at LongRoPE's short rates.
        if length > capacity or any(length == rope.original + 1 for rope in ropes):
            capacity = max(SMALLEST_CACHE, 2 ** length.bit_length())
            decoder.reserve(-(-capacity // PAGE) + 1, 3)
            for start, end in pairwise(_cuts(ids[:-1], chunk, images)):
                part = Pass.of_sequence(ids[:end], start, decoding=False, images=images)
                decoder.prefill([part] * decoder.replicas, length)
        step = Pass.of_sequence(ids, length - 1, decoding=True, images=images)
        ids.append(int(choose(decoder.logits(step, length))))
        yield ids[-1]


def _cuts(ids: Sequence[int], chunk: int, images: Sequence[Image]) -> list[int]:
    """The bounds of passes of `chunk` tokens. One that would end inside an image goes on to its end."""
    slots, counts = np.flatnonzero(np.array(ids) < 0), np.array([image.tokens for image in images], int)
    spans = list(zip(slots[counts.cumsum() - counts], slots[counts.cumsum() - 1] + 1, strict=True))
    cuts = [0]
    while cuts[-1] < len(ids):
        cut = min(cuts[-1] + chunk, len(ids))
        cuts.append(next((int(end) for start, end in spans if start < cut < end), cut))
    return cuts
