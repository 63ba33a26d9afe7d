"""Runs the MLPs of a long micro-batch on a part of its tokens at a time."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from crosstune_torch.body import Body, Inputs
from crosstune_torch.recurrent.mixer import replaced

TILED_ABOVE = 16_384
"""Tiling costs the MLPs one more forward pass. Only a long sequence makes a micro-batch larger than this."""
TILES = 8
"""A fixed count, so that a compiled block serves every length."""


@contextmanager
def tiling(body: Body, inputs: Inputs) -> Iterator[None]:
    """Must span the backward pass too, which recomputes checkpointed layers."""
    # Of a model that runs flat, the probe has shown that only attention and mixers look across tokens.
    is_long = body.is_flat(inputs) and inputs.device.sizes[0] > TILED_ABOVE
    with ExitStack() as stack:
        for mlp in _dense_mlps(body) if is_long else ():
            stack.enter_context(replaced(mlp, partial(_tiled, mlp.forward)))
        yield


def _dense_mlps(body: Body) -> list[nn.Module]:
    found = (getattr(block, name, None) for block in body.blocks for name in ("mlp", "feed_forward"))
    return [mlp for mlp in found if mlp is not None and _is_dense(mlp, body)]


def _is_dense(mlp: nn.Module, body: Body) -> bool:
    """A router's choices are counted once a layer, so a mixture of experts stays whole."""
    mixers = [mixer.module for mixer in body.mixers]
    parts = mlp.named_modules()
    if any("expert" in name or "router" in name or part in mixers for name, part in parts):
        return False
    return len(inspect.signature(mlp.forward).parameters) == 1


def _tiled(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    tiles = x.tensor_split(TILES, dim=-2)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=-2)
