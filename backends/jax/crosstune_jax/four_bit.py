"""Frozen matrices in NF4 (Dettmers et al., QLoRA), with the values that bitsandbytes gives them on torch."""

import dataclasses
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from crosstune import UserError
from crosstune.backend import ModelSpec, Tensor
from crosstune_jax.models.blocks import Linear, named_blocks
from crosstune_jax.models.model import Model
from crosstune_jax.sharding import FSDP, weight_sharding
from crosstune_jax.tensors import to_devices
from crosstune_jax.weight import Label

BLOCK = 64
"""So many neighbours in a row share a scale: the largest of their magnitudes."""


def _quantiles(count: int) -> list[float]:
    """Of the normal distribution's upper half, from 0 to 1, as far into its tail as NF4 goes."""
    found = [NormalDist().inv_cdf(share) for share in np.linspace(0.5, 0.9677083, count)]
    return [each / found[-1] for each in found]


LEVELS = np.array([*(-each for each in _quantiles(8)[:0:-1]), *_quantiles(9)], np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """The value of a linear layer's `Weight`, whose `[...]` unpacks it. Until loaded, only shapes."""

    codes: Any
    """[*stack, rows, blocks x 32] A block's first half is in the high nibbles, and its second in the low."""
    scales: Any
    """[*stack, rows, blocks]"""
    matrix: tuple[int, int] = dataclasses.field(metadata={"static": True})
    """Outputs and inputs. Unless the inputs are whole blocks, each row of `codes` is a single block."""
    transposed: bool = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-2], *(self.matrix[::-1] if self.transposed else self.matrix)

    def __getitem__(self, index: Any) -> Array:
        pairs = jnp.reshape(self.codes, (*self.scales.shape, BLOCK // 2))
        codes = jnp.concatenate([pairs >> 4, pairs & 15], -1)
        # Unlike a lookup, this is elementwise, and so fuses with its neighbours.
        levels = jax.lax.select_n(codes, *(jnp.full(codes.shape, level) for level in LEVELS))
        values, stack = (levels * self.scales[..., None]).astype(self.dtype), self.scales.shape[:-2]
        if self.matrix[1] % BLOCK:
            values = values.reshape(*stack, -1)[..., : math.prod(self.matrix)]
        matrix: Array = values.reshape(*stack, *self.matrix)
        return (matrix.mT if self.transposed else matrix)[index]

    def of(self, tensor: Tensor) -> "Packed":
        """One tensor of the stack, packed on the host."""
        flat = (tensor.T if self.transposed else tensor).astype(self.dtype).astype(np.float32).ravel()
        blocks = np.pad(flat, (0, -len(flat) % BLOCK)).reshape(*self.scales.shape[-2:], BLOCK)
        scales = np.abs(blocks).max(-1)
        blocks *= 1 / np.maximum(scales, np.finfo(np.float32).tiny)[..., None]
        high, low = np.split(
            np.digitize(blocks, (LEVELS[1:] + LEVELS[:-1]) / 2, True).astype(np.uint8), 2, -1
        )
        return dataclasses.replace(self, codes=(high << 4 | low).reshape(len(scales), -1), scales=scales)

    def rounded(self, tensor: Tensor) -> Tensor:
        """What one tensor of the stack becomes."""
        return np.asarray(self.of(tensor)[...])

    def filled(self, label: Label, read: Callable[[str], Tensor]) -> "Packed":
        scales = {}

        def codes(name: str) -> Any:
            packed = self.of(read(name))
            scales[name] = packed.scales
            return packed.codes

        on_devices = to_devices(label, self.codes, codes), to_devices(label, self.scales, scales.__getitem__)
        return dataclasses.replace(self, codes=on_devices[0], scales=on_devices[1])


def layers_to_pack(model: Model, spec: ModelSpec) -> list[Linear]:
    """Those of the body, but for a tower's, a projector's and any that the adapter trains whole."""
    if isinstance(spec.native, Model):
        raise UserError("`load_in_4bit` can't change a loaded module. Give the model's name or folder.")
    if spec.quantization.get("load_in_4bit"):
        raise UserError(
            "This model is stored in 4 bits, and jax would round it again. Remove `load_in_4bit`, name the "
            "unquantised model, or use `--backend torch`."
        )
    for_images = model.image_encoder.modules if model.image_encoder else ()
    copied = {copy.label.replaces for copy in model.copies}
    return [
        block
        for block in named_blocks(model)
        if isinstance(block, Linear) and block.weight.label.name not in copied
        if block.name.startswith(f"{model.architecture.prefix}.") and not block.weight.label.is_in(for_images)
    ]


def pack(layer: Linear, mesh: Mesh) -> None:
    """Of an outline that has been placed."""
    label, plain = layer.weight.label, layer.weight.get_value()
    outputs, inputs = plain.shape[-2:][:: -1 if layer.transposed else 1]
    rows, blocks = (-(-outputs * inputs // BLOCK), 1) if inputs % BLOCK else (outputs, inputs // BLOCK)

    def shaped(columns: int, dtype: Any, axes: tuple[str | None, ...]) -> Any:
        shape = *plain.shape[:-2], rows, columns
        sharding = weight_sharding(mesh, attrs.evolve(label, axes=axes), shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    codes = shaped(blocks * BLOCK // 2, jnp.uint8, (FSDP, None) if inputs % BLOCK else layer.axes)
    scales = shaped(blocks, jnp.float32, (FSDP, None))
    layer.weight.set_value(Packed(codes, scales, (outputs, inputs), layer.transposed, plain.dtype))
