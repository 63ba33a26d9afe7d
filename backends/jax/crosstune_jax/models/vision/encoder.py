"""The side of a model that reads images."""

from collections.abc import Callable, Sequence
from typing import Any

from crosstune_jax.models.blocks import Block
from crosstune_jax.models.vision.patches import Patches, Pixels
from crosstune_jax.models.vision.projectors import Projector
from crosstune_jax.models.vision.tower import Tower


class ImageEncoder(Block):
    def __init__(
        self,
        config: Any,
        cut: Callable[[Pixels, Any], list[Patches]],
        tower: Tower,
        projector: Projector,
        *,
        tower_modules: Sequence[str] = (),
        any_size: bool = False,
    ) -> None:
        """
        Args:
            cut: From one image's pixels and the tower's config to its pieces.
            tower_modules: The tower's children, if the projector is one too.
            any_size: Pieces differ in size, and may be padded.
        """
        self.name, self.config, self.cut = f"{tower.name} and its projector", config, cut
        self.tower, self.projector, self.any_size = tower, projector, any_size
        self.tower_modules = tuple(tower_modules or [tower.name])

    @property
    def modules(self) -> tuple[str, ...]:
        return *self.tower_modules, self.projector.name

    def pieces(self, pixels: Pixels) -> list[Patches]:
        return self.cut(pixels, self.config.vision_config)
