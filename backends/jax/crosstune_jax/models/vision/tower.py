"""A vision transformer. It has an `Architecture` of its own, and so the layers that a language model has."""

from types import SimpleNamespace
from typing import Any, NoReturn

import attrs
import jax.numpy as jnp
from flax import nnx
from jax import Array

from crosstune_jax.attention.dense import dense_attention
from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import ACTIVATIONS, Architecture, Dropouts, LayerKind, refuse
from crosstune_jax.models.blocks import Block, Norm, product, through
from crosstune_jax.models.context import Context
from crosstune_jax.models.rope import Rope, Rotation
from crosstune_jax.models.runs import Layers
from crosstune_jax.models.vision.patches import Patches
from crosstune_jax.sharding import FSDP
from crosstune_jax.weight import Label, declare


def tower_architecture(
    config: Any, *, heads: int, depth: int, rope: Rope | None, **names: Any
) -> Architecture:
    """A pre-norm encoder with biases throughout. `names` are the remaining fields."""
    if config.hidden_act not in ACTIVATIONS:
        refuse(f"the tower's activation {config.hidden_act!r}")
    sizes = SimpleNamespace(hidden_size=config.hidden_size, num_attention_heads=heads)
    head_size = config.hidden_size // heads
    return Architecture(
        config=SimpleNamespace(get_text_config=lambda: sizes),
        biased=tuple(names["layer_parts"]),
        inner=config.intermediate_size,
        kv_heads=heads,
        head_size=head_size,
        kinds=(LayerKind(rope=rope),) * depth,
        scales=(head_size**-0.5,) * depth,
        activation=config.hidden_act,
        norm="layer",
        epsilon=getattr(config, "layer_norm_eps", 1e-6),
        dropouts=Dropouts(attention=getattr(config, "attention_dropout", None) or 0.0),
        causal=False,
        **names,
    )


@attrs.define(kw_only=True)
class WholePiece(Context):
    """Each row is one piece of an image, all of whose patches see each other."""

    real: Array

    def attend(self, q: Array, k: Array, v: Array, sinks: Array | None, mode: Mode) -> Array:
        return dense_attention(q, k, v, self.real, self.architecture.dropouts.attention, mode)

    def convolve(self, *_: Array) -> NoReturn:
        raise NotImplementedError

    def delta_rule(self, *_: Array) -> NoReturn:
        raise NotImplementedError


class PatchEmbedding(Block):
    """A convolution whose stride is its size, and so a product with each flattened patch."""

    def __init__(self, name: str, width: int, patch: tuple[int, ...]) -> None:
        self.name = name
        self.weight = declare(Label(f"{name}.weight", (FSDP, *[None] * len(patch))), (width, *patch))
        self.bias = declare(Label(f"{name}.bias", (None,)), (width,))

    def __call__(self, values: Array, mode: Mode) -> Array:
        matrix = self.weight[...].reshape(len(self.bias[...]), -1)
        return product(values, matrix, mode).astype(jnp.float32) + self.bias[...]


class Tower(Block):
    def __init__(self, architecture: Architecture, patch: tuple[int, ...], positions: int) -> None:
        a, names = architecture, architecture.parts
        self.name, self.architecture = a.prefix, a
        self.embed_patches = PatchEmbedding(names["embed_patches"], a.width, patch)
        self.embed_positions = declare(
            Label(f"{names['embed_positions']}.weight", (None, None)), (positions, a.width)
        )
        self.layers = Layers(a)
        self.norm = Norm(names["norm"], a.width, a) if "norm" in names else None
        self.idle: nnx.List[Any] = nnx.List()
        """What the checkpoint's tower holds and never runs. With it, both backends save the same."""

    def __call__(self, patches: Patches, mode: Mode) -> Array:
        """-> [R, P, width]"""
        a, ids, shares = self.architecture, patches.position_ids, patches.position_shares
        x = self.embed_patches(patches.values, mode)
        x += (self.embed_positions[...][ids] * shares[..., None]).sum(2)
        turns = {rope: _axial(rope, patches.places)} if (rope := a.kinds[0].rope) else {}
        context = WholePiece(architecture=a, positions=ids[..., 0], rotations=turns, real=patches.real)
        return through(self.norm, self.layers(x, context, mode), mode)


def _axial(rope: Rope, places: Array) -> Rotation:
    """Half of a head's pairs turn with the patch's row, and the others with its column."""
    cos, sin = rope.rotation(places, places)
    return cos.reshape(*places.shape[:2], -1), sin.reshape(*places.shape[:2], -1)
