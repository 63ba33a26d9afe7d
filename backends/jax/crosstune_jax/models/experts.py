"""Experts and their router. Every token reaches every expert that it chose: there is no capacity."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from crosstune_jax.grouped import Groups, grouped_product, permuted
from crosstune_jax.mode import Mode, keep
from crosstune_jax.models.architecture import ACTIVATIONS
from crosstune_jax.models.blocks import Block, Factors, product
from crosstune_jax.models.context import Context
from crosstune_jax.models.site import Site
from crosstune_jax.sharding import FSDP, TENSOR, TOKENS, by_replica, on_each_device
from crosstune_jax.weight import Label, Weight, declare

Gate = Callable[[Array], Array]
"""An expert's non-linearity: [N, 2 * inner] -> [N, inner]."""


class Routing(NamedTuple):
    """What the routers did with a round's tokens, each weighted by `Context.token_counts`."""

    tokens: Array
    """[layers, experts] How many chose each."""
    probabilities: Array
    """[experts] Summed over tokens and layers."""


class Router(Block):
    """To transformers and PEFT it is a bare parameter, and not a linear layer."""

    def __init__(self, site: Site, experts: int) -> None:
        a = site.architecture
        self.name = site.name("router")
        self.weight = site.tensor("router", experts, a.width, suffix=".weight")
        self.bias = nnx.data(site.tensor("router", experts, suffix=".bias") if "router" in a.biased else None)
        self.factors: Factors | None = nnx.data(None)

    def __call__(self, x: Array, mode: Mode) -> Array:
        """[R, T, width] -> fp32 logits [R, T, experts]"""
        exact = Mode(dtype=jnp.float32)
        logits = product(x, self.weight[...], exact)
        if mode.adapter and self.factors is not None:
            logits += self.factors(x, exact)
        return keep(by_replica(logits if self.bias is None else logits + self.bias[...]))


def top_experts(logits: Array, active: int, context: Context, *, renormalize: bool) -> tuple[Array, Array]:
    """[R, T, experts] -> each token's experts and their weights, both [R, T, active]."""
    chosen = keep(jax.lax.top_k(jax.lax.stop_gradient(logits), active)[1])
    is_chosen = chosen[..., None] == jnp.arange(logits.shape[-1])
    probabilities = jax.nn.softmax(logits)
    if context.token_counts is not None:
        counts, (tokens, summed) = context.token_counts[..., None], context.carried["routing"]
        context.carried["routing"] = Routing(
            tokens.at[context.index].set(jnp.where(is_chosen.any(2), counts, 0).sum((0, 1))),
            summed + (counts * probabilities).sum((0, 1)),
        )
    weights = jnp.where(is_chosen, probabilities[..., None, :], 0).sum(-1)
    return chosen, weights / weights.sum(-1, keepdims=True) if renormalize else weights


class ExpertFactors(nnx.Module):
    """LoRA on each expert, as PEFT stores it: [experts * rank, inputs] and [outputs, rank * experts]."""

    def __init__(self, a: Weight, b: Weight, scale: float) -> None:
        self.a, self.b, self.scale = a, b, scale

    def __call__(self, x: Array, groups: Groups) -> Array:
        a, b, experts = self.a[...], self.b[...], len(groups.sizes)
        low = keep(grouped_product(x, a.reshape(experts, -1, a.shape[1]), groups.sizes, False))
        return grouped_product(low * self.scale, b.reshape(len(b), -1, experts).T, groups.sizes, True)


class ExpertLinear(Block):
    """A matrix for each expert, in one tensor [experts, outputs, inputs], or transposed."""

    def __init__(self, site: Site, part: str, shape: tuple[int, int, int], transposed: bool) -> None:
        experts, outputs, inputs = self.shape = shape
        self.name, self.transposed = f"{site.name('experts')}.{part}", transposed
        stored = (experts, inputs, outputs) if transposed else shape
        self.weight = declare(Label(self.name, (None, TENSOR, FSDP), site.stack), stored)
        bias = site.tensor("experts", experts, outputs, suffix=f".{part}_bias")
        self.bias = nnx.data(bias if "experts" in site.architecture.biased else None)
        self.factors: ExpertFactors | None = nnx.data(None)

    def __call__(self, x: Array, groups: Groups, mode: Mode, scales: Array | None = None) -> Array:
        """[N, inputs], sorted by expert -> [N, outputs], each row times its one of `scales` [N, 1]."""
        # Scaling the inputs spares the backward pass the outputs.
        x = (x if scales is None else x * scales).astype(mode.dtype)
        y = grouped_product(x, self.weight[...], groups.sizes, self.transposed)
        if self.bias is not None:
            bias = self.bias[...][groups.members]
            y += (bias if scales is None else bias * scales).astype(y.dtype)
        if mode.adapter and self.factors is not None:
            y += self.factors(x, groups)
        return y


class Experts(Block):
    def __init__(
        self, site: Site, experts: int, inner: int, *, gate: Gate | None = None, transposed: bool = False
    ) -> None:
        """By default, the first half of `gate_up` goes through the family's activation and gates the rest."""
        a = site.architecture
        self.name, self.count, self.gate = site.name("experts"), experts, gate or Halves(a.activation)
        self.gate_up = ExpertLinear(site, "gate_up_proj", (experts, 2 * inner, a.width), transposed)
        self.down = ExpertLinear(site, "down_proj", (experts, a.width, inner), transposed)

    def __call__(self, x: Array, chosen: Array, weights: Array, mode: Mode) -> Array:
        """[R, T, width], and twice [R, T, active] -> the weighted sum of the chosen experts' outputs.

        A device gathers one layer's experts and runs its own tokens, which the tensor axis divides too.
        """
        graph, state = nnx.split(self)

        def local(tokens: tuple[Array, Array, Array], _: None, state: Any) -> Array:
            flat = (each.reshape(-1, each.shape[-1]) for each in tokens)
            return nnx.merge(graph, state).of_tokens(*flat, mode=mode).reshape(tokens[0].shape)

        run = on_each_device(local, [(*TOKENS, TENSOR)], x.shape[:2])
        return keep(by_replica(run((x, chosen, weights), None, state)))

    def of_tokens(self, x: Array, chosen: Array, weights: Array, *, mode: Mode) -> Array:
        groups = Groups.of(chosen.reshape(-1), self.count)
        rows = permuted(
            jnp.repeat(x.astype(mode.dtype), chosen.shape[1], axis=0), groups.order, groups.places
        )
        scales = permuted(weights.reshape(-1, 1), groups.order, groups.places)
        y = self.down(self.gate(keep(self.gate_up(rows, groups, mode))), groups, mode, scales)
        return permuted(y, groups.places, groups.order).reshape(*chosen.shape, -1).sum(1, dtype=jnp.float32)


@attrs.frozen
class Halves:
    activation: str

    def __call__(self, gate_up: Array) -> Array:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        return ACTIVATIONS[self.activation](gate) * up
