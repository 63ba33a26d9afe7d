"""Training speed and memory, side by side with TRL or transformers.

    python benchmarks/train.py DATA gsm8k lora tools dpo grpo grpo-tools images images-shared banking77

DATA is the folder of public datasets that docs/performance.md lists. The contestants take turns, step by
step, each in its own process, on the same rows, in fp32. crosstune runs with its default settings and a peer
with the fastest that `--search` has found, or as that page says for EasyDeL. Speed is logical tokens a
second. A short job goes over its rows once before it is timed, so that nobody compiles on the clock.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from contest import compare, search
from jobs import BENCHMARKS, EASYDEL
from limit import unlock_mkl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("jobs", nargs="*", default=["gsm8k"], help=", ".join(BENCHMARKS))
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--passes", type=int, default=1, help="timed in each process; quicker than repeats")
parser.add_argument("--steps", type=int, help="how many to time")
parser.add_argument("--only", nargs="+", help="contestants: trl, transformers, torch, jax, easydel")
parser.add_argument("--settings", type=json.loads, default={}, help="crosstune keys to change, as JSON")
parser.add_argument("--search", action="store_true", help="only time the peers' candidate settings")
parser.add_argument(
    "--easydel", type=Path, metavar="PYTHON", help="of an environment with EasyDeL, for gsm8k"
)
parser.add_argument("--unlock-mkl", action="store_true", help="on AMD, give everyone MKL's kernels for Intel")
arguments = parser.parse_args()
if arguments.unlock_mkl:
    unlock_mkl()

for name in arguments.jobs:
    print(f"\n{name}", flush=True)
    benchmark = BENCHMARKS[name]
    job, rows = benchmark.job, benchmark.rows(arguments.data)
    if job.shape:
        weights = tempfile.TemporaryDirectory()
        job = job.with_weights(Path(weights.name))
    if arguments.steps:
        job = replace(job, steps=2 * arguments.steps, warm_steps=arguments.steps)
    timed = arguments.passes * (job.steps - job.warm_steps)
    job = replace(job, steps=job.warm_steps + timed, passes=arguments.passes)
    if not job.shuffle:
        rows = rows[: (job.warm_steps if job.repeats_rows else job.steps) * job.batch_size]
    candidates = {job.peer: benchmark.candidates, "torch": [arguments.settings], "jax": [arguments.settings]}
    if arguments.easydel and name == "gsm8k":
        candidates["easydel"] = [each | {"python": str(arguments.easydel.absolute())} for each in EASYDEL]
    candidates = {who: each for who, each in candidates.items() if who in (arguments.only or candidates)}
    if arguments.search:
        for who, each in candidates.items():
            search(job, who, each, rows)
        continue
    test_rows = benchmark.test_rows(arguments.data) if benchmark.test_rows and not arguments.steps else None
    compare(job, {who: each[0] for who, each in candidates.items()}, rows, test_rows, arguments.repeats)
