"""Peak memory as one sequence grows, in a full fine-tune with default settings.

    python benchmarks/memory.py torch

Each step is one row, longer than the last. The first is short, so that the optimiser's state exists by then.
"""

import argparse
import resource
import sys
import tempfile

import numpy as np
from jobs import CHAT_MODEL

import crosstune

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("backend")
parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 4096, 8192])
parser.add_argument("--lora", action="store_true", help="train an adapter of rank 16")
arguments = parser.parse_args()


class Watch:
    def on_step(self, result: crosstune.StepResult) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{result.tokens:6} tokens  {peak / 1e9:5.2f} GB  {result.step_seconds:6.1f} s", flush=True)


random = np.random.default_rng(0)
rows = [{"input_ids": random.integers(100, 40_000, length).tolist()} for length in [64, *arguments.lengths]]
with tempfile.TemporaryDirectory() as folder:
    settings = {
        "batch_size": 1,
        "num_train_epochs": 1,
        "shuffle": False,
        "save_steps": 0,
        "precision": "fp32",
        "max_length": max(arguments.lengths),
        "lora_r": 16 if arguments.lora else None,
    }
    config = crosstune.SFTConfig(model=CHAT_MODEL, backend=arguments.backend, output_dir=folder, **settings)
    crosstune.SFTTrainer(config, train_dataset=rows, callbacks=[Watch()]).train()
