"""Steps with `context_parallel`. Run as a program, because the number of devices is fixed when jax starts."""

import json
import re
import sys

import jax
import numpy as np

from crosstune.backend import Lora
from crosstune_jax import backend, cluster, topology
from tests.jax_backend import cases

ODD_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}


def step(family, changes, options):
    """Of a prefix tree and of packed samples, each of which reaches over the middle of its micro-batch."""
    engine = cases.make_engine(cases.initial_spec(family, **changes), **options)
    samples = [cases.sample(ids) for ids in cases.branching_ids()]
    batches = [cases.batch_of(samples, share=True), cases.batch_of(samples[2:])]
    replicas = engine.decoder().replicas
    rounds = [batches[start : start + replicas] for start in range(0, 2, replicas)]
    loss, norm = cases.take_step(engine, *rounds)
    return {
        "step": [loss, norm],
        "gradients": {name: each.tolist() for name, each in cases.first_gradients(engine).items()},
        "layout": [replicas, engine.footprint.shards],
    }


def compiled(family, changes, options):
    """A device's scratch memory, and the most numbers that it gathers, in a LoRA step of 2,048 tokens."""
    spec = cases.initial_spec(family, lora=Lora(rank=2, alpha=2), **changes)
    task = cases.make_task(spec, **options)
    devices = jax.devices()[: task.options.devices]
    outline, _ = backend.outline_step(task, cluster.describe(devices, task.options), devices, present=False)
    program = topology.lower(outline, task.options, 2048)[0].compile()
    gathered = re.findall(r"= f32\[([\d,]+)\]\S* all-gather", program.as_text())
    return {
        "bytes": program.memory_analysis().temp_size_in_bytes,
        "largest_gather": max((int(np.prod(json.loads(f"[{shape}]"))) for shape in gathered), default=0),
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)
    print(json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]))
