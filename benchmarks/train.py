"""Training speed and memory, side by side with TRL or transformers.

    python benchmarks/train.py DATA gsm8k lora tools dpo banking77

DATA is the folder of public datasets that docs/performance.md lists. Each contestant runs in turn, in its
own process, on the same rows, in fp32. crosstune runs with its default settings and the peer with the
fastest that `--search` has found. Speed is logical tokens a second, after the first step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jobs import JOBS, Rows


def measure(
    job: str, contestant: str, rows: Rows, test_rows: Rows | None, steps: int, settings: dict[str, Any]
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        order = {
            "job": job,
            "contestant": contestant,
            "rows": rows,
            "test_rows": test_rows,
            "steps": steps,
            "settings": settings,
        }
        Path(folder, "order.json").write_text(json.dumps(order), encoding="utf-8")
        command = [sys.executable, str(Path(__file__).with_name("contestants.py")), f"{folder}/order.json"]
        with Path(folder, "log").open("wb") as log:
            started = time.time()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            raise RuntimeError(
                f"{contestant} failed on {job}:\n{Path(folder, 'log').read_text(encoding='utf-8')[-2000:]}"
            )
        result = json.loads(Path(folder, "result.json").read_text(encoding="utf-8"))
    return {
        "tokens": result["tokens"],
        "speed": result["tokens"] / result["seconds"],
        "rss": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "first_step": result["first_step_at"] - started,
        "accuracy": result.get("accuracy"),
    }


def compare(name: str, arguments: argparse.Namespace) -> None:
    job = JOBS[name]
    steps = arguments.steps or job.steps
    rows = job.rows(arguments.data)
    rows = rows if job.shuffle else rows[: steps * job.batch_size]
    test_rows = job.test_rows(arguments.data) if job.test_rows and steps == job.steps else None
    if arguments.search:
        for settings in job.candidates:
            try:
                result = measure(name, job.peer, rows, None, steps, settings)
                print(
                    f"{name}: {job.peer} {settings}: {result['speed']:.0f} tokens/s, {result['rss']:.1f} GB",
                    flush=True,
                )
            except RuntimeError as error:
                print(
                    f"{name}: {job.peer} {settings}: failed: {str(error).strip().splitlines()[-1]}",
                    flush=True,
                )
        return

    everyone = {job.peer: job.peer_settings} | {
        b: {"backend": b, **arguments.settings} for b in ("torch", "jax")
    }
    chosen = {
        who: settings for who, settings in everyone.items() if not arguments.only or who in arguments.only
    }
    runs: dict[str, list[dict[str, Any]]] = {who: [] for who in chosen}
    for _ in range(arguments.repeats):
        for who, settings in chosen.items():
            runs[who].append(measure(name, who, rows, test_rows, steps, settings))

    def median(who: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[who])

    base = next(iter(runs))
    print(
        f"\n{name}: {steps} steps of {job.batch_size}, the median of {arguments.repeats}; {job.peer} has {job.peer_settings}"
    )
    print(
        f"{'':14}{'tokens':>8}{'tokens/s':>10}{'ratio':>7}{'peak RSS':>10}{'ratio':>7}{'first step':>12}  each run"
    )
    for who in runs:
        speed, rss = median(who, "speed"), median(who, "rss")
        each = ", ".join(f"{run['speed']:.0f}" for run in runs[who])
        accuracy = f"  accuracy {median(who, 'accuracy'):.2%}" if test_rows else ""
        print(
            f"{who:14}{median(who, 'tokens'):8.0f}{speed:10.0f}{speed / median(base, 'speed'):6.2f}x{rss:7.2f} GB"
            f"{rss / median(base, 'rss'):6.2f}x{median(who, 'first_step'):10.1f} s  {each}{accuracy}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", default=["gsm8k"], help=", ".join(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, help="fewer, for a quick look")
    parser.add_argument("--only", nargs="+", help="contestants: trl, transformers, torch, jax")
    parser.add_argument("--settings", type=json.loads, default={}, help="crosstune keys to change, as JSON")
    parser.add_argument("--search", action="store_true", help="time each of the peer's candidate settings")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        compare(name, arguments)


if __name__ == "__main__":
    main()
