"""From a tower's states [R, P, width] to features [R, rows, the text's width], of which there are fewer."""

import math

import jax
from jax import Array

from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import Architecture
from crosstune_jax.models.blocks import Block, Linear, Norm, product
from crosstune_jax.sharding import FSDP, TENSOR
from crosstune_jax.weight import Label, declare


class Projector(Block):
    merged: int
    """How many patches make one row."""

    def __call__(self, x: Array, mode: Mode) -> Array:
        raise NotImplementedError

    def rows(self, patches: int) -> int:
        return patches // self.merged


class PixelShuffle(Projector):
    """Idefics3's: each square of patches side by side, through one matrix."""

    def __init__(self, name: str, tower: Architecture, width: int, side: int) -> None:
        self.name, self.side, self.merged = name, side, side**2
        self.out = Linear(f"{name}.modality_projection.proj", tower.width * side**2, width, bias=False)

    def __call__(self, x: Array, mode: Mode) -> Array:
        squares = _squares(x, self.side)
        return self.out(squares.reshape(*squares.shape[:2], -1), mode)


class Pooling(Projector):
    """Gemma 3's: the mean of each square of patches, normalised and through one matrix."""

    def __init__(self, name: str, tower: Architecture, width: int, side: int) -> None:
        self.name, self.side, self.merged = name, side, side**2
        self.norm = Norm(f"{name}.mm_soft_emb_norm", tower.width, tower, kind="rms_plus_one")
        self.weight = declare(
            Label(f"{name}.mm_input_projection_weight", (FSDP, TENSOR)), (tower.width, width)
        )

    def __call__(self, x: Array, mode: Mode) -> Array:
        return product(self.norm(_squares(x, self.side).mean(2), mode), self.weight[...].T, mode)


class Merger(Projector):
    """Qwen's: consecutive patches side by side, through an MLP."""

    def __init__(self, name: str, tower: Architecture, width: int, side: int) -> None:
        self.name, self.merged, inner = name, side**2, tower.width * side**2
        self.norm = Norm(f"{name}.norm", tower.width, tower)
        self.up = Linear(f"{name}.linear_fc1", inner, inner, bias=True)
        self.down = Linear(f"{name}.linear_fc2", inner, width, bias=True, axes=(FSDP, TENSOR))

    def __call__(self, x: Array, mode: Mode) -> Array:
        x = self.norm(x, mode).reshape(len(x), self.rows(x.shape[1]), -1)
        return self.down(jax.nn.gelu(self.up(x, mode), approximate=False), mode)


def _squares(x: Array, side: int) -> Array:
    """A square grid [R, P, width] -> [R, P / side², side², width]"""
    count = math.isqrt(x.shape[1]) // side
    grid = x.reshape(len(x), count, side, count, side, -1).swapaxes(2, 3)
    return grid.reshape(len(x), count**2, side**2, -1)
