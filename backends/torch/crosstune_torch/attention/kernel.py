"""What an attention kernel must do."""

from typing import Protocol

import attrs
import torch
from torch import Tensor

from crosstune.backend import Batch


@attrs.define(kw_only=True, unsafe_hash=True)  # Making a frozen one would break a compiled graph.
class Scores:
    """What a layer does to its attention scores."""

    scale: float
    dropout: float = 0.0
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """[heads] A logit that takes probability and has no value."""


class Kernel(Protocol):
    """An `attention` entry of this backend. It is built once for a micro-batch and shared by its layers."""

    def __init__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> None:
        """`batch` is in numpy. A token sees keys less than `window` positions back."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        """[1, heads, T, D] and twice [1, key heads, T, D] -> [1, T, heads, D]"""


class KernelBuilder(Protocol):
    """A `Kernel`'s class, or something that picks one for each batch."""

    def __call__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> Kernel: ...
