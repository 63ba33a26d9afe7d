"""Matrix products, through oneDNN where that is faster than torch's own choice.

torch gives fp32 products to MKL, which reaches half of oneDNN's rate on an AMD processor with AVX-512. Both
multiply and add in fp32, so only the order of the additions differs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

LEAST_MULTIPLICATIONS = 2**22
"""A smaller product doesn't repay oneDNN's setting up."""
LEAST_COLUMNS = 128
"""oneDNN copies a transposed left side, which a narrower result doesn't repay."""
STRIP = 64
FEW_ROWS = (2, 3, 4, *range(8, 65, 8))

_weight_first = ContextVar("weight_first", default=False)


@cache
def prefers_onednn() -> bool:
    """By the make of the processor and never by timing it, so that a run can be repeated to the bit."""
    has_avx512 = _capabilities().get("avx512_f")
    return bool(_is_mkl_on_amd() and has_avx512) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def prefers_weight_first() -> bool:
    """Without AVX-512, MKL on AMD is up to twice as fast on a few rows if the weight is the left side."""
    return _is_mkl_on_amd() and not prefers_onednn()


def _is_mkl_on_amd() -> bool:
    return bool(torch.backends.mkl.is_available()) and "AMD" in _capabilities().get("cpu_name", "")


def _capabilities() -> Any:
    return getattr(torch.cpu, "get_capabilities", dict)()


@contextmanager
def weight_first() -> Iterator[None]:
    """Inside, `linear` puts the weight first when it has few rows."""
    token = _weight_first.set(True)
    try:
        yield
    finally:
        _weight_first.reset(token)


def keep_few_kernels() -> None:
    """Each micro-batch has new shapes, and the 1,024 kernels that oneDNN would cache fragment the heap.

    oneDNN and torch's wrapper of it each read their limit when first used.
    """
    if prefers_onednn():
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "32")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`."""
    if _weight_first.get() and x.shape[:-1].numel() in FEW_ROWS:
        product = (weight @ _as_rows(x).contiguous().T).T.contiguous().view(*x.shape[:-1], -1)
        return product if bias is None else product.add_(bias)
    if not _suits_onednn(x, weight):
        return functional.linear(x, weight, bias)
    # Reshaped out here, since a view made inside a Function can't be changed in place.
    rows: Tensor = _Linear.apply(_as_rows(x), weight, bias)  # type: ignore[no-untyped-call]
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], len(weight))


def weight_gradient(upstream: Tensor, x: Tensor) -> Tensor:
    """Of `linear(x, weight)`, given the gradient of its result."""
    return linear(_as_rows(upstream).T, _as_rows(x).T)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """The first product overwrites `total`, which therefore needs no clearing."""
    if left.dtype == total.dtype and not _suits_onednn(left, right.T):
        total.addmm_(left, right, beta=0 if first else 1)
        return
    rows = max(1, 2**21 // total.shape[1]) if total.is_cpu else len(total)  # Temporaries stay in the cache.
    for part, of_left in zip(total.split(rows), left.split(rows), strict=True):
        (part.copy_ if first else part.add_)(linear(of_left, right.T))


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _row_major(x: Tensor) -> Tensor:
    """As `contiguous`, which turns a matrix round on one thread, and misses the cache on a wide one."""
    if x.is_contiguous():
        return x
    copy = x.new_empty(x.shape)
    for strip, source in zip(copy.split(STRIP, 1), x.split(STRIP, 1), strict=True):
        strip.copy_(source)
    return copy


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        prefers_onednn()
        and all(type(each) in (Tensor, nn.Parameter) for each in (x, weight))
        and all(each.is_cpu and each.dtype == torch.float32 for each in (x, weight))
        and x.numel() * len(weight) >= LEAST_MULTIPLICATIONS
        and (x.is_contiguous() or len(weight) >= LEAST_COLUMNS)
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        of_x, of_weight, _ = context.needs_input_grad
        context.save_for_backward(x if of_weight else None, weight if of_x else None)
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()  # With other strides, oneDNN has only its slow reference kernel.
        return torch.ops.mkldnn._linear_pointwise(_row_major(x), weight, bias, "none", [], "")

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        return (
            None if weight is None else linear(upstream, weight.T),
            None if x is None else weight_gradient(upstream, x),
            upstream.sum(0) if context.needs_input_grad[2] else None,
        )
