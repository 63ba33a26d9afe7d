"""The slow way to the same replies, for a model or an engine that has no decoder."""

from collections.abc import Callable, Iterator

import array_api_compat.numpy as xp
import numpy as np

from crosstune.layout.batch import Array
from crosstune.sampling.choice import Chooser
from crosstune.sampling.responses import Responses
from crosstune.sampling.rollout import Rollout, next_draws

Generate = Callable[..., Iterator[int]]
"""`Engine.generate`, or `ImageEngine.generate`"""


def one_by_one(
    generate: Generate, rollout: Rollout, choose: Chooser, responses: Responses
) -> Iterator[list[Rollout]]:
    """Run a rollout to its end, and yield it whenever it has changed. Each turn starts a new cache."""

    def add(logits: Array) -> int:
        draws = next_draws([rollout], choose, len(logits))
        tokens, logprobs = choose(logits[None], draws, xp, lambda x, k: -np.sort(-x)[:, :k])
        rollout.add(tokens.item(), logprobs.item())
        return rollout.added[-1]

    images = {"images": rollout.images} if rollout.images else {}  # Not every engine has the argument.
    while rollout.status != "done":
        if rollout.status == "waiting":
            yield responses.deliver([rollout], block=True)
            continue
        for _ in generate(
            rollout.model_ids + rollout.added, rollout.room - len(rollout.added), add, **images
        ):
            yield [rollout]
            if rollout.status != "sampling":
                break
