"""Kills real training processes at random moments, resumes each, and compares with an unbroken run.

    python -m tests.soak --kills 100 [--backend jax] [--grpo]

Each process saves at every step, so that many kills land in a save.
Needs Linux or macOS.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import crosstune
from crosstune.testing import tiny_model, tiny_rows
from tests import runs

# Each set of rollouts serves three steps, so most checkpoints hold some.
GRPO = {"trainer": "grpo", "reward_funcs": {"name": "regex", "pattern": "^[a-z]"}, "num_generations": 4}
GRPO |= {"num_iterations": 3, "beta": 0.05, "max_completion_length": 4, "log_completions": True}


def train_quietly(config):
    sys.stderr = Path(config["output_dir"]).with_suffix(".log").open("a")
    crosstune.train(config)


def soak(folder, kills, seed, backend, grpo=False):
    """Returns how many kills found a save under way."""
    # Forking from a server that has done the imports makes each start take a moment and not ten seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.runs", f"crosstune_{backend}.backend", "transformers.models.llama"]
    )
    model = tiny_model(folder / "model", attention_dropout=0.1)
    data = runs.write_jsonl(folder / "rows.jsonl", tiny_rows(20))
    changes = {
        "dataset": data,
        "max_steps": 12 * kills,
        "save_steps": 1,
        "save_total_limit": 1,
        "resume": True,
    }
    changes |= GRPO if grpo else {}
    generator, out, in_a_save = random.Random(seed), folder / "out", 0

    def start(output_dir, **more):
        config = runs.settings(model, output_dir, backend, **{**changes, **more})
        process = context.Process(target=train_quietly, args=(config,))
        process.start()
        return process

    def latest():
        return max((int(path.name.partition("-")[2]) for path in out.glob("checkpoint-*")), default=0)

    for _ in range(kills):
        before, process = latest(), start(out)
        if generator.random() < 0.8:  # The others are killed while they start and resume.
            while latest() <= before and process.is_alive():
                time.sleep(0.002)
            time.sleep(generator.uniform(0, 0.1))
        else:
            time.sleep(generator.uniform(0, 1))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL, out.with_suffix(".log").read_text()[-2000:]
        assert latest() >= before
        in_a_save += any(out.glob(".crosstune-partial-*"))

    for output_dir in (out, folder / "whole"):
        process = start(output_dir, save_steps=0)
        process.join()
        assert process.exitcode == 0, output_dir.with_suffix(".log").read_text()[-2000:]
    runs.assert_same_bits(out, folder / "whole")
    assert runs.untimed(runs.lines(out)) == runs.untimed(runs.lines(folder / "whole"))
    if grpo:
        assert (out / "completions.jsonl").read_text() == (folder / "whole/completions.jsonl").read_text()
    return in_a_save


if __name__ == "__main__":
    from tests import soak as importable

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--grpo", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        saves = importable.soak(
            Path(temporary), arguments.kills, arguments.seed, arguments.backend, arguments.grpo
        )
    print(
        f"{arguments.kills} kills, {saves} of them in a save: the weights and the log are the unbroken run's."
    )
