"""Compiles the training step for a TPU slice that isn't here, and reads how much memory it needs."""

import importlib.util
import math
import os
import re
from typing import Any

import attrs
import jax
import numpy as np
from jax.experimental import topologies

from crosstune import UserError, linear_loss
from crosstune.backend import EngineOptions, Reading, Sample, TokenSequence, build_batch
from crosstune_jax.collator import Buckets, stack
from crosstune_jax.optimizer import Optimizer
from crosstune_jax.plugin import tpu_is_attached
from crosstune_jax.programs import Programs
from crosstune_jax.sharding import DATA, FSDP
from crosstune_jax.step import Counting, Step

GIB = 2**30
CHIPS = {
    "v4": ("v4-8", 30.75),
    "v5e": ("v5litepod-4", 15.75),
    "v5p": ("v5p-8", 95.0),
    "v6e": ("v6e-4", 31.25),
}
"""For each generation, an accelerator type that libtpu knows, and the GiB of a chip that programs get."""


def described_devices(topology: str) -> tuple[list[Any], int]:
    """The devices of a slice such as `v5e:2x4`, and the bytes in each."""
    match = re.fullmatch(rf"({'|'.join(CHIPS)}):\d+x\d+(x\d+)?", topology)
    if match is None:
        raise UserError(
            f"`topology` is {topology!r}. Give a generation ({', '.join(CHIPS)}) and a shape, as in v5e:2x4."
        )
    if importlib.util.find_spec("libtpu") is None:
        raise UserError('Compiling for a TPU needs its compiler: pip install ".[tpu]"')
    accelerator, gib = CHIPS[match[1]]
    # With these, libtpu has no reason to ask a cloud metadata service anything.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    described = {
        "TPU_ACCELERATOR_TYPE": accelerator,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }
    for name, value in described.items():
        os.environ.setdefault(name, value)
    if not tpu_is_attached() and not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
    try:
        return list(topologies.get_topology_desc(topology, "tpu").devices), int(gib * GIB)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler has no topology {topology}: {error}") from error


def lower(
    step: Step, options: EngineOptions, tokens: int, platform: str | None = None
) -> tuple[Any, Any, Optimizer]:
    """The programs that accumulate a micro-batch of `tokens` and that update, ready to compile.

    They are for the mesh's own devices, unless `platform` names others.
    """
    # A trainer's loss may read values that only real data has, and beside the model it takes no memory.
    loss = _stand_in(step)
    programs = Programs(attrs.evolve(step, objective=attrs.evolve(step.objective, loss=loss)), options)
    ids = np.zeros(tokens, np.int32)
    reading = Reading(unit="sample" if step.pools else "target", causal=False, classifies=step.pools)
    labels = np.full(tokens, -100, np.int32) if step.pools else np.r_[np.int32(-100), ids[1:]]
    one = Buckets()(build_batch([Sample((TokenSequence(ids, labels),))], reading))
    batch = stack([one] * step.mesh.shape[DATA] * step.mesh.shape[FSDP], step.multiple)
    batch = batch.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=programs.by_replica)
    )
    optimizer, state, scalar = programs.optimizer, step.state(), np.float32(1)
    counts: Any = jax.ShapeDtypeStruct(batch.input_ids.shape, np.float32, sharding=programs.by_replica)
    counting = Counting(counts, None) if step.model.layers.experts() else None
    gradients, seed = optimizer.gradient_shapes, np.zeros(2, np.uint32)
    with programs.running():
        traced = (
            programs.accumulate.trace(gradients, state, batch, scalar, seed, counting),
            optimizer.update.trace(state.trained, optimizer.state_shapes, gradients, scalar, scalar, scalar),
        )
        platforms = (platform,) if platform else None
        accumulate, update = (each.lower(lowering_platforms=platforms) for each in traced)
    return accumulate, update, optimizer


def compiled_bytes(step: Step, options: EngineOptions, tokens: int) -> int:
    """The most that a device holds in a step: one program's figure, and what waits for the other."""
    accumulate, update, optimizer = lower(step, options, tokens)
    state = step.state()
    moments, frozen = _held(optimizer.state_shapes), _held((state.fixed, state.others))
    both = _held((state.trained, optimizer.gradient_shapes))
    return max(_peak(accumulate, both + frozen) + moments, _peak(update, both + moments) + frozen)


def _peak(lowered: Any, argument_bytes: int) -> int:
    try:
        memory = lowered.compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        # The compiler refuses a program that doesn't fit, and says what it would have taken.
        for pattern, unsaid in ((r"Used {} of \S+ hbm", 0), (r"HLO temporaries \({}\)", argument_bytes)):
            if used := re.search(pattern.format(r"([\d.]+)([MGT])"), str(error)):
                return unsaid + int(float(used[1]) * 1024 ** (2 + "MGT".index(used[2])))
        raise
    return int(memory.peak_memory_in_bytes)


def _held(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _stand_in(step: Step) -> Any:
    """A loss that makes the model do all that the trainer's would."""
    objective = step.objective
    wanted = {
        "logprobs": True,
        "scores": objective.score_logits,
        "reference_logprobs": objective.live_reference,
    }

    def loss(outputs: Any, xp: Any) -> Any:
        if step.head.prediction == "logits":
            return jax.nn.logsumexp(outputs.logits, axis=1)
        return math.prod(getattr(outputs, name) for name, is_read in wanted.items() if is_read)

    return linear_loss(loss) if objective.linear else loss
