"""Chooses the attention kernels. A fused one must first agree with SDPA on this very device."""

import logging
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from crosstune import Registry
from crosstune.backend import Batch, Reading, build_batch
from crosstune_torch.attention.kernel import Kernel, KernelBuilder, Scores
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.attention.varlen import VarlenAttention
from crosstune_torch.checks import attempt, require_close, sample_of

logger = logging.getLogger("crosstune.torch")

WINDOW, SOFT_CAP = 20, 1.0
"""The check's, in place of a model's own, which its short sequences and small scores would never reach."""


class Usage(NamedTuple):
    """How a kind of layer calls its kernel."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    causal: bool = True
    windowed: bool = False
    capped: bool = False
    has_sinks: bool = False


@attrs.frozen(kw_only=True)
class ByLayout:
    """A `KernelBuilder` with one kernel for sequences that lie end to end, and another for prefix trees."""

    packed: type[Kernel]
    trees: type[Kernel]

    def __call__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> Kernel:
        branches = (np.diff(batch.ends) < 0).any()
        return (self.trees if branches else self.packed)(batch, device, causal=causal, window=window)


def fastest_attention(device: torch.device) -> str:
    return "flex" if device.type == "cuda" else "segments"


def has_flash_attention(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def named_kernel(name: str, device: torch.device) -> type[Kernel]:
    chosen = fastest_attention(device) if name == "auto" else name
    return Registry.get_or_raise("attention", chosen, backend="torch")  # type: ignore[no-any-return]


def choose_kernel(
    name: str, usages: Collection[Usage], device: torch.device, dtype: torch.dtype
) -> KernelBuilder:
    """The named kernel, or SDPA if it fails here. `auto` leaves plain packing to flash attention."""

    def works(kernel: type[Kernel], *, trees: bool) -> bool:
        checks = (partial(_check, kernel, usage, device, dtype, trees=trees) for usage in usages)
        if reason := next(filter(None, map(attempt, checks)), None):
            instead = "by segments" if trees else "without it"
            logger.warning(
                "%s can't train on this device (%s), so attention runs %s.", kernel.__name__, reason, instead
            )
        return not reason

    kernel = named_kernel(name, device)
    general = kernel if kernel is SegmentAttention or works(kernel, trees=True) else SegmentAttention
    tries_flash = name == "auto" and dtype != torch.float32 and has_flash_attention(device)
    if tries_flash and all(map(_suits_flash, usages)) and works(VarlenAttention, trees=False):
        return ByLayout(packed=VarlenAttention, trees=general)
    return general


def _suits_flash(usage: Usage) -> bool:
    fits = usage.key_size == usage.value_size <= 256 and usage.key_size % 8 == 0
    return fits and not usage.capped and not usage.has_sinks


def _check(
    kernel: type[Kernel], usage: Usage, device: torch.device, dtype: torch.dtype, *, trees: bool
) -> None:
    """Its values and gradients must be those of plain SDPA."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(9, size=150)
    samples = [sample_of([*prefix, i, *generator.integers(9, size=90)]) for i in range(3)]
    batch = build_batch(samples, Reading(causal=usage.causal), share=trees and usage.causal)

    def random(*shape: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).to(device, dtype)

    tokens, sinks = batch.sizes[0], [random(usage.heads)] if usage.has_sinks else []
    query = random(1, tokens, usage.heads, usage.key_size)
    key, value = (random(1, tokens, usage.key_heads, size) for size in (usage.key_size, usage.value_size))
    upstream = random(1, tokens, usage.heads, usage.value_size)
    inputs = [x.requires_grad_() for x in (query, key, value, *sinks)]
    scores = Scores(
        scale=0.8 * usage.key_size**-0.5,  # Not the default, which a kernel might take regardless.
        soft_cap=SOFT_CAP if usage.capped else None,
        sinks=sinks[0] if sinks else None,
    )

    def results(which: type[Kernel]) -> list[Tensor]:
        attend = which(batch, device, causal=usage.causal, window=WINDOW if usage.windowed else None)
        output = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scores)
        return [output, *torch.autograd.grad(output, inputs, upstream)]

    for got, expected in zip(results(kernel), results(SegmentAttention), strict=True):
        require_close(got, expected, dtype != torch.float32, "it disagrees with SDPA")
