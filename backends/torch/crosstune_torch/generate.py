"""Decoding with the model's own KV cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from crosstune.backend import Tensor
from crosstune_torch.checks import is_half, require_close


def prove_cache(model: Any, infer: Callable[[Callable[[], Any]], Any], ids: Sequence[int]) -> None:
    """Not every model's own cache works. Compare the logits of the last two tokens with and without it."""

    def logits(caches: bool) -> torch.Tensor:
        found: list[Tensor] = []

        def follow(scores: Tensor) -> int:
            found.append(scores)
            return ids[len(found)]

        list(decode(model, infer, ids, 3, follow, caches=caches))
        return torch.from_numpy(np.stack(found[1:]))

    require_close(logits(True), logits(False), is_half(model), "it gives other results from its own cache")


def decode(
    model: Any,
    infer: Callable[[Callable[[], Any]], Any],
    prompt: Sequence[int],
    limit: int,
    choose: Callable[[Tensor], int],
    *,
    caches: bool,
    of_images: Callable[[torch.Tensor], dict[str, Any]] | None = None,
) -> Iterator[int]:
    """`infer` runs a function of no arguments without gradients, in the run's precision.

    `of_images` gives the further arguments of ids that have the prompt's images among them.
    """
    takes = inspect.signature(model.forward).parameters
    cache_name = next((name for name in ("cache", "past_key_values", "cache_params") if name in takes), None)
    arguments: dict[str, Any] = {"use_cache": caches} | (
        {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    )
    tokens, cached = list(prompt), 0
    threshold = getattr(model.config, "original_max_position_embeddings", None)
    for _ in range(limit):
        if threshold and len(tokens) == threshold + 1:
            # Past this length a long-context RoPE changes its frequencies, and the cached keys are stale.
            arguments.pop(cache_name or "", None)
            cached = 0
        arguments["input_ids"] = torch.tensor([tokens[cached:]], device=model.device)
        seen = of_images(arguments["input_ids"]) if of_images and not cached else {}
        output = infer(partial(model, **arguments, **seen))
        if caches and cache_name and (cache := getattr(output, cache_name, None)) is not None:
            arguments[cache_name], cached = cache, len(tokens)
        tokens.append(choose(output.logits[0, -1].float().cpu().numpy()))
        yield tokens[-1]
