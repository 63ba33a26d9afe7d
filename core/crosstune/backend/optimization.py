"""What both backends must agree on about an update: its rate, and which tensors decay."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from crosstune.config.components import build_component
from crosstune.config.schema import Options, option, options, own_value
from crosstune.errors import UserError

K = TypeVar("K")
Decay = Callable[[float], float]
"""A `scheduler` entry: the share of the steps after warm-up that is done -> the share of the peak rate."""


@options
class OptimizerOptions(Options):
    """Optimiser"""

    optim: str = option(default="adamw", help="adamw, adamw_8bit, adafactor, muon or a plugin's.")
    learning_rate: float | None = option(
        default=None, help="The peak rate. Default: 2e-5; 2e-4 with LoRA, 3e-4 from scratch.", at_least=0
    )
    lr_scales: dict[str, float] | None = option(
        default=None,
        help="Factors on the rate, by regular expression in a tensor's stored name, such as {lora_B: 16}.",
        yields=True,
    )
    lr_scheduler_type: object = option(
        default="linear",
        help="constant, linear, cosine, a plugin's, or such as {name: cosine_with_min_lr, min_lr_rate: 0.1}.",
    )
    warmup_steps: int | float = option(
        default=0, help="Steps over which the rate rises from 0. Below 1, a share of all steps.", at_least=0
    )
    weight_decay: float = option(default=0.0, help="Decoupled, and never on biases and norms.", at_least=0)
    adam_beta1: float = option(default=0.9, help="Decay of the first moment.", at_least=0, below=1)
    adam_beta2: float = option(default=0.999, help="Decay of the second moment.", at_least=0, below=1)
    adam_epsilon: float = option(default=1e-8, help="Added to Adam's denominator.", above=0)
    max_grad_norm: float = option(default=1.0, help="Clip the gradient to this norm. 0: don't.", at_least=0)
    num_train_epochs: float = option(default=3.0, help="Passes over the data.", above=0)
    max_steps: int | None = option(default=None, help="Steps to take, instead of epochs.", at_least=1)


def constant(progress: float) -> float:
    return 1.0


def linear(progress: float) -> float:
    return 1.0 - progress


def cosine(progress: float) -> float:
    return 0.5 * (1.0 + math.cos(math.pi * progress))


class CosineWithMinLr:
    """Ends at `min_lr_rate` times the peak rate, and not at 0."""

    decay = staticmethod(cosine)

    def __init__(self, min_lr_rate: float) -> None:
        if not 0 <= min_lr_rate <= 1:
            raise UserError(f"`min_lr_rate` is a share of the peak rate, from 0 to 1, not {min_lr_rate}.")
        self.floor = min_lr_rate

    def __call__(self, progress: float) -> float:
        return self.floor + (1.0 - self.floor) * self.decay(progress)


class LinearWithMinLr(CosineWithMinLr):
    decay = staticmethod(linear)


def schedule(options: OptimizerOptions, total_steps: int) -> Callable[[int], float]:
    """The rate of the update that follows `done` steps, as transformers' schedulers give it."""
    decay: Decay = build_component("scheduler", options.lr_scheduler_type)
    peak, warmup = options.learning_rate, options.warmup_steps
    assert peak is not None
    if warmup < 1:
        warmup = math.ceil(warmup * total_steps)
    elif warmup % 1:
        raise UserError(f"`warmup_steps` must be a whole number, or a share below 1, not {warmup}.")

    def rate(done: int) -> float:
        if done < warmup:
            return peak * (done / warmup)
        share = decay((done - warmup) / max(1, total_steps - warmup))
        if not math.isfinite(share):
            raise UserError(f"`lr_scheduler_type` gives {share} for step {done + 1}. It must give a number.")
        return peak * share

    return rate


def scale_patterns(options: OptimizerOptions) -> dict[re.Pattern[str], float]:
    """`lr_scales`, checked as far as it can be without a model."""
    patterns = {}
    for text, factor in (own_value(options, "lr_scales") or {}).items():
        if factor < 0:
            raise UserError(f"`lr_scales` has {factor} for {text!r}. A factor must be at least 0.")
        try:
            patterns[re.compile(text)] = factor
        except re.error as error:
            raise UserError(f"`lr_scales` has {text!r}, which is no regular expression: {error}.") from error
    return patterns


def rate_scales(options: OptimizerOptions, stored_names: Mapping[K, Sequence[str]]) -> dict[K, float]:
    """The factor on the rate of each trained tensor, from the names of the tensors that it is stored as."""
    patterns, scales = scale_patterns(options), {}
    factors = {name: 1.0 for names in stored_names.values() for name in names}
    for pattern, factor in patterns.items():
        if not (found := list(filter(pattern.search, factors))):
            raise UserError(
                f"`lr_scales` has {pattern.pattern!r}, which is in the name of no trained tensor. They have "
                f"names such as {min(factors)} and {max(factors)}. A tied output layer has the embedding's."
            )
        factors |= dict.fromkeys(found, factor)
    for key, (first, *others) in stored_names.items():
        if other := next((name for name in others if factors[name] != factors[first]), None):
            raise UserError(
                f"`lr_scales` gives {first} and {other} different factors, but they are trained as one "
                "tensor. Give them the same."
            )
        scales[key] = factors[first]
    return scales


def decays(name: str, ndim: int) -> bool:
    """Whether weight decay applies to a tensor: matrices and embeddings, but never biases and norms."""
    return ndim > 1 and not name.endswith("bias") and "norm" not in name.lower()
