"""Chooses the attention kernel. A fused one must first agree with blockwise attention on this very device."""

import inspect
import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from crosstune import Registry, UserError
from crosstune.backend import Reading, Sample, TokenSequence, build_batch
from crosstune_jax.attention.blockwise import Blockwise
from crosstune_jax.attention.cudnn import Cudnn
from crosstune_jax.attention.kernel import NO_WINDOW, Kernel, Scope, Settings, call

logger = logging.getLogger("crosstune.jax")

FASTEST = {"tpu": "splash", "gpu": "cudnn"}
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 1e-2}
"""Of the largest difference over the largest magnitude."""
TRIALS = [
    ([np.arange(200), np.r_[:70, 900:1000], np.arange(300, 420)], 150),
    ([np.arange(100), np.arange(100, 220), np.arange(300, 420)], 50),
    ([np.arange(400)], NO_WINDOW),
]
"""Token ids and a window, over several blocks: packed samples with a branch, short ones, and one alone."""


def choose_kernel(
    name: str, architecture: Settings, platform: str, dtype: Any, *, checked: Collection[tuple[int, int]]
) -> Kernel:
    """`auto` falls back with a notice; a kernel that was asked for by name is used or refused.

    The kernel is tried with each number of key heads and head size in `checked`.
    """
    # An accelerator's matrix units want larger blocks than a CPU's caches do.
    plain = Blockwise(architecture) if platform == "cpu" else Blockwise(architecture, 128)
    if (chosen := FASTEST.get(platform, "blockwise") if name == "auto" else name) == "blockwise":
        return plain
    kernel: Kernel = Registry.create("attention", chosen, architecture, backend="jax")
    reason = kernel.why_not(platform)
    if architecture.has_sinks and "sinks" not in inspect.signature(kernel).parameters:
        reason = reason or "it has no attention sinks"
    for kv_heads, head_size in checked:
        reason = reason or _disagreement(kernel, plain, dtype, kv_heads, head_size)
    if reason is None:
        return kernel
    if name != "auto":
        raise UserError(f"`attention: {name}` can't be used, because {reason}. Use `attention: auto`.")
    logger.info("Using blockwise attention and not the faster %s kernel, because %s.", chosen, reason)
    return plain


def _disagreement(kernel: Kernel, plain: Blockwise, dtype: Any, kv_heads: int, head_size: int) -> str | None:
    """Compares values and gradients on each of `TRIALS`."""
    a, tokens = plain.architecture, math.lcm(512, kernel.multiple)
    scopes = [_scope(ids, window, tokens, a.causal) for ids, window in TRIALS]
    rng, group = np.random.default_rng(0), a.heads // kv_heads
    shapes = [(tokens, heads, head_size) for heads in (2 * group, 2, 2, 2 * group)]
    inputs = [(rng.standard_normal(shape) / 2).astype(dtype) for shape in shapes]
    sinks = rng.standard_normal(2 * group, np.float32) if a.has_sinks else None

    def results(kernel: Kernel) -> list[Any]:
        @jax.jit
        def run(scope: Scope, *inputs: Any) -> Any:
            plan = kernel.plan(scope)
            out, pull = jax.vjp(lambda q, k, v, s: call(kernel, q, k, v, plan, None, s), *inputs[:3], sinks)
            return out, *pull(inputs[3])

        with jax.default_matmul_precision("highest" if dtype == jnp.float32 else None):
            found = [run(scope, *inputs) for scope in scopes]
            return [np.asarray(each, np.float32) for each in jax.tree.leaves(found)]

    try:
        found = results(kernel.in_miniature() if isinstance(kernel, Cudnn) else kernel)
    except Exception as error:  # A kernel compiler may raise anything, and there is another way to go.
        return f"it failed here ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})"
    pairs = zip(found, results(plain), strict=True)
    difference = np.max([np.abs(own - right).max() / np.abs(right).max() for own, right in pairs])
    if difference <= TOLERANCES[jnp.dtype(dtype).name]:
        return None
    return f"its results here differ from blockwise attention's by {difference:.1e}"


def _scope(ids: Sequence[Any], window: int, tokens: int, causal: bool) -> Scope:
    samples = [Sample((TokenSequence(each.astype(np.int32), each.astype(np.int32)),)) for each in ids]
    batch = build_batch(samples, Reading(causal=causal), share=causal).padded(tokens)
    return Scope(batch.ends, batch.position_ids, jnp.array(window))
