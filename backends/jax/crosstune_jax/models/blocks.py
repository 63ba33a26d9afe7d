"""Linear layers, embeddings and norms, with the places where an adapter attaches."""

from collections.abc import Callable

import attrs
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from crosstune_jax.cpu import bf16, tuning
from crosstune_jax.mode import Mode, keep
from crosstune_jax.models.architecture import Architecture, NormKind
from crosstune_jax.sharding import FSDP, TENSOR, by_replica, for_lookup
from crosstune_jax.weight import Label, Stack, Weight, declare


class Block(nnx.Module):
    """A part of a model. Its name, unique in the model, is transformers' where that has such a module."""

    name: str


class Factors(nnx.Module):
    """LoRA's update to one linear layer."""

    def __init__(self, a: Weight, b: Weight, scale: float, dropout: float) -> None:
        self.a, self.b, self.scale, self.dropout = a, b, scale, dropout

    def __call__(self, x: Array, mode: Mode) -> Array:
        return self.update(mode.dropout(x, self.dropout), mode)

    def update(self, x: Array, mode: Mode) -> Array:
        low = keep(product(x, self.a[...], mode))
        return product(low * self.scale, self.b[...], mode)


class Rows(nnx.Module):
    """Trained rows that stand in for some of a frozen vocabulary matrix."""

    def __init__(self, ids: tuple[int, ...], values: Weight) -> None:
        self.ids, self.values = ids, values


class Linear(Block):
    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        stack: Stack | None = None,
        transposed: bool = False,
        axes: tuple[str | None, str | None] = (TENSOR, FSDP),
    ) -> None:
        """`axes` are the mesh axes that divide the outputs and the inputs."""
        self.name, self.transposed, self.axes = name, transposed, axes
        stored, shape = (axes[::-1], (inputs, outputs)) if transposed else (axes, (outputs, inputs))
        self.weight = declare(Label(f"{name}.weight", stored, stack), shape)
        self.bias = declare(Label(f"{name}.bias", (None,), stack), (outputs,)) if bias else None
        self.factors: Factors | None = nnx.data(None)
        self.dora: Callable[[Array, Array, Mode], Array] | None = nnx.data(None)
        """In place of `factors`. It is given the matrix too, and makes the whole product."""
        self.rows: Rows | None = nnx.data(None)

    def __call__(self, x: Array, mode: Mode) -> Array:
        """[R, T, inputs] -> [R, T, outputs]"""
        matrix = self.weight[...].T if self.transposed else self.weight[...]
        dora = self.dora if mode.adapter else None
        y = product(x, matrix, mode) if dora is None else dora(x, matrix, mode)
        if mode.adapter and self.rows is not None:
            y = y.at[..., jnp.array(self.rows.ids)].set(product(x, self.rows.values[...], mode))
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        if mode.adapter and self.factors is not None:
            y += self.factors(x, mode)
        y = by_replica(y, last=TENSOR if self.axes[0] == TENSOR else None)
        return keep(y) if dora is None else y  # DoRA keeps what it makes this from.


class Embedding(Block):
    def __init__(self, name: str, rows: int, width: int, padding_id: int | None = None, scale: float = 1.0):
        self.name, self.scale = name, scale
        self.padding_id = None if padding_id is None else padding_id % rows
        self.weight = declare(Label(f"{name}.weight", (TENSOR, FSDP)), (rows, width))
        self.rows: Rows | None = nnx.data(None)

    def __call__(self, ids: Array, mode: Mode) -> Array:
        """[R, T] -> [R, T, width]"""
        x = by_replica(for_lookup(self.weight[...])[ids]).astype(jnp.float32)
        if mode.adapter and self.rows is not None:
            matches = ids[..., None] == jnp.array(self.rows.ids)
            x = jnp.where(matches.any(-1, keepdims=True), self.rows.values[...][matches.argmax(-1)], x)
        if self.padding_id is not None:
            x = jnp.where(ids[..., None] == self.padding_id, jax.lax.stop_gradient(x), x)
        return x * self.scale


class Norm(Block):
    def __init__(
        self,
        name: str,
        width: int,
        architecture: Architecture,
        stack: Stack | None = None,
        kind: NormKind | None = None,
    ) -> None:
        self.name, self.kind, self.epsilon = name, kind or architecture.norm, architecture.epsilon
        label = Label(f"{name}.weight", (None,), stack)
        self.weight = declare(label, (width,))
        self.bias = (
            declare(attrs.evolve(label, name=f"{name}.bias"), (width,)) if self.kind == "layer" else None
        )

    def __call__(self, x: Array, mode: Mode) -> Array:
        x, weight = x.astype(jnp.float32), self.weight[...].astype(jnp.float32)
        if self.kind == "layer":
            x -= x.mean(-1, keepdims=True)
        x = normalized(x, self.epsilon) * (1 + weight if self.kind == "rms_plus_one" else weight)
        return x if self.bias is None else x + self.bias[...]


def normalized(x: Array, epsilon: float) -> Array:
    """In fp32, with a root mean square of 1 along the last axis."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def named_blocks(module: nnx.Module) -> list[Block]:
    """Every block, however deeply it is wrapped."""
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Block)]


def through(block: Callable[[Array, Mode], Array] | None, x: Array, mode: Mode) -> Array:
    """`x` after a block that the family may not have."""
    return x if block is None else block(x, mode)


def product(x: Array, matrix: Array, mode: Mode) -> Array:
    """[..., inputs] and [outputs, inputs] -> [..., outputs]"""
    # With more than two dimensions, XLA's CPU backend transposes a copy of `x` to find the matrix's gradient.
    rows, matrix = x.reshape(-1, x.shape[-1]).astype(mode.dtype), matrix.astype(mode.dtype)
    if mode.dtype == jnp.bfloat16 and tuning.traces_for_one_cpu():
        flat = bf16.product(rows, matrix)
    elif mode.weight_first:
        flat = tuning.weight_first(rows, matrix)
    else:
        flat = jnp.einsum("ti,oi->to", rows, matrix)
    return flat.reshape(*x.shape[:-1], -1)
