import json
import re

from crosstune.testing import tiny_rows
from tests import runs
from tests.distributed import cluster
from tests.processes import Process
from tests.storage.bucket import bucket  # noqa: F401

DIES = """
import os
from crosstune import hookimpl

@hookimpl
def on_step(run):
    if not run.is_main and run.step == 2:
        os._exit(9)
"""
SIGNALS_THE_LAUNCHER = """
import os, signal, time
from pathlib import Path
from crosstune import hookimpl

@hookimpl
def on_step(run):
    if run.is_main and run.step == 2:
        os.kill(int(Path("launcher").read_text()), signal.SIGTERM)
        time.sleep(3)  # A slow way to the checkpoint.
    time.sleep(0.2)
"""
FAILS_ON_ONE_PROCESS = """
import errno, sys
from crosstune import Registry
from crosstune.models import weights

@Registry.register("callback", "fail")
class Fail:
    def __init__(self, where: str):
        self.where = where

    def on_step(self, run):
        if run.step == 2 and self.where == "stop":
            run.stop()
        if run.step == 2 and self.where == "hook" and not run.is_main:
            raise ConnectionError("no network")
        if run.step == 2 and self.where == ("write" if run.is_main else "turn"):
            real = weights.save_file

            def once(*args, **kwargs):
                weights.save_file = real
                raise OSError(errno.ENOSPC, "No space left on device")

            weights.save_file = once

@Registry.register("reward")
def judge(completions, trainer_state):
    print("judged", len(completions), file=sys.stderr)
    return [1 / (2 - trainer_state.global_step) for _ in completions]
"""


def launch(tiny, folder, plugin, steps):
    (folder / "plugin.py").write_text(plugin)
    flags = [
        "--model",
        tiny,
        "--dataset",
        runs.write_jsonl(folder / "rows.jsonl", tiny_rows()),
        "--max-steps",
        str(steps),
    ]
    command = ["crosstune", "train", *flags, "--devices", "2", "--plugins", "plugin.py"]
    # torchrun would kill its workers this long after a signal, as that of torch 2.11 does after 30 s.
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    with Process(*command, cwd=folder, variables=variables) as child:
        (folder / "launcher").write_text(str(child.pid))
        status, _, log = child.result(300)
    return status, log


def test_devices_starts_the_processes_and_a_rank_that_dies_ends_the_job(tiny, tmp_path):
    status, log = launch(tiny, tmp_path, DIES, 4)
    assert status != 0 and "2 x CPU" in log
    assert len(runs.steps(tmp_path / "trainer_output")) == 2 and not runs.weights(tmp_path / "trainer_output")


def test_a_checkpoint_too_large_for_torchrun_s_grace_is_warned_of(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("crosstune_torch.launcher.QUICK_CHECKPOINT_BYTES", 1000)
    monkeypatch.delenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", raising=False)
    runs.train(tiny, tmp_path / "alone", max_steps=1)
    assert "torchrun" not in caplog.text
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    runs.train(tiny, tmp_path / "under", max_steps=1)
    assert "torchrun allows 30 s" in caplog.text


def test_a_signal_to_the_launcher_saves_a_checkpoint(tiny, tmp_path):
    status, log = launch(tiny, tmp_path, SIGNALS_THE_LAUNCHER, 200)
    done = len(runs.steps(tmp_path / "trainer_output"))
    assert status == 143 and done < 200 and log.count("--resume") == 1
    assert (tmp_path / f"trainer_output/checkpoint-{done}/checkpoint.json").exists()


def test_processes_share_a_failure_and_the_work_of_saving(backend, tiny, tmp_path, bucket):  # noqa: F811
    (plugin := tmp_path / "plugin.py").write_text(FAILS_ON_ONE_PROCESS)
    config = runs.settings(tiny, tmp_path / "out", backend, sharding="fsdp", plugins=[plugin], resume=True)
    failing = [
        config
        | {"output_dir": tmp_path / where, "callbacks": [{"name": "fail", "where": where}], "may_fail": True}
        for where in ("hook", "write", "turn")
    ]
    failing[1]["save_steps"] = 2
    failing[2] |= {"save_steps": 2, "in_small_files": True}
    remote = config | {"output_dir": f"s3://bucket/{backend}", "in_small_files": True, "save_steps": 2}
    # One checkpoint is written by both, and then resumed by both.
    moving = [remote | {"callbacks": [{"name": "fail", "where": "stop"}]}, remote]
    judged = {"eval_dataset": tiny_rows(3), "eval_reward_funcs": "judge", "eval_max_new_tokens": 2}
    failing.append(config | judged | {"output_dir": tmp_path / "reward", "eval_steps": 2, "may_fail": True})
    logs = cluster.run_well(backend, 2, failing + moving, tmp_path)
    assert all("The reward 'judge' failed on eval_dataset, row 0" in log for log in logs)
    assert [log.count("judged 3") for log in logs] == [2, 0]
    assert all("no network" in log and log.count("The disk is full") >= 2 for log in logs)
    whole = runs.train(tiny, tmp_path / "whole")
    for where in ("hook", "write", "turn", "reward"):
        assert runs.checkpoints(tmp_path / where) == [2]
        runs.assert_same_steps(runs.train(tiny, tmp_path / where, resume=True), whole)

    logged = bucket.cat_file(f"bucket/{backend}/metrics.jsonl").splitlines()
    runs.assert_same_steps(list(map(json.loads, logged)), whole)
    size = bucket.du(f"bucket/{backend}/checkpoint-2")
    for log in logs:
        _, resumed = map(json.loads, re.findall(r"bytes: (.*)", log))
        assert all(0.3 * size < resumed[kind] < 0.7 * size for kind in ("wrote", "checked", "loaded"))


def test_an_output_dir_that_hosts_do_not_share_is_refused(tiny, tmp_path):
    homes = [tmp_path / "host-a", tmp_path / "host-b"]
    for home in homes:
        home.mkdir()
    results = cluster.run("torch", 2, [runs.settings(tiny, "out", resume=True)], tmp_path, homes=homes)
    assert all(status and "not the same folder on every host" in log for status, log in results)
    assert not any(runs.snapshot(home) for home in homes)
