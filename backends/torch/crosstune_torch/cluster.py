"""The device of this process, and the other processes of its job."""

import atexit
import os
from datetime import timedelta
from typing import Any

import attrs
import torch
import torch.distributed as dist

from crosstune import UserError
from crosstune.backend import Cluster, EngineOptions, own_value
from crosstune_torch.attention.choice import fastest_attention

_host_group: list[Any] = []
"""Once joined, a gloo group for small messages, so that they never wait on a GPU's queue."""


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device("mps" if torch.backends.mps.is_available() and _world_size() == 1 else "cpu")


def describe(processes: int, options: EngineOptions) -> Cluster:
    """`processes` devices like this one."""
    if processes % (split := own_value(options, "context_parallel")):
        raise UserError(
            f"`context_parallel: {split}` needs a multiple of {split} devices, and this run has {processes}. "
            "Set `devices`."
        )
    device = local_device()
    name, memory, bf16_is_fast = device.type.upper(), None, False
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, memory, bf16_is_fast = properties.name, properties.total_memory, properties.major >= 8
    elif device.type == "mps":
        memory = torch.mps.recommended_max_memory()
    return Cluster(
        description=name if processes == 1 else f"{processes} x {name}",
        processes=processes,
        devices=processes,
        replicas=processes // split,
        device_memory=memory,
        bf16_is_fast=bf16_is_fast,
        attention=fastest_attention(device),
        peak_memory=lambda: torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    )


def connect(options: EngineOptions) -> Cluster:
    if options.mesh:
        raise UserError("`mesh` is for the jax backend. On torch, set `sharding` to none or fsdp.")
    if (processes := _world_size()) == 1:
        if (options.devices or 1) > 1:
            raise UserError(
                f"`devices: {options.devices}` needs a process for each device. Use `crosstune train`, or "
                f"start this program with `torchrun --nproc-per-node {options.devices}`."
            )
        return describe(1, options)
    if not _host_group:
        _join(timedelta(seconds=own_value(options, "ddp_timeout")))

    def gather(value: Any) -> list[Any]:
        values: list[Any] = [None] * processes
        dist.all_gather_object(values, value, group=_host_group[0])
        return values

    return attrs.evolve(describe(processes, options), rank=dist.get_rank(), gather=gather)


def ranks_per_replica(cluster: Cluster) -> int:
    """Those that split a micro-batch. They are neighbours, and so share a machine where they can."""
    return cluster.processes // cluster.replicas


def own_replica(cluster: Cluster) -> int:
    return cluster.rank // ranks_per_replica(cluster)


def of_each_replica(cluster: Cluster, value: Any) -> list[Any]:
    """Gathers a value that the ranks of a replica have in common."""
    return cluster.gather(value)[:: ranks_per_replica(cluster)]


def replica_group(cluster: Cluster, options: EngineOptions) -> dist.ProcessGroup | None:
    """None if each rank is a replica. All must call this."""
    if (size := ranks_per_replica(cluster)) == 1:
        return None
    group: dist.ProcessGroup
    group, _ = dist.new_subgroups(size, timeout=timedelta(seconds=own_value(options, "ddp_timeout")))
    return group


def _world_size() -> int:
    return (
        dist.get_world_size()
        if dist.is_available() and dist.is_initialized()
        else int(os.environ.get("WORLD_SIZE", 1))
    )


def _join(timeout: timedelta) -> None:
    device = local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if started_here := not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    atexit.register(_leave, started_here)
    _host_group.append(dist.new_group(backend="gloo", timeout=timeout))


def _leave(started_here: bool) -> None:
    """Free the host group, which joins its threads.

    One that still holds the last message's tensors needs the GIL to drop them, and aborts the process if
    Python has begun to shut down.
    """
    if dist.is_initialized():
        dist.destroy_process_group(None if started_here else _host_group[0])
    _host_group.clear()
