"""Every example trains, on a tiny model and on this machine's devices."""

import runpy
import sys
from pathlib import Path

import pytest

import crosstune
from crosstune.config.files import read_config
from tests import processes, runs

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.yaml"))


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "from_scratch"])
def test_an_example_learns(name, cli, tiny, tmp_path, monkeypatch):
    config = f"examples/{name}.yaml"
    command = ["train", config, "--model", str(tiny), "--output-dir", str(tmp_path), "--max-steps", "3"]
    command += ["--batch-size", "32", "--max-length", "1024", "--learning-rate", "1e-3"]
    if "devices" in read_config(config):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        processes.output_of("crosstune", *command, "--devices", "2")
    else:
        status, _, err = cli(*command)
        assert status == 0, err
    first, _, last = runs.steps(tmp_path)
    assert last["loss"] < first["loss"]


def test_from_a_config_to_generated_verse(cli, tmp_path):
    assert cli("train", "examples/from_scratch.yaml", "--output-dir", tmp_path)[0] == 0
    status, out, _ = cli("generate", "--model", tmp_path, "--prompt", "the pale moon")
    assert status == 0 and out.split()[0] in ("rises", "fades", "shines")
    assert ", and the " in out and out.strip().endswith(".")


def test_a_loop_of_ones_own_learns(backend, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hardest_first.py", backend, str(tiny), str(tmp_path)])
    runpy.run_path("examples/hardest_first.py")
    held_out = [
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "held-out" in line
    ]
    assert held_out == sorted(held_out, reverse=True) and held_out[-1] < held_out[0]
    assert runs.weights(tmp_path)


@pytest.mark.parametrize("name", ["grpo_reading", "grpo_tool"])
def test_an_rl_example_runs(name, tiny, tmp_path):
    """A random model earns no reward. docs/performance.md has what the real one learns."""
    config = runpy.run_path(f"examples/{name}.py")["CONFIG"]
    assert not any(row in config["dataset"] for row in config["eval_dataset"])
    little = {"max_steps": 1, "max_completion_length": 2, "eval_dataset": config["eval_dataset"][:2]}
    run = crosstune.train(config | little, model=tiny, backend="torch", output_dir=tmp_path)
    assert run.evaluation["eval_reward"] == 0
