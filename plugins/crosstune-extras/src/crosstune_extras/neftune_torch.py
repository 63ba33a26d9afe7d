"""Reaching the native model on torch: it is transformers' own, or PEFT's wrapper of it."""

from typing import Any

import torch

from crosstune import Run, SFTTrainer
from crosstune_extras.neftune import NEFTuneConfig


class TorchNEFTuneTrainer(SFTTrainer):
    config_class = NEFTuneConfig

    def adapt_model(self, model: Any) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        # A model that the user loaded may be trained again, and must not get the noise twice.
        if not hasattr(model, "neftune"):
            model.neftune = _Noise()
            model.base_model.register_forward_pre_hook(model.neftune.note_positions, with_kwargs=True)
            model.get_input_embeddings().register_forward_hook(model.neftune.add)
        model.neftune.alpha = self.config.neftune_noise_alpha

    def on_end(self, run: Run) -> None:
        run.model.neftune.alpha = 0.0


class _Noise:
    alpha = 0.0
    positions: torch.Tensor | None = None
    """[1, T] Of the pass in progress. None when the engine runs one sample at a time."""

    def note_positions(self, _module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        self.positions = kwargs.get("position_ids")

    def add(self, module: torch.nn.Module, _args: Any, embedded: torch.Tensor) -> torch.Tensor:
        """[1, T, width]"""
        if not (module.training and self.alpha):
            return embedded
        _, tokens, width = embedded.shape
        positions = torch.arange(tokens) if self.positions is None else self.positions[0]
        samples = torch.cumsum(positions == positions[0], 0).to(embedded.device)
        bound = self.alpha / torch.sqrt(torch.bincount(samples)[samples] * width)
        return embedded + (torch.empty_like(embedded).uniform_(-1, 1) * bound[:, None]).to(embedded.dtype)
