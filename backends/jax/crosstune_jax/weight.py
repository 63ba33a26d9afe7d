"""A parameter that knows its name in transformers, so that no table of names is needed."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from crosstune.backend import ADAPTER_PREFIX

M = TypeVar("M", bound=nnx.Module)
Values = dict[str, Array]
"""Arrays by `Label.name`."""
Index = tuple[int, ...]


@attrs.frozen
class Stack:
    """The leading axes of a weight that several layers each have a slice of."""

    layers: tuple[int | None, ...]
    """The layer that each slice belongs to; None for a slice that only holds a place."""
    repeats: int = 1
    """How often the pattern that these layers are part of repeats. Above 1, it is an axis of its own."""

    @property
    def shape(self) -> tuple[int, ...]:
        count = len(self.layers)
        return (count,) if self.repeats == 1 else (self.repeats, count // self.repeats)


@attrs.frozen
class Label:
    name: str
    """In a stack, braces stand for the layer. They hold a number that tells a model's later stacks apart."""
    axes: tuple[str | None, ...]
    """For each dimension of one tensor, the mesh axis that divides it."""
    stack: Stack | None = None
    in_adapter: bool = False
    replaces: str | None = None
    """The base weight that this one is a trained copy of."""
    always_fp32: bool = False
    """Even when it is frozen under `precision: bf16`."""
    is_buffer: bool = False
    """It is stored with the weights, and never trained."""

    def is_in(self, modules: Collection[str]) -> bool:
        """Whether one of these modules has the weight, as its own or as its part of an adapter."""
        return self.name.removeprefix(ADAPTER_PREFIX).startswith(tuple(f"{module}." for module in modules))

    def tensors(self) -> Iterator[tuple[Index, str]]:
        """Each tensor's index in the stack, and its name."""
        if self.stack is None:
            yield (), self.name
            return
        for index, layer in zip(np.ndindex(self.stack.shape), self.stack.layers, strict=True):
            if layer is not None:
                yield index, in_layer(self.name, layer)


def in_layer(name: str, layer: int | None) -> str:
    """What a stack's module or weight is called in one layer."""
    return re.sub(r"\{\d*\}", str(layer), name)


class Weight(nnx.Param[Any]):
    """Its value has transformers' layout, after the axes of its stack. Until loaded, only a shape."""

    label: Label

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return tuple(self.get_value().shape[-len(self.label.axes) :])


def declare(label: Label, shape: tuple[int, ...]) -> Weight:
    stack = () if label.stack is None else label.stack.shape
    return Weight(jax.ShapeDtypeStruct((*stack, *shape), jnp.float32), label=label)


def weights(module: nnx.Module) -> dict[str, Weight]:
    """Every weight by name, a tied one once."""
    return {node.label.name: node for _, node in nnx.iter_graph(module) if isinstance(node, Weight)}


def bind(module: M, values: Mapping[str, Array]) -> M:
    """A copy of `module` in which the named weights have these values."""
    copy = nnx.clone(module)
    for name, weight in weights(copy).items():
        if name in values:
            weight.set_value(values[name])
    return copy
