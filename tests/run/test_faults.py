"""Raises an error, and sends a signal, at every hook and every write of a short run."""

import builtins
import errno
import io
import logging
import os
import shutil
import signal

import numpy as np
import pytest

from crosstune import Registry
from crosstune.models import weights
from crosstune.testing import tiny_rows
from tests import runs


class Faults:
    """Counts the hooks and the writes under `folder`, and strikes at the one numbered `target`."""

    def __init__(self, patch, folder):
        self.folder, self.passed, self.target, self.strike, self.reported = str(folder), [], None, None, 0
        for module in (io, builtins):
            self._watch(patch, module, "open", lambda file, mode="r", *_, **__: mode[0] in "wax" and file)
        for name in ("rename", "replace"):
            self._watch(patch, os, name, lambda source, target, **_: target)
        self._watch(patch, weights, "save_file", lambda tensors, path, **_: path)

    def _watch(self, patch, module, name, written):
        real = getattr(module, name)

        def watched(*args, **kwargs):
            if str(path := written(*args, **kwargs)).startswith(self.folder):
                self.point(f"{name} {os.path.basename(path)}")  # noqa: PTH119
            return real(*args, **kwargs)

        patch.setattr(module, name, watched)

    def arm(self, target, strike):
        self.passed, self.target, self.strike, self.reported = [], target, strike, 0

    def point(self, name):
        self.passed.append(name)
        if len(self.passed) - 1 == self.target:
            self.strike(name)

    def on_start(self):
        self.point("on_start")

    def on_step(self, run):
        self.reported = run.step
        self.point("on_step")

    def on_evaluation(self):
        self.point("on_evaluation")

    def on_checkpoint(self):
        self.point("on_checkpoint")

    def on_end(self):
        self.point("on_end")


def fail(name):
    raise runs.Killed if name.startswith("on_") else OSError(errno.ENOSPC, "No space left on device")


def terminate(name):
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def one_engine(backend, monkeypatch):
    """Every run gets the same engine, put back to its start, so that a hundred runs compile once."""
    backend_class, made = Registry.get("backend", backend), []
    load = backend_class.load

    def reused(self, task, cluster):
        if not made:
            engine = load(self, task, cluster)
            tensors = (engine.weights(), engine.optimizer_state())
            made.extend([engine, *({name: np.array(value) for name, value in each} for each in tensors)])
        engine, initial_weights, initial_state = made
        engine.load_weights({name: value.copy() for name, value in initial_weights.items()})
        engine.load_optimizer_state({name: value.copy() for name, value in initial_state.items()}, 0)
        return engine

    monkeypatch.setattr(backend_class, "load", reused)


@pytest.mark.usefixtures("one_engine")
@pytest.mark.parametrize("strike", [fail, terminate])
def test_no_step_is_lost_and_the_printed_command_finishes_the_run(
    backend, strike, tiny, tmp_path, cli, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "crosstune")
    out, whole, earlier = tmp_path / "out", tmp_path / "whole", tmp_path / "earlier"
    rows = runs.write_jsonl(tmp_path / "rows.jsonl", tiny_rows(6))
    config = {"dataset": rows, "eval_dataset": rows, "batch_size": 4, "max_steps": 3, "eval_steps": 2}
    config |= {"save_steps": 2, "save_total_limit": 1, "overwrite_output_dir": True}
    runs.train(tiny, earlier, backend, **config | {"max_steps": 1})
    runs.train(tiny, whole, backend, **config)
    faults = Faults(monkeypatch, out)

    def run_over_the_earlier_one(target):
        shutil.rmtree(out, ignore_errors=True)
        faults.arm(None, None)
        shutil.copytree(earlier, out)
        faults.arm(target, strike)
        caplog.clear()
        runs.train(tiny, out, backend, callbacks=[faults], **config)

    run_over_the_earlier_one(None)
    points = list(faults.passed)
    assert {"on_end", "open metrics.jsonl", "open checkpoint.json", "replace model.safetensors"} <= set(
        points
    )

    for target, name in enumerate(points):
        if backend == "jax" and not name.startswith("on_") and "safetensors" not in name:
            continue  # No engine is in use at this write, so torch's case shows it.
        try:
            run_over_the_earlier_one(target)
            assert strike is terminate, f"the error at {name} was swallowed"
        except (runs.Killed, ValueError, SystemExit) as ended:
            assert not isinstance(ended, SystemExit) or ended.code == 128 + signal.SIGTERM
            assert not isinstance(ended, ValueError) or "The disk is full" in str(ended)
            if "Give the same command again" in caplog.text:
                assert not faults.reported
                runs.train(tiny, out, backend, **config)
            else:
                logged = max((step["step"] for step in runs.steps(out)), default=0)
                assert max(runs.checkpoints(out), default=0) >= max(faults.reported, logged), name
                assert cli(*runs.printed_command(caplog.text))[0] == 0, name
        assert faults.passed[target] == name
        runs.assert_same_bits(out, whole)
        assert runs.untimed(runs.lines(out)) == runs.untimed(runs.lines(whole)), name
        assert sorted(os.listdir(out)) == sorted(os.listdir(whole)), name  # noqa: PTH208
