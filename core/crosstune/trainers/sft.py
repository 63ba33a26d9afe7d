"""Supervised fine-tuning."""

from typing import ClassVar

from crosstune.config.schema import options
from crosstune.objective import Losses, Namespace, Outputs, linear_loss
from crosstune.run.options import TrainerConfig
from crosstune.trainers.base import Trainer


@options
class SFTConfig(TrainerConfig):
    """The config of `sft`, which has no keys but those of every trainer."""


class SFTTrainer(Trainer):
    """Maximises the likelihood of the targets: an assistant's turns, a completion, or all of a text."""

    config_class: ClassVar[type[TrainerConfig]] = SFTConfig

    @linear_loss
    def loss(self, outputs: Outputs, xp: Namespace) -> Losses:
        return -outputs.logprobs
