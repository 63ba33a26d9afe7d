"""When each piece of CPU tuning applies. On any other device, all of this does nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from crosstune.backend import tune_malloc
from crosstune_torch.cpu import fused_modules, matmul
from crosstune_torch.cpu.tied_embedding import sparse_lookup


class Tuning:
    """For one model, which is changed only while one of these contexts is open."""

    def __init__(
        self, model: nn.Module, device: torch.device, dtype: torch.dtype, *, compiled: bool, processes: int
    ) -> None:
        self._model, self._on_cpu, self._processes = model, device.type == "cpu", processes
        fuses = self._on_cpu and dtype == torch.float32 and not compiled
        self._forwards = fused_modules.fused_forwards(model) if fuses else {}
        flips = fuses and matmul.prefers_weight_first()
        self._linears = fused_modules.linear_forwards(model) if flips else {}

    def inference(self) -> AbstractContextManager[None]:
        return fused_modules.using(self._forwards)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        products = matmul.weight_first() if self._linears else nullcontext()
        with fused_modules.using(self._linears | self._forwards), products:
            yield

    @contextmanager
    def training(self, *, checkpoints: bool) -> Iterator[None]:
        """For one micro-batch's forward and backward pass."""
        if self._on_cpu:
            tune_malloc(frugal=checkpoints)
        sparse = self._on_cpu and self._processes == 1
        with fused_modules.using(self._forwards), sparse_lookup(self._model) if sparse else nullcontext():
            yield


@contextmanager
def loading(device: torch.device) -> Iterator[None]:
    """oneDNN is set up before the probe first uses it, and malloc once loading has freed its temporaries."""
    if device.type == "cpu":
        matmul.keep_few_kernels()
    yield
    if device.type == "cpu":
        tune_malloc()
