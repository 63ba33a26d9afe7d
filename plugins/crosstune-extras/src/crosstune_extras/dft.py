"""A weight that comes from the model, and has no gradient."""

from typing import Any

from crosstune import Outputs, SFTTrainer


class DFTTrainer(SFTTrainer):
    """Dynamic fine-tuning: `sft`, with each target's loss scaled by the probability that it has now."""

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        nll = -outputs.logprobs
        return outputs.stop_gradient(xp.exp(-nll)) * nll, {"nll_loss": nll}
