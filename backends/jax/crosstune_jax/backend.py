"""The entry `backend: jax`. It sizes a task, chooses its mesh and kernels, and builds the engine."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import jax.numpy as jnp

from crosstune.backend import (
    Cluster,
    EngineOptions,
    Footprint,
    Task,
    check_room,
    optimizer_bytes,
    own_value,
    plan_budget,
    state_bytes,
    tune_malloc,
)
from crosstune_jax import cluster as clusters
from crosstune_jax.attention.blockwise import Blockwise
from crosstune_jax.attention.choice import choose_kernel
from crosstune_jax.collator import Buckets
from crosstune_jax.cpu import tuning
from crosstune_jax.engine import JaxEngine
from crosstune_jax.four_bit import layers_to_pack, pack
from crosstune_jax.heads import HEADS
from crosstune_jax.loading import fill, move_into, outline, place
from crosstune_jax.models.model import Model
from crosstune_jax.programs import memory_errors
from crosstune_jax.sharding import REPLICATED_SHARE, SHARDS, axis_sizes, make_mesh, size_along
from crosstune_jax.step import Step
from crosstune_jax.topology import compiled_bytes, described_devices
from crosstune_jax.weight import Weight, weights

logger = logging.getLogger("crosstune.jax")

CPU_CHUNK, ACCELERATOR_CHUNK = 384, 1024
"""Targets whose logits exist at once."""
DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


class JaxBackend:
    def launch(self, options: EngineOptions, arguments: Sequence[str]) -> int | None:
        """One process drives all the devices of its machine."""
        return None

    def connect(self, options: EngineOptions) -> Cluster:
        return clusters.describe(clusters.find_devices(options), options)

    def load(self, task: Task, cluster: Cluster) -> JaxEngine:
        step, footprint = outline_step(task, cluster, clusters.find_devices(task.options), present=True)
        if step.platform == "cpu":
            bits = 4 if task.options.load_in_4bit else 8 * jnp.dtype(step.dtype).itemsize
            held = footprint.parameters * bits // 8 // cluster.processes
            check_room(held, f"The model's {footprint.parameters:,} weights")
            tune_malloc()
        with memory_errors():
            model = fill(step.model, task.model)
            for name, other in step.others.items():
                fill(other, task.frozen[name])
        if isinstance(task.model.native, Model):
            model = move_into(task.model.native, model)
        if task.adapt_model is not None:
            task.adapt_model(model)
        if (
            model.origin.why_no_images is None
            and model.architecture.sees_whole_images
            and type(model.kernel) is not Blockwise
        ):
            logger.info(
                "A batch with images uses blockwise attention, which alone lets a token see all of one."
            )
        return JaxEngine(attrs.evolve(step, model=model), task.options, footprint, task.vision)

    def plan(self, task: Task, topology: str | None, tokens: int) -> tuple[Cluster, Footprint]:
        if topology is None:
            devices, memory = clusters.find_devices(task.options), None
        else:
            devices, memory = described_devices(topology)
        cluster = clusters.describe(devices, task.options, memory)
        step, footprint = outline_step(task, cluster, devices, present=False)
        if topology is None:
            return cluster, footprint
        largest = max(tokens, step.budget.micro_batch_tokens)
        return cluster, attrs.evolve(footprint, compiled_bytes=compiled_bytes(step, task.options, largest))


def outline_step(
    task: Task, cluster: Cluster, devices: Sequence[Any], *, present: bool
) -> tuple[Step, Footprint]:
    """The step with shapes for weights. Unless `present`, neither stored weights nor devices are touched."""
    options = task.options
    fastest = "bf16" if cluster.bf16_is_fast else "fp32"
    precision = fastest if options.precision == "auto" else options.precision
    dtype = DTYPES[precision]
    model = outline(task.model, task.vision, look_at_weights=present)
    others = {name: outline(spec, look_at_weights=present) for name, spec in task.frozen.items()}

    parameters, trainable = _count(weights(model).values()), _count(model.trained().values())
    frozen = sum(_count(weights(other).values()) for other in others.values())
    shapes = [(name, w.tensor_shape) for w in model.trained().values() for _, name in w.label.tensors()]
    size = state_bytes(parameters + frozen, trainable, precision, optimizer_bytes(options, "jax", shapes))
    exact = _count(map(model.saved().__getitem__, model.origin.frozen_weights))  # These stay in fp32.
    size += 4 * exact - state_bytes(exact, 0, precision)
    packed = layers_to_pack(model, task.model) if options.load_in_4bit else []
    count = _count(layer.weight for layer in packed)
    size += count * 9 // 16 - state_bytes(count, 0, precision)  # Four bits, and a scale for 64.
    large = cluster.device_memory is not None and size > REPLICATED_SHARE * cluster.device_memory
    mesh = make_mesh(axis_sizes(options, len(devices), large=large), devices)
    shards = size_along(mesh.shape, SHARDS)
    budget = plan_budget(
        task.model.config,
        state_bytes=size // shards,
        device_memory=cluster.device_memory,
        precision="fp32" if tuning.is_one_cpu(mesh) else precision,  # There, activations are kept in fp32.
        micro_batch_tokens=options.micro_batch_tokens,
        gradient_checkpointing=options.gradient_checkpointing,
        context_parallel=own_value(options, "context_parallel"),
    )
    if options.micro_batch_tokens == "auto":
        # Otherwise a full micro-batch would be padded to more than the budget.
        usual, stretched = map(Buckets().at_most, (budget.micro_batch_tokens, budget.stretch_tokens))
        budget = attrs.evolve(budget, micro_batch_tokens=usual, stretch_tokens=stretched)
    platform = devices[0].platform
    for each in (model, *others.values()):
        place(each, mesh, dtype, trains=each is model)
        checked = each.layers.attention_shapes() if present else ()
        each.kernel = choose_kernel(options.attention, each.architecture, platform, dtype, checked=checked)
    for layer in packed:
        pack(layer, mesh)
    chunk = CPU_CHUNK if platform == "cpu" else ACCELERATOR_CHUNK
    step = Step(
        model=model,
        head=HEADS[task.model.head],
        pools=task.model.head.pools,
        others=others,
        objective=task.objective,
        budget=budget,
        mesh=mesh,
        dtype=dtype,
        chunk=chunk,
    )
    return step, Footprint(parameters=parameters, trainable=trainable, shards=shards, budget=budget)


def _count(counted: Iterable[Weight]) -> int:
    parameters = (weight for weight in counted if not weight.label.is_buffer)
    return sum(math.prod(weight.tensor_shape) for weight in parameters for _ in weight.label.tensors())
