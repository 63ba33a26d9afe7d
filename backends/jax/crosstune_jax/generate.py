"""One sequence, whose logits go to the host. Unlike a batch, it may pass the length where RoPE changes."""

from collections.abc import Callable, Iterator, Sequence

from crosstune.backend import PAGE, Pass, Tensor
from crosstune_jax.decoder import JaxDecoder
from crosstune_jax.models.architecture import Architecture

SMALLEST_CACHE = 512


def generate(
    architecture: Architecture,
    decoder: JaxDecoder,
    prompt: Sequence[int],
    limit: int,
    choose: Callable[[Tensor], int],
) -> Iterator[int]:
    a, ids, chunk = architecture, list(prompt), decoder.sizes.prefill_tokens
    ropes = {kind.rope for kind in a.kinds if kind.rope and kind.rope.settings["rope_type"] == "longrope"}
    stop = len(ids) + limit if a.longest is None else min(len(ids) + limit, a.longest + 1)
    capacity = 0
    while (length := len(ids)) < stop:
        # A cache doubles by being filled anew. So is one whose keys were turned at LongRoPE's short rates.
        if length > capacity or any(length == rope.original + 1 for rope in ropes):
            capacity = max(SMALLEST_CACHE, 2 ** length.bit_length())
            decoder.reserve(-(-capacity // PAGE) + 1, 3)
            for start in range(0, length - 1, chunk):
                part = Pass.of_sequence(ids[: min(start + chunk, length - 1)], start, decoding=False)
                decoder.prefill([part] * decoder.replicas, length)
        ids.append(int(choose(decoder.logits(Pass.of_sequence(ids, length - 1, decoding=True), length))))
        yield ids[-1]
