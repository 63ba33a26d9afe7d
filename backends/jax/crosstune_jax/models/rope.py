"""Rotary position embeddings, with each scaling that transformers has."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array

Rotation = tuple[Array, Array]
"""Cosines and sines, each [R, T, pairs]."""


@attrs.frozen(kw_only=True)
class Rope:
    settings: Mapping[str, Any] = attrs.field(hash=False)
    """One entry of the config's `rope_parameters`, into which transformers folds the older spellings."""
    head_size: int
    longest: int
    """The config's `max_position_embeddings`."""

    @property
    def size(self) -> int:
        """How many of a head's channels turn."""
        return int(self.head_size * self.settings.get("partial_rotary_factor", 1.0))

    @property
    def original(self) -> int:
        return int(self.settings.get("original_max_position_embeddings") or self.longest)

    @property
    def factor(self) -> float:
        return float(self.settings.get("factor") or self.longest / self.original)

    def rotation(self, positions: Array, lengths: Array) -> Rotation:
        """For tokens at `positions` [R, T] of sequences that are `lengths` [R, T] long."""
        frequencies, gain = SCALINGS[self.settings["rope_type"]](self, lengths[..., None])
        angles = positions[..., None].astype(jnp.float32) * jnp.asarray(frequencies, jnp.float32)
        return gain * jnp.cos(angles), gain * jnp.sin(angles)

    def multi_axis_rotation(self, positions: Array, lengths: Array, sections: Sequence[int]) -> Rotation:
        """For `positions` [R, T, 3]. Pairs take the axes in turn, and time for one that is used up."""
        cos, sin = self.rotation(positions, lengths[..., None])
        pairs = np.arange(cos.shape[-1])
        axes = np.where(pairs // 3 < np.array(sections)[pairs % 3], pairs % 3, 0)
        return cos[:, :, axes, pairs], sin[:, :, axes, pairs]


def rotate(x: Array, rotation: Rotation | None) -> Array:
    """Turn [R, T, heads, size]. Channel `i` pairs with `i + pairs`, and any after those stay as they are."""
    if rotation is None:
        return x
    cos, sin = (table[:, :, None] for table in rotation)
    pairs = cos.shape[-1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    turned = [first * cos - second * sin, second * cos + first * sin, rest]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


Scaled = tuple[Any, float]
"""Frequencies [..., pairs], and a gain on the cosines and sines."""


def _plain(rope: Rope, size: int | None = None) -> Any:
    size = size or rope.size
    # In fp32 like transformers: at long positions the last bit of a frequency shows in the logits.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return 1 / (float(rope.settings["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)


def _proportional(rope: Rope, lengths: Array) -> Scaled:
    frequencies = _plain(rope, rope.head_size) / rope.settings.get("factor", 1.0)
    frequencies[rope.size // 2 :] = 0
    return frequencies, 1.0


def _dynamic(rope: Rope, lengths: Array) -> Scaled:
    stretch = 1 + rope.factor * jnp.maximum(lengths - rope.longest, 0) / rope.longest
    return _plain(rope) / stretch ** (np.arange(0, rope.size, 2) / (rope.size - 2)), 1.0


def _longrope(rope: Rope, lengths: Array) -> Scaled:
    short, long = (_plain(rope) / np.float32(rope.settings[key]) for key in ("short_factor", "long_factor"))
    gain = rope.settings.get("attention_factor")
    if gain is None:
        gain = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(rope.original))
    return jnp.where(lengths > rope.original, long, short), gain


def _llama3(rope: Rope, lengths: Array) -> Scaled:
    plain = _plain(rope)
    low, high = rope.settings["low_freq_factor"], rope.settings["high_freq_factor"]
    turns = rope.original * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    return kept * plain + (1 - kept) * plain / rope.factor, 1.0


def _yarn(rope: Rope, lengths: Array) -> Scaled:
    settings, plain = rope.settings, _plain(rope)

    def pair_that_turns(times: float) -> float:
        return rope.size * math.log(rope.original / (times * 2 * math.pi), settings["rope_theta"]) / 2

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    low, high = (
        pair_that_turns(settings.get("beta_fast") or 32),
        pair_that_turns(settings.get("beta_slow") or 1),
    )
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.size - 1)
    slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    if (gain := settings.get("attention_factor")) is None:
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        gain = magnitude(above) / magnitude(below) if above and below else magnitude(1)
    return slowed * plain / rope.factor + (1 - slowed) * plain, gain


SCALINGS: dict[str, Callable[[Rope, Array], Scaled]] = {
    "default": lambda rope, lengths: (_plain(rope), 1.0),
    "linear": lambda rope, lengths: (_plain(rope) / rope.factor, 1.0),
    "proportional": _proportional,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "llama3": _llama3,
    "yarn": _yarn,
}
