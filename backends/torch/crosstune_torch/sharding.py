"""Puts a model on its devices: on one, replicated with DDP, or sharded with FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from crosstune.backend import Cluster, EngineOptions
from crosstune_torch.attention.sdpa import without_cudnn_attention
from crosstune_torch.towers import parameters_used

T = TypeVar("T")
Strategy = Literal["single", "ddp", "fsdp"]

REPLICATED_SHARE = 0.4
"""`sharding: auto` replicates a model whose state takes up to this share of a device."""
HELD_GRADIENT_SHARE = 0.1
"""FSDP syncs once a step if whole gradients take up to this share; otherwise once a micro-batch."""


class Root(nn.Module):
    """Body, head and loss run inside this `forward`. Outside it, DDP wouldn't sync and FSDP2 would fail."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def choose_strategy(options: EngineOptions, cluster: Cluster, state_bytes: int) -> Strategy:
    if cluster.processes == 1:
        return "single"
    too_big = cluster.device_memory is not None and state_bytes > REPLICATED_SHARE * cluster.device_memory
    return "fsdp" if options.sharding == "fsdp" or (options.sharding == "auto" and too_big) else "ddp"


def cast(module: nn.Module, frozen_dtype: torch.dtype, kept: Sequence[torch.Tensor] = ()) -> None:
    """Trainable weights are fp32, whatever the arithmetic is."""
    skipped = set(map(id, kept))
    for parameter in (each for each in module.parameters() if id(each) not in skipped):
        packed = hasattr(parameter, "quant_state")  # bitsandbytes may keep 4-bit values in a float tensor.
        if parameter.is_floating_point() and not packed and not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen_dtype)


class Placement:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        strategy: Strategy,
        cluster: Cluster,
        device: torch.device,
        dtype: torch.dtype,
        kept: Sequence[torch.Tensor] = (),
    ) -> None:
        self._root = self._entry = Root(model)
        gradient_bytes = sum(4 * p.numel() for p in model.parameters() if p.requires_grad)
        self._holds_gradients = gradient_bytes <= HELD_GRADIENT_SHARE * (
            cluster.device_memory or float("inf")
        )
        if strategy == "fsdp":
            mesh = init_device_mesh(device.type, (cluster.processes,))
            policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            # A layer at a time, from the host, so that no device ever has the whole model.
            for module in [*blocks, self._root]:
                if getattr(model, "is_loaded_in_4bit", False):
                    from crosstune_torch.four_bit import make_shardable

                    make_shardable(module, dtype, device)
                cast(module, dtype, kept)
                fully_shard(module, mesh=mesh, mp_policy=policy)
        elif strategy == "ddp":
            # An expert that no token chose gets no gradient, and nor does a layer that attends to images.
            trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
            sparse = any("expert" in name for name in trained) or len(parameters_used(model)) < len(trained)
            self._entry = DistributedDataParallel(  # type: ignore[assignment]
                self._root,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=sparse,
            )

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[Callable[[Callable[[], T]], T]]:
        """Gives the function through which to run the forward pass. Gradients are averaged over ranks."""
        root: Any = self._root
        if isinstance(root, FSDPModule):
            root.set_requires_gradient_sync(last or not self._holds_gradients)
        entry: Any = self._entry
        waits = isinstance(entry, DistributedDataParallel) and not last
        with entry.no_sync() if waits else nullcontext(), without_cudnn_attention():
            yield entry

    def infer(self, work: Callable[[], T]) -> T:
        root: Any = self._root
        with torch.no_grad(), without_cudnn_attention():
            result: T = root(work)
        if isinstance(root, FSDPModule):
            root.reshard()  # The root stays gathered for a backward pass, and none is coming.
        return result
