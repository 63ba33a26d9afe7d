"""Runs a job's contestants in turn, each in its own process, and prints their figures side by side."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jobs import Job, Rows, Settings
from limit import flops, matrix_rate

Result = dict[str, Any]


def measure(
    job: Job, contestant: str, settings: Settings, rows: Rows, test_rows: Rows | None = None
) -> Result:
    order = {"job": asdict(job), "contestant": contestant, "settings": settings}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "order.json").write_text(json.dumps(order | {"rows": rows, "test_rows": test_rows}))
        command = [sys.executable, str(Path(__file__).resolve().with_name("contestants.py"))]
        with Path(folder, "log").open("wb") as log:
            started = time.time()
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log).pid, 0)
        if status:
            raise RuntimeError(f"{contestant} failed:\n{Path(folder, 'log').read_text('utf-8')[-2000:]}")
        result = json.loads(Path(folder, "result.json").read_text())
    return result | {
        "speed": result["tokens"] / result["seconds"],
        "rss": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "first_step": result["first_step_at"] - started,
    }


def search(job: Job, candidates: list[Settings], rows: Rows) -> Settings:
    """The peer's fastest settings. One that fails, as by running out of memory, is passed over."""
    speeds = []
    for settings in candidates:
        try:
            result = measure(job, job.peer, settings, rows)
            speeds.append((result["speed"], settings))
            outcome = f"{result['speed']:.0f} tokens/s, {result['rss']:.1f} GB"
        except RuntimeError as error:
            outcome = f"failed: {str(error).strip().splitlines()[-1]}"
        print(f"{job.peer} {settings}: {outcome}", flush=True)
    if not speeds:
        sys.exit(f"{job.peer} ran with none of its settings.")
    return max(speeds, key=lambda pair: pair[0])[1]


def compare(
    job: Job, contestants: dict[str, Settings], rows: Rows, test_rows: Rows | None, repeats: int
) -> None:
    """Ratios are to the first contestant."""
    from transformers import AutoConfig

    runs: dict[str, list[Result]] = {who: [] for who in contestants}
    rates = []
    for _ in range(repeats):
        rates.append(matrix_rate(job.precision))
        for who, settings in contestants.items():
            runs[who].append(measure(job, who, settings, rows, test_rows))

    def median(who: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[who])

    floor = 0.0
    if counts := [
        (run["computed"], run["targets"]) for each in runs.values() for run in each if run["computed"]
    ]:
        passes = (2 if job.lora_r else 3) + (job.trainer == "dpo")
        floor = flops(AutoConfig.from_pretrained(job.model), *min(counts), passes) / max(rates)
    first = next(iter(runs))
    print(f"{job.steps} steps of {job.batch_size}, the median of {repeats}; {first} has {contestants[first]}")
    print(f"matrix rate {max(rates) / 1e9:,.0f} GFLOP/s in {job.precision}")
    print(f"{'':14}  tokens  tokens/s  ratio  of limit  peak RSS  ratio  first step  each run")
    for who in runs:
        speed, rss = median(who, "speed"), median(who, "rss")
        print(
            f"{who:14}{median(who, 'tokens'):8.0f}{speed:10.0f}{speed / median(first, 'speed'):6.2f}x"
            f"{floor / median(who, 'seconds'):10.0%}{rss:7.2f} GB{rss / median(first, 'rss'):6.2f}x"
            f"{median(who, 'first_step'):10.1f} s  " + ", ".join(f"{run['speed']:.0f}" for run in runs[who]),
            f" accuracy {median(who, 'accuracy'):.2%}" if test_rows else "",
            flush=True,
        )
