"""What `generate` and `chat` share: loading a model to talk to, and printing a reply as it comes."""

import sys
from collections.abc import Sequence
from typing import Any

from crosstune.cli.configs import trained_model_values
from crosstune.console import printable
from crosstune.run import as_trained
from crosstune.run.learner import Learner
from crosstune.run.sampling import SamplingOptions
from crosstune.sampling.rollout import Reply
from crosstune.trainers.sft import SFTConfig


def model_config(file: str | None, flags: dict[str, Any], keys: Sequence[str] = ()) -> SFTConfig:
    """The model reads prompts as it was trained to. `keys` are more of its run's that apply."""
    values = trained_model_values(file, flags, (*as_trained.PROMPT_KEYS, *keys))
    # A run may have taught the model longer sequences than it was made for.
    values.setdefault("max_length", as_trained.recorded_settings(values.get("model")).get("max_length"))
    return SFTConfig(**values)


def stream_reply(learner: Learner, prompt: Any, options: SamplingOptions, seed: int) -> Reply:
    (rollout,), shown = learner.sampler.rollouts([prompt], options, n=1, seed=seed), ""
    for _ in learner.sampler.run([rollout], options):
        text = rollout.settled_text()
        show(learner, text[len(shown) :])
        shown = max(shown, text, key=len)
    show(learner, "\n")
    return rollout.turns[0]


def show(learner: Learner, text: str) -> None:
    if learner.cluster.rank == 0:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
