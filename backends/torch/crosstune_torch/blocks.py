"""Runs a model's blocks as an accelerator needs: compiled, on half-precision weights, and some recomputed."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from crosstune_torch.body import Body
from crosstune_torch.checks import logger
from crosstune_torch.compiling import CompileError, run_compiled
from crosstune_torch.half_weights import HalfWeights
from crosstune_torch.recurrent.mixer import replaced

Forward = Callable[..., Any]


class Blocks:
    """A block has another `forward` only while a micro-batch runs, so generation is never compiled.

    Its hooks, FSDP's among them, and its checkpoint stay outside the compiled code. One graph then serves
    with and without recomputation, and a graph break inside a block costs no more than that break.
    """

    def __init__(self, body: Body, device: torch.device, half: torch.dtype | None) -> None:
        """Trained matrices are cast to `half`. Uncompiled on a CPU, the blocks are left as they are."""
        self._body = body
        blocks = body.blocks if body.compiled or device.type != "cpu" else []
        self._weights = {block: HalfWeights(block, half) for block in blocks}

    @contextmanager
    def running(self, recomputed: float = 0.0) -> Iterator[None]:
        """Of the blocks that transformers would checkpoint, only this share is, evenly spread."""
        with ExitStack() as stack:
            for index, block in enumerate(self._weights):
                recomputes = False
                if isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing:
                    recomputes = math.ceil(recomputed * (index + 1)) > math.ceil(recomputed * index)
                    block.gradient_checkpointing = False
                    stack.callback(setattr, block, "gradient_checkpointing", True)
                stack.enter_context(replaced(block, partial(self._forward, block, block.forward, recomputes)))
            yield

    def end_step(self) -> None:
        for weights in self._weights.values():
            weights.forget()

    def _forward(self, block: nn.Module, own: Forward, recomputes: bool, /, *args: Any, **kwargs: Any) -> Any:
        compiled = self._body.compiled  # A recomputation must take the path that the first pass took.

        def run(*args: Tensor) -> Any:
            nonlocal compiled
            with self._weights[block].in_place(keep=block.training and not recomputes):
                try:
                    if compiled:
                        return run_compiled(_call, own, args, kwargs)
                except CompileError as error:
                    compiled = self._body.compiled = False
                    _report(error)
                return own(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False) if recomputes else run(*args)


def _call(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _report(error: Exception) -> None:
    logger.debug("Compiling failed.", exc_info=True)
    cause = " ".join(str(error).strip().splitlines()[:2])
    logger.warning("torch.compile failed (%s), so the model runs uncompiled, which is slower.", cause)
