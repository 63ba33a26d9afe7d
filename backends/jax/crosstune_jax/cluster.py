"""Finds the devices of a run, and joins its other processes."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from crosstune import UserError
from crosstune.backend import Cluster, EngineOptions, cache_home, own_value
from crosstune_jax.attention.choice import FASTEST
from crosstune_jax.plugin import tpu_is_attached
from crosstune_jax.sharding import REPLICAS, axis_sizes, size_along

CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")


def start(options: EngineOptions) -> None:
    """Make the settings that jax reads when it first touches a device. A second call changes nothing."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home("jax")))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        # malloc reuses a program's scratch memory only if the main thread asks for it: see `tune_malloc`.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not tpu_is_attached():
        # Otherwise an installed libtpu asks a cloud metadata service where it is.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if (options.devices or 1) > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        # Once jax runs, its devices are fixed; `find_devices` then says so.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", options.devices)
    if not jax.distributed.is_initialized():
        _join(own_value(options, "ddp_timeout"))


def _join(timeout: int) -> None:
    """`timeout` is for the others to arrive. The wait at exit stays short, since it delays a crash too."""
    address, count, index = given = [os.environ.get(name, "") for name in CLUSTER_VARIABLES]
    if any(given):
        if not (address and count.isdigit() and index.isdigit() and int(index) < int(count)):
            found = ", ".join(
                f"{name}={value!r}" for name, value in zip(CLUSTER_VARIABLES, given, strict=True)
            )
            raise UserError(
                f"To run in several processes, give each `host:port`, their number and its own index from 0. "
                f"This one has {found}."
            )
        # jax would otherwise listen on every interface, even for a job on one machine.
        local = address.rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]")
        jax.distributed.initialize(
            address,
            int(count),
            int(index),
            cluster_detection_method="deactivate",
            initialization_timeout=timeout,
            coordinator_bind_address=address if local else None,
        )
    elif tpu_is_attached() and _is_pod():
        jax.distributed.initialize(initialization_timeout=timeout)


def _is_pod() -> bool:
    """Whether this TPU host may be one of several. On a VM, only jax's own discovery can tell."""
    if hosts := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts or "MEGASCALE_COORDINATOR_ADDRESS" in os.environ
    return "TPU_SKIP_MDS_QUERY" not in os.environ


def find_devices(options: EngineOptions) -> list[Any]:
    """The devices of every process, `options.devices` from each."""
    start(options)
    wanted, local = options.devices or jax.local_device_count(), jax.local_devices()
    if wanted > len(local):
        late = " jax was already running, so set JAX_NUM_CPU_DEVICES beforehand." * (
            local[0].platform == "cpu"
        )
        raise UserError(
            f"`devices` is {wanted}, but jax has {len(local)} x {local[0].device_kind} here.{late}"
        )
    return [device for index in range(jax.process_count()) for device in jax.local_devices(index)[:wanted]]


def describe(devices: Sequence[Any], options: EngineOptions, memory: int | None = None) -> Cluster:
    """`memory` is for devices that are only described, and so can't be asked."""
    first = devices[0]
    if memory is None and first.platform != "cpu":
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    kind = "CPU" if first.platform == "cpu" else first.device_kind
    capability = str(getattr(first, "compute_capability", "")) if first.platform == "gpu" else ""
    return Cluster(
        description=kind if len(devices) == 1 else f"{len(devices)} x {kind}",
        rank=jax.process_index(),
        processes=jax.process_count(),
        devices=len(devices),
        replicas=size_along(axis_sizes(options, len(devices)), REPLICAS),
        device_memory=memory,
        bf16_is_fast=first.platform == "tpu" or (first.platform == "gpu" and _has_bf16(capability)),
        attention=FASTEST.get(first.platform, "blockwise"),
        peak_memory=lambda: (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        gather=gather,
    )


def _has_bf16(capability: str) -> bool:
    """NVIDIA's from Ampere on. AMD names an architecture instead, and all that jax runs on have it."""
    major = capability.partition(".")[0]
    return int(major) >= 8 if major.isdigit() else True


def gather(value: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [value]
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    # A power of two, so that few sizes are compiled. JSON ignores the spaces that fill it.
    size = 2 ** int(multihost_utils.process_allgather(np.int32(len(text))).max()).bit_length()
    texts = multihost_utils.process_allgather(np.pad(text, (0, size - len(text)), constant_values=ord(" ")))
    return [json.loads(each.tobytes()) for each in texts]
