"""On the host, from a processor's pixels to a tower's input: one piece for each tile, or for the image."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from crosstune.backend import Tensor

Pixels = Mapping[str, Tensor]


class Patches(NamedTuple):
    """P patches that attend to each other. Inside a program, each array has a leading axis of R replicas."""

    values: Any
    """[P, values in a patch]"""
    real: Any
    """[P] False for padding, which no patch sees."""
    position_ids: Any
    """[P, taps] The rows of the position embedding that are mixed."""
    position_shares: Any
    """[P, taps]"""
    places: Any = None
    """[P, 2] Row and column, for a tower that has RoPE."""

    def padded(self, count: int) -> "Patches":
        def pad(array: Tensor) -> Tensor:
            return np.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))

        return Patches._make(None if each is None else pad(each) for each in self)


def siglip_tiles(pixels: Pixels, config: Any) -> list[Patches]:
    def piece(tile: Tensor) -> Patches:
        values = _cut(tile, config.patch_size)
        return _looked_up(values, np.ones(values.shape[:2], bool), np.arange(values[..., 0].size))

    return list(map(piece, pixels["pixel_values"]))


def idefics3_tiles(pixels: Pixels, config: Any) -> list[Patches]:
    """transformers drops tiles of zeros, which pad a batch of images. One image has no such padding."""
    size, tiles = config.patch_size, pixels["pixel_values"][0]
    side, masks = config.image_size // size, pixels.get("pixel_attention_mask")

    def piece(tile: Tensor, mask: Tensor) -> Patches:
        real = _cut(mask[None], size).sum(-1) > 0
        rows, columns = _stretched(real[:, 0], side), _stretched(real[0], side)
        return _looked_up(_cut(tile, size), real, np.where(real, rows[:, None] * side + columns, 0))

    return list(map(piece, tiles, np.ones_like(tiles[:, 0], bool) if masks is None else masks[0]))


def qwen_image(pixels: Pixels, config: Any) -> list[Patches]:
    """The processor has cut the patches, and put next to each other those that will be merged."""
    _, height, width = pixels["image_grid_thw"][0]
    merge, side = config.spatial_merge_size, int(config.num_position_embeddings**0.5)
    blocks = np.indices((height, width), np.int32).reshape(2, height // merge, merge, width // merge, merge)
    places = blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
    rows, row_shares = _interpolated(places[:, 0], height, side)
    columns, column_shares = _interpolated(places[:, 1], width, side)
    ids = (rows[:, :, None] * side + columns[:, None]).reshape(-1, 4)
    shares = (row_shares[:, :, None] * column_shares[:, None]).reshape(-1, 4)
    values = pixels["pixel_values"].astype(np.float32, copy=False)
    return [Patches(values, np.ones(len(places), bool), ids, shares, places)]


def _cut(tile: Tensor, size: int) -> Tensor:
    """[channels, H, W] -> [H // size, W // size, channels * size * size]"""
    rows, columns = tile.shape[1] // size, tile.shape[2] // size
    grid = tile[:, : rows * size, : columns * size].reshape(-1, rows, size, columns, size)
    return grid.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)


def _looked_up(values: Tensor, real: Tensor, ids: Tensor) -> Patches:
    flat = values.reshape(real.size, -1).astype(np.float32, copy=False)
    return Patches(
        flat, real.ravel(), ids.reshape(-1, 1).astype(np.int32), np.ones((real.size, 1), np.float32)
    )


def _stretched(real: Tensor, side: int) -> Tensor:
    """Spreads the real patches of one axis over `side` positions. In fp32, since the rounding picks some."""
    fractions = np.arange(len(real), dtype=np.float32) * (1 / np.float32(real.sum()))
    boundaries = (np.arange(1, side) / side).astype(np.float32)
    return np.searchsorted(boundaries, fractions, side="right")


def _interpolated(places: Tensor, length: int, side: int) -> tuple[Tensor, Tensor]:
    """The two neighbours [P, 2] among `side` positions, and their shares. The ends of the axes meet."""
    exact = places.astype(np.float32) * np.float32(side - 1) / np.float32(max(length - 1, 1))
    beyond, before = np.modf(exact)
    neighbours = np.minimum(before[:, None] + [0, 1], side - 1).astype(np.int32)
    return neighbours, np.stack([1 - beyond, beyond], -1)
