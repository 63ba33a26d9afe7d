"""How long the commands that load no model take to answer, beside `trl sft --help`.

    python benchmarks/startup.py

Each time is the median of several new processes, after one that warms the file cache.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

BASELINE = "trl sft --help"
COMMANDS = ["crosstune --help", "crosstune plugins", "crosstune train --help"]


def seconds(command: str, repeats: int) -> float:
    program, *arguments = command.split()
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    baseline = seconds(BASELINE, repeats)
    print(f"{BASELINE:24}{baseline:6.2f} s")
    for command in COMMANDS:
        taken = seconds(command, repeats)
        print(f"{command:24}{taken:6.2f} s  {baseline / taken:5.1f}x as fast")


if __name__ == "__main__":
    main()
