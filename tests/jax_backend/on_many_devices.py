"""Run as a program, because the number of devices is fixed when jax starts. Prints a JSON line a case."""

import json
import sys

import jax
import numpy as np

from crosstune.backend import Lora, ModelSpec
from crosstune_jax.backend import JaxBackend
from tests.jax_backend import image_cases
from tests.jax_backend.cases import batch_of, branching_ids, make_task, sample, take_step


def run(folder, lora=False, **options):
    from transformers import AutoConfig

    adapter = Lora(rank=4, alpha=8, token_ids=(5, 9), saved=("1.mlp",)) if lora else None
    spec = ModelSpec(config=AutoConfig.from_pretrained(folder), source=folder, lora=adapter)
    task, backend = make_task(spec, max_grad_norm=1.0, **options), JaxBackend()
    cluster = backend.connect(task.options)
    engine = backend.load(task, cluster)

    # Four batches, of two buckets and of different numbers of targets.
    samples = [sample(ids) for ids in branching_ids()]
    batches = [batch_of(samples[a:b], share=a == 0) for a, b in ((0, 3), (3, 4), (4, 5), (0, 6))]
    batches = [batch.padded(*batches[0].sizes) for batch in batches]
    rounds = [batches[start : start + cluster.replicas] for start in range(0, 4, cluster.replicas)]
    steps = [take_step(engine, *rounds, rate=0.01)]
    weights, state = dict(engine.weights()), dict(engine.optimizer_state())
    take_step(engine, *rounds, rate=0.5)
    engine.load_weights(weights)
    engine.load_optimizer_state(state, 1)
    steps += [take_step(engine, *rounds, rate=0.01) for _ in range(2)]
    logprobs = [each[:10].tolist() for batches in rounds for each in engine.predict(batches)]
    matrix = engine.native.layers.runs[0].feed_forward.up.weight.get_value()
    return {
        "steps": steps,
        "logprobs": logprobs,
        "text": list(engine.generate([5, 6, 7], 4, np.argmax)),
        "shards": matrix.size // matrix.addressable_shards[0].data.size,
        "replicas": cluster.replicas,
        "gathered": cluster.gather({"rank": "é" * 9 * cluster.rank}),
    }


def run_on_images(folder, **options):
    """Of four batches, two share an image and one has none."""
    from transformers import AutoConfig

    spec = ModelSpec(config=AutoConfig.from_pretrained(folder), source=folder)
    engine = image_cases.engine_of(spec, image_cases.vision_of(), **options)
    samples, replicas = image_cases.samples_of(spec.config.model_type), engine.decoder().replicas
    batches = [batch_of([each]) for each in samples]
    rounds = [batches[start : start + replicas] for start in range(0, 4, replicas)]
    return {
        "steps": [take_step(engine, *rounds, rate=0.001) for _ in range(2)],
        "logprobs": [each[:8].tolist() for batches in rounds for each in engine.predict(batches)],
        "text": list(engine.generate(samples[2].sequences[0].input_ids, 2, np.argmax, samples[2].images)),
    }


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    for case in json.loads(sys.argv[2]):
        own = case.pop("images", None)
        print(json.dumps(run_on_images(own, **case) if own else run(sys.argv[1], **case)), flush=True)
