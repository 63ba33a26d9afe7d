"""`torch.compile`, set up so that one graph serves every length."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._dynamo import config as dynamo
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config as autograd
from torch.fx.experimental import _config as shapes

CompileError = TorchDynamoException

MOST_VARIANTS = 64
"""Of one function. Kinds of layer, kinds of batch, training and evaluation multiply, past dynamo's own 8."""


def run_compiled(function: Callable[..., Any], *args: Any, whole: bool = False) -> Any:
    """With `whole`, it is an error if any of `function` would run uncompiled.

    The settings last for the call, so that the rest of the user's program keeps its own.
    """
    with (
        dynamo.patch(
            recompile_limit=MOST_VARIANTS,
            specialize_float=True,  # FlexAttention's backward pass can't take a symbolic soft cap.
            optimize_ddp=False,  # A block's gradients are ready together, so there is nothing to split.
        ),
        autograd.patch(force_non_lazy_backward_lowering=True),  # It fails now, while there is a way out.
        # Two sizes that happen to be equal needn't stay so.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return _compiled(function, whole)(*args)


@cache
def _compiled(function: Callable[..., Any], whole: bool) -> Any:
    return torch.compile(function, dynamic=True, fullgraph=whole)
