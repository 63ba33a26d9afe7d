"""Training speed and memory, side by side with TRL or transformers.

    python benchmarks/train.py DATA gsm8k lora tools dpo banking77

DATA is the folder of public datasets that docs/performance.md lists. Each contestant runs in turn, in its
own process, on the same rows, in fp32. crosstune runs with its default settings and the peer with the
fastest that `--search` has found. Speed is logical tokens a second, after the first step.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from contest import compare, search
from jobs import BENCHMARKS

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("jobs", nargs="*", default=["gsm8k"], help=", ".join(BENCHMARKS))
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--steps", type=int, help="fewer, for a quick look")
parser.add_argument("--only", nargs="+", help="contestants: trl, transformers, torch, jax")
parser.add_argument("--settings", type=json.loads, default={}, help="crosstune keys to change, as JSON")
parser.add_argument("--search", action="store_true", help="only time each of the peer's candidate settings")
arguments = parser.parse_args()

for name in arguments.jobs:
    print(f"\n{name}", flush=True)
    benchmark = BENCHMARKS[name]
    job = replace(benchmark.job, steps=arguments.steps or benchmark.job.steps)
    rows = benchmark.rows(arguments.data)
    rows = rows if job.shuffle else rows[: job.steps * job.batch_size]
    if arguments.search:
        search(job, benchmark.candidates, rows)
        continue
    test_rows = benchmark.test_rows(arguments.data) if benchmark.test_rows and not arguments.steps else None
    everyone = {job.peer: benchmark.candidates[0], "torch": arguments.settings, "jax": arguments.settings}
    chosen = {who: settings for who, settings in everyone.items() if who in (arguments.only or everyone)}
    compare(job, chosen, rows, test_rows, arguments.repeats)
