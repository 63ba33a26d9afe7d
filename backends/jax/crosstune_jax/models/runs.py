"""A model's layers as runs of like layers under `scan`, so that compiling doesn't grow with depth.

Runs that alternate, such as three recurrent layers and then one with attention, are a pattern. An outer
`scan` repeats it, and each of its runs is still compiled once.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from crosstune_jax.mode import KEPT, Mode
from crosstune_jax.models.architecture import Architecture
from crosstune_jax.models.blocks import named_blocks
from crosstune_jax.models.context import Context
from crosstune_jax.models.experts import Experts
from crosstune_jax.models.layer import Layer
from crosstune_jax.models.mixers import Attention
from crosstune_jax.models.site import Site
from crosstune_jax.sharding import by_replica
from crosstune_jax.weight import Stack

Pattern = tuple[Stack, ...]
"""For each of its runs, the layers in all its repeats."""
Carry = tuple[Array, dict[str, Any]]
"""The hidden states, and `Context.carried`."""


def patterns(kinds: Sequence[Hashable]) -> list[Pattern]:
    """Divides layers, from the first on, into the repeating patterns that each cover the most."""
    runs = [list(run) for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__)]
    found: list[Pattern] = []
    while runs:
        forms = [(kinds[run[0]], len(run)) for run in runs]
        repeating = (
            (period, repeats)
            for period in range(2, len(runs) // 2 + 1)
            for repeats in range(2, len(runs) // period + 1)
            if forms[: period * repeats] == forms[:period] * repeats
        )
        period, repeats = max(repeating, key=lambda each: each[0] * each[1], default=(1, 1))
        covered, runs = runs[: period * repeats], runs[period * repeats :]
        found.append(
            tuple(Stack(tuple(itertools.chain(*covered[i::period])), repeats) for i in range(period))
        )
    return found


class Layers(nnx.Module):
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self._build(patterns([kind.blocks for kind in architecture.kinds]))

    def divide(self, form: Callable[[str], Hashable]) -> bool:
        """Let layers share a run only if they do now and their names have one `form`. True if any part."""
        a, run_of = self.architecture, {i: n for n, layer in enumerate(self.runs) for i in layer.run}
        forms = [(run_of[i], form(f"{a.layer_prefix}.{i}")) for i in range(len(a.kinds))]
        if differs := len(set(forms)) > len(self.runs):
            self._build(patterns(forms))
        return differs

    def _build(self, found: Sequence[Pattern]) -> None:
        self.patterns, a = tuple(found), self.architecture
        self.runs = nnx.List(
            Layer(Site(a, stack, number), a.kinds[stack.layers[0] or 0])
            for number, stack in enumerate(itertools.chain(*found))
        )

    def __call__(self, x: Array, context: Context, mode: Mode) -> Array:
        """[R, T, width] through every layer. This leaves the last of `context.carried` in it."""
        for attention in self._attentions():
            context.carried |= attention.shared_placeholders(len(x), x.shape[1], mode.dtype)
        carry, mode, layers = (x, context.carried), mode.fork(), iter(self.runs)
        for pattern in self.patterns:
            carry = _scan(pattern, [next(layers) for _ in pattern], carry, context, mode)
        x, context.carried = carry
        return x

    def attention_shapes(self) -> list[tuple[int, int]]:
        """Each number of key heads and head size that some layer has."""
        return sorted({(each.kv_heads, each.head_size) for each in self._attentions()})

    def experts(self) -> dict[int, int]:
        """For each layer that has experts, in order, how many."""
        found = [(layer, b) for layer in self.runs for b in named_blocks(layer) if isinstance(b, Experts)]
        return dict(sorted((index, block.count) for layer, block in found for index in layer.run))

    def _attentions(self) -> list[Attention]:
        return [block for block in named_blocks(self) if isinstance(block, Attention)]


def _scan(pattern: Pattern, layers: Sequence[Layer], carry: Carry, context: Context, mode: Mode) -> Carry:
    graphs, states = zip(*map(nnx.split, layers), strict=True)
    indices = [jnp.array(stack.layers).reshape(stack.shape) for stack in pattern]
    policy = jax.checkpoint_policies.save_only_these_names(*([] if mode.recompute else [KEPT]))

    def one_layer(run: int, carry: Carry, sliced: tuple[Any, Array]) -> tuple[Carry, None]:
        (x, carried), (state, index) = carry, sliced
        own = attrs.evolve(context, run=layers[run].run, index=index, carried=carried)
        x = nnx.merge(graphs[run], state)(x, own, mode.at(index))
        return (by_replica(x), own.carried), None

    def one_repeat(carry: Carry, stacks: Sequence[tuple[Any, Array]]) -> tuple[Carry, None]:
        for run, stack in enumerate(stacks):
            turn = jax.checkpoint(partial(one_layer, run), prevent_cse=False, policy=policy)
            carry, _ = jax.lax.scan(turn, carry, stack)
        return carry, None

    stacks = list(zip(states, indices, strict=True))
    return (
        one_repeat(carry, stacks) if pattern[0].repeats == 1 else jax.lax.scan(one_repeat, carry, stacks)
    )[0]
