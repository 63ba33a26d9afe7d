"""Gives a model its images: each through the tower once, or else as the model's own forward pass has it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from crosstune.backend import Image, ImageTokens, Vision
from crosstune_torch.checks import UnsupportedError
from crosstune_torch.tensors import to_device
from crosstune_torch.towers import base_of

Arguments = dict[str, Any]
WholeImages = Literal["never", "always", "in windows"]


@attrs.define(eq=False)
class Tower:
    model: Any
    vision: Vision
    modules: list[nn.Module]
    """The tower's and the projector's."""
    is_flat: bool = True
    """False if only the model's own forward pass puts its images in the right way."""
    whole_images: WholeImages = "never"
    """Where an image's tokens see all of it."""

    def sees_whole_images(self, window: int | None) -> bool:
        return self.whole_images == "always" or (self.whole_images == "in windows" and window is not None)

    @contextmanager
    def showing(self, images: Sequence[Image], tokens: ImageTokens, arguments: Arguments) -> Iterator[None]:
        """For a flat batch. The model takes it all for text, and its decoder then gets the features."""
        device = arguments["input_ids"].device
        if hasattr(base_of(self.model), "get_rope_index"):  # The first of the four axes is the text's own.
            rope = to_device(tokens.rope_positions.T[:, None], device)
            arguments["position_ids"] = torch.cat([arguments["position_ids"][None], rope])
        if not images:
            yield
            return
        is_image = tokens.rows >= 0
        slots, rows = (to_device(x, device) for x in (np.flatnonzero(is_image), tokens.rows[is_image]))
        first, *deeper = torch.cat([self.features(image) for image in images])[rows].unbind(1)

        def place(_module: nn.Module, ordered: Any, named: Arguments) -> Any:
            embedded = named["inputs_embeds"]
            named["inputs_embeds"] = embedded.index_copy(1, slots, first[None].to(embedded.dtype))
            if deeper:
                named |= {
                    "visual_pos_masks": to_device(is_image[None], device),
                    "deepstack_visual_embeds": deeper,
                }
            return ordered, named

        with self.model.get_decoder().register_forward_pre_hook(place, with_kwargs=True):
            yield

    def features(self, image: Image) -> Tensor:
        """[tokens, levels, width] Qwen3-VL adds its later levels to the outputs of its first layers."""
        if not self.vision.frozen:
            return self._computed(image)
        if (kept := self.vision.kept.get(image)) is not None:
            return to_device(kept, self.model.device)
        with torch.no_grad():
            features = self._computed(image)
        self.vision.kept.put(image, features.cpu().numpy())
        return features

    def own_arguments(self, images: Sequence[Image], is_image: Tensor) -> Arguments:
        """For the model's own forward pass over one sequence."""
        taken = inspect.signature(base_of(self.model).forward).parameters
        types = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in taken), None)
        pixels = self.vision.pixels(images[0]) if len(images) == 1 else self.vision.processor.pixels(images)
        return self._on_device(pixels) | ({types: is_image.long()} if types else {})

    def zero(self) -> Tensor | float:
        """In a loss, this gives every trained weight a gradient, as other ranks' images may have done."""
        trained = (each for module in self.modules for each in module.parameters() if each.requires_grad)
        return 0.0 * sum((each.flatten()[0].float() for each in trained), 0.0)

    def _computed(self, image: Image) -> Tensor:
        with self._without_dropout() if self.vision.freeze_tower else nullcontext():
            made = base_of(self.model).get_image_features(
                **self._on_device(self.vision.pixels(image)), return_dict=True
            )
        levels = [made.pooler_output, *(getattr(made, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat(list(each)).reshape(-1, each[0].shape[-1]) for each in levels], 1)
        if len(features) != image.tokens:
            raise UnsupportedError(f"it has {len(features)} features for an image of {image.tokens} tokens")
        return features.float()

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        still = [m for m in self.modules if m.training and not any(p.requires_grad for p in m.parameters())]
        for module in still:
            module.eval()
        try:
            yield
        finally:
            for module in still:
                module.train()

    def _on_device(self, pixels: Arguments) -> Arguments:
        return {name: to_device(array, self.model.device) for name, array in pixels.items()}


def in_order(images: Sequence[Image], rows: Any) -> list[Image]:
    """The images that these of a batch's `ImageTokens.rows` hold, as often as they occur."""
    starting = dict(zip(accumulate((image.tokens for image in images), initial=0), images, strict=False))
    return [starting[row] for row in rows[rows >= 0].tolist() if row in starting]
