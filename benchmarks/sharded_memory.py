"""Each sharded process's peak memory while it saves and resumes a full fine-tune. For Linux, on the CPU.

    python benchmarks/sharded_memory.py torch

The figures are resident memory, mapped files included, above that of the same process when idle: after it
has trained, saved and resumed a model of almost no weights. The whole state is the fp32 weights and AdamW's
two moments. malloc is told to give freed memory back, or the step's peak would hide that of the save.
"""

import argparse
import gc
import json
import logging
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

import crosstune
from crosstune.testing import tiny_model

SHAPE = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_key_value_heads": 4}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class Peaks:
    """Each hook ends one phase of a run, and starts the next."""

    def __init__(self) -> None:
        self.of: dict[str, int] = {}
        self.end("idle")

    def end(self, phase: str) -> None:
        self.of[phase] = resident("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.

    def on_start(self, run: crosstune.Run) -> None:
        self.end("resume" if run.step else "load")

    def on_step(self) -> None:
        self.end("step")

    def on_checkpoint(self) -> None:
        self.end("checkpoint")

    def on_end(self) -> None:
        self.end("output")


def train(backend: str, model: Path, steps: int) -> dict[str, int]:
    gc.collect()
    config = crosstune.SFTConfig(
        model=str(model),
        output_dir=f"{model}-out",
        backend=backend,
        sharding="fsdp",
        precision="fp32",
        batch_size=4,
        max_steps=steps,
        lr_scheduler_type="constant",
        resume=True,
    )
    peaks = Peaks()
    crosstune.SFTTrainer(config, train_dataset=[{"input_ids": [5, 6, 7, 8]}] * 8, callbacks=[peaks]).train()
    return peaks.of


def measure(backend: str, folder: Path) -> dict[str, int]:
    logging.getLogger("crosstune").setLevel(logging.ERROR)
    for steps in (1, 2):
        train(backend, folder / "idle", steps)
    gc.collect()
    idle = resident("VmRSS")
    peaks = train(backend, folder / "model", 1)
    peaks["resume"] = train(backend, folder / "model", 2)["resume"]
    return {phase: peaks[phase] - idle for phase in ("load", "checkpoint", "output", "resume")}


def start(backend: str, folder: str, rank: int, processes: int, port: int) -> subprocess.Popen[bytes]:
    if backend == "torch":
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "GLOO_SOCKET_IFNAME": "lo"}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}
    else:
        place = {"JAX_PROCESS_ID": rank, "JAX_NUM_PROCESSES": processes, "JAX_PLATFORMS": "cpu"}
        place |= {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}"}
    place |= {"OMP_NUM_THREADS": 1, "MALLOC_MMAP_THRESHOLD_": 2**16}
    command = [sys.executable, __file__, backend, "--worker", folder, str(rank)]
    return subprocess.Popen(command, env=os.environ | {key: str(value) for key, value in place.items()})


def main(backend: str, processes: int, layers: int) -> None:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder, "idle"), num_hidden_layers=layers)
        model = tiny_model(Path(folder, "model"), num_hidden_layers=layers, **SHAPE)
        with safe_open(model / "model.safetensors", "np") as file:
            count = sum(math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys())
        workers = [start(backend, folder, rank, processes, port) for rank in range(processes)]
        if any([worker.wait() for worker in workers]):  # noqa: C419 - each is waited for
            sys.exit("A process failed.")
        found = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(processes)]
    print(f"{count / 1e6:.1f}M parameters; the whole state is {12 * count / 1e6:.0f} MB")
    for phase in found[0]:
        peaks = [each[phase] for each in found]
        sizes = " ".join(f"{peak / 1e6:5.0f}" for peak in peaks)
        print(f"{phase:10} {sizes} MB   at most {max(peaks) / (12 * count):.0%} of the state")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("backend", choices=["torch", "jax"])
parser.add_argument("--processes", type=int, default=4)
parser.add_argument("--layers", type=int, default=8)
parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
arguments = parser.parse_args()
if arguments.worker:
    home, own_rank = Path(arguments.worker[0]), arguments.worker[1]
    (home / f"{own_rank}.json").write_text(json.dumps(measure(arguments.backend, home)))
else:
    main(arguments.backend, arguments.processes, arguments.layers)
