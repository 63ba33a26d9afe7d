"""A loss that needs whole distributions, and a second model."""

from collections.abc import Mapping
from typing import Any

import attrs

from crosstune import Outputs, Trainer, TrainerConfig, option, options


@options
class DistillConfig(TrainerConfig):
    """Distillation"""

    teacher: str = option(
        default=attrs.NOTHING, help="The model to imitate. It must have the same tokenizer."
    )
    temperature: float = option(default=1.0, help="Divides the logits of both models.", above=0)
    nll_weight: float = option(default=0.0, help="The weight of `sft`'s loss, added to the KL.", at_least=0)


class DistillTrainer(Trainer):
    """Minimises KL(teacher, model) at each target. Only one chunk of either's logits exists at a time."""

    config_class = DistillConfig

    def frozen_models(self) -> Mapping[str, str]:
        return {"teacher": self.config.teacher}

    def score_logits(self, logits: Any, frozen: Mapping[str, Any], xp: Any) -> Any:
        """[C, V] -> [C]"""
        student = _log_softmax(logits / self.config.temperature, xp)
        teacher = _log_softmax(frozen["teacher"] / self.config.temperature, xp)
        return xp.sum(xp.exp(teacher) * (teacher - student), axis=-1)

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        kl, nll = outputs.scores, -outputs.logprobs
        # Softening shrinks the gradient by the square of the temperature (Hinton et al., 2015).
        return self.config.temperature**2 * kl + self.config.nll_weight * nll, {"kl": kl, "nll_loss": nll}


def _log_softmax(logits: Any, xp: Any) -> Any:
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))
