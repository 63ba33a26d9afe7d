"""A stranger's package, from its source to a trained model."""

import json
import subprocess
import sys

import pytest

from crosstune.testing import tiny_rows
from tests.plugins.fixtures import rediscover

PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "stranger"
version = "3.1.4"
entry-points.crosstune = {plugin = "stranger.plugin"}
entry-points."crosstune.trainers" = {short = "stranger.loss:Neutral", "split.torch" = "stranger.loss:Doubled"}
"""
LOSS = """
from crosstune import SFTTrainer

class Neutral(SFTTrainer):
    def summarize(self, means):
        return {"from_the_plugin": 1}

class Doubled(SFTTrainer):
    def loss(self, outputs, xp):
        return -2 * outputs.logprobs
"""
PLUGIN = """
from crosstune import Registry
from stranger.loss import Neutral

Registry.register("trainer", ["hooked", "split"])(Neutral)
"""


def test_a_wheel_trains_by_name_on_both_backends(site, tmp_path, tiny, cli, monkeypatch):
    (source := tmp_path / "source/stranger").mkdir(parents=True)
    for name, text in {
        "../pyproject.toml": PROJECT,
        "__init__.py": "",
        "loss.py": LOSS,
        "plugin.py": PLUGIN,
    }.items():
        (source / name).write_text(text)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source.parent, check=True)
    (wheel,) = source.parent.glob("dist/*.whl")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", site, wheel], check=True)
    rediscover()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(tiny_rows(4)))

    def train(trainer, backend):
        out = tmp_path / f"{trainer}-{backend}"
        config = f"trainer: {trainer}\nmodel: {tiny}\ndataset: rows.json\nmax_steps: 1\nprecision: fp32"
        (tmp_path / "job.yaml").write_text(config)
        assert cli("train", "job.yaml", "--backend", backend, "--output-dir", out)[0] == 0
        assert ("stranger: 3.1.4" in (out / "run.yaml").read_text()) == (trainer != "sft")
        return json.loads((out / "metrics.jsonl").read_text())

    loss = train("sft", "torch")["loss"]
    neutral = [(name, backend) for name in ("hooked", "short") for backend in ("torch", "jax")]
    for step in (train(*each) for each in [*neutral, ("split", "jax")]):
        assert step["from_the_plugin"] == 1 and step["loss"] == pytest.approx(loss, rel=1e-5)
    assert train("split", "torch")["loss"] == pytest.approx(2 * loss, rel=1e-5)
