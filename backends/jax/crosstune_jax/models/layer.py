"""A layer is a mixer and a feed-forward block. One module stands for a run of like layers."""

from typing import Any

import jax
from jax import Array

from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import LayerKind, blueprint
from crosstune_jax.models.blocks import Block, named_blocks, through
from crosstune_jax.models.context import Context
from crosstune_jax.models.feed_forward import MLP
from crosstune_jax.models.mixers import Attention, Mixer
from crosstune_jax.models.site import Site


class Layer(Block):
    """A norm that the family doesn't name is None. Its blocks are called as `block(x, context, mode)`."""

    def __init__(self, site: Site, kind: LayerKind) -> None:
        self.name, self.dropouts = site.layer, site.architecture.dropouts
        self.run = tuple(layer for layer in site.stack.layers if layer is not None)
        self.mixer_norm = site.norm("attention_norm")
        self.mixer = (kind.mixer or blueprint(Attention)).build(site)
        self.mixer_out_norm = site.norm("attention_out_norm")
        self.mixer_sum_norm = site.norm("attention_sum_norm")
        self.mlp_norm = site.norm("mlp_norm")
        self.feed_forward = (kind.feed_forward or blueprint(MLP)).build(site)
        self.mlp_out_norm = site.norm("mlp_out_norm")
        self.mlp_sum_norm = site.norm("mlp_sum_norm")
        self.ending = None if kind.ending is None else kind.ending.build(site)

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        """[R, T, width] -> [R, T, width]"""
        y = self.mixer(through(self.mixer_norm, x, mode), context, mode)
        x += through(self.mixer_out_norm, mode.dropout(y, self.dropouts.attention_out), mode)
        x = through(self.mixer_sum_norm, x, mode)
        y = self.feed_forward(through(self.mlp_norm, x, mode), context, mode)
        x += through(self.mlp_out_norm, mode.dropout(y, self.dropouts.mlp_out), mode)
        x = through(self.mlp_sum_norm, x, mode)
        return x if self.ending is None else self.ending(x, context, mode)

    def cache(self, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
        """That of the mixer, which a user may have wrapped."""
        return next(b for b in named_blocks(self) if isinstance(b, Mixer)).cache(dtype)
