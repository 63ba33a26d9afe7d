"""Plugs attention over a flat batch into transformers, with no change to the model.

A model asks transformers for a mask, once for each kind of layer, and hands it to every attention call.
Our mask is the kernel itself, built for this batch and for the window that the model asked for.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from crosstune_torch.attention.fused import FusedAttention
from crosstune_torch.attention.kernel import Scores
from crosstune_torch.checks import UnsupportedError

IMPLEMENTATION = "crosstune"

Attend = Callable[[Tensor, Tensor, Tensor, Scores], Tensor]
"""A `Kernel`, once it is built."""

_building: ContextVar[Callable[[bool, int | None], Attend]] = ContextVar("building")


@contextmanager
def attending(for_window: Callable[[int | None], Attend], causal: bool = True) -> Iterator[None]:
    """Inside, a model whose attention is `IMPLEMENTATION` attends through what `for_window` gives."""

    def build(asks_causal: bool, window: int | None) -> Attend:
        if asks_causal != causal:
            raise UnsupportedError(f"its attention is {'causal' if asks_causal else 'not causal'}")
        return for_window(window)

    token = _building.set(build)
    try:
        yield
    finally:
        _building.reset(token)


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **other: Any) -> Attend:
    """Reads the window off the model's own mask function, since a short probe would never reach it."""

    def sees(query: int, key: int, by_config: bool = False) -> bool:
        try:
            return bool(mask_function(*torch.tensor([0, 0, query, key])))
        except IndexError:  # It looks up which tokens are of images, and the batch isn't that long.
            return by_config

    if other.get("use_vmap"):
        raise UnsupportedError("it has a mask of its own")
    causal, slides = not sees(0, 1), local_size == getattr(other.get("config"), "sliding_window", None)
    if local_size and not (causal and sees(local_size, 1, slides) and not sees(local_size, 0)):
        raise UnsupportedError("it attends in chunks, or in a window to both sides")
    return _building.get()(causal, local_size)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if not callable(attention_mask):
        raise UnsupportedError("it builds its own attention mask")
    if extra := [
        name for name, given in other.items() if isinstance(given, Tensor) and "position_ids" not in name
    ]:
        raise UnsupportedError(f"its attention takes {extra[0]}")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(x.device.type)) for x in (query, key, value))
    scores = Scores(scale=scaling or query.shape[-1] ** -0.5, dropout=dropout, soft_cap=softcap, sinks=s_aux)
    if isinstance(attention_mask, FusedAttention):
        return attention_mask(query, key, value, scores), None
    return _uncompiled(attention_mask, query, key, value, scores), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(attend: Attend, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    """Any other kernel may branch on the batch's layout, and would be compiled again for each."""
    return attend(query, key, value, scores)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
