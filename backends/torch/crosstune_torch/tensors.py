"""Moves tensors between torch and numpy, whole or sharded."""

import math
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def to_numpy(tensor: Tensor) -> Any:
    tensor = whole(tensor).cpu()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
    )


def from_numpy(array: Any) -> Tensor:
    return torch.from_numpy(
        array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else np.require(array, None, "W")
    )


def whole(tensor: Tensor) -> Tensor:
    """Collective for a sharded tensor."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined,no-any-return,unused-ignore]


def placed_like(value: Tensor, model: Tensor) -> Tensor:
    """`value`, whole or from `own_part`, with the device, dtype and sharding of `model`."""
    value = value.to(model.device, model.dtype)
    if isinstance(model, DTensor) and not isinstance(value, DTensor):
        return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)
    return value


def own_part(stored: Any, model: Tensor) -> Tensor:
    """A tensor of `crosstune.backend.unread`. If `model` is sharded, only this rank's part is read."""
    if not isinstance(model, DTensor) or not all(
        type(p) is Shard or p.is_replicate() for p in model.placements
    ):
        return from_numpy(np.asarray(stored))
    mesh, spans = model.device_mesh, [range(size) for size in model.shape]
    for axis, placement in enumerate(model.placements):
        if isinstance(placement, Shard):  # As `torch.chunk` divides: the last ranks may get less, or nothing.
            size = math.ceil(len(spans[placement.dim]) / mesh.size(axis))
            spans[placement.dim] = spans[placement.dim][mesh.get_local_rank(axis) * size :][:size]
    part = from_numpy(np.array(stored[tuple(slice(span.start, span.stop) for span in spans)]))
    return DTensor.from_local(
        part.to(model.device), mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def to_device(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """Integers become indices. On CUDA the copy doesn't make the host wait."""
    tensor = torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "i" else array.dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
