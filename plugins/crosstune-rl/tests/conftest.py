import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import crosstune

PROMPTS = [
    {"prompt": [{"role": "user", "content": f"Say {n}" + "!" * n}], "letter": "ab"[n % 2]} for n in range(7)
]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["torch", "jax"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def toy():
    """Gives the name by which a config finds something of toys.py."""
    return lambda name: f"{Path(__file__).with_name('toys.py')}:{name}"


@pytest.fixture(scope="session")
def talker(toy, tmp_path_factory):
    return crosstune.import_object(toy("talker"))(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def settings(talker, toy):
    def make(backend="torch", **changes):
        usual = {
            "model": talker,
            "dataset": PROMPTS,
            "trainer": "grpo",
            "reward_funcs": toy("letters"),
        }
        usual |= {"batch_size": 8, "num_generations": 4, "max_completion_length": 6, "max_steps": 2}
        usual |= {"learning_rate": 1e-2, "precision": "fp32", "log_completions": True, "backend": backend}
        # On jax every batch gets one shape, so that a test waits for one compile.
        return (
            usual | ({"collator": {"name": "default", "smallest": 256}} if backend == "jax" else {}) | changes
        )

    return make


class Output:
    """What a run wrote."""

    def __init__(self, folder):
        self.folder = Path(folder)
        lines, self.completions = self._lines("metrics.jsonl"), self._lines("completions.jsonl")
        self.steps = [
            {k: v for k, v in line.items() if k != "step_seconds"} for line in lines if "loss" in line
        ]
        self.evaluations = [line for line in lines if "loss" not in line]

    def __getitem__(self, metric):
        return [step[metric] for step in self.steps]

    @property
    def weights(self):
        return load_file(next(self.folder.glob("*model.safetensors")))

    def assert_same_run(self, other):
        """The same rollouts and rewards exactly, and the same arithmetic to 1e-4."""
        assert self.completions and len(self.completions) == len(other.completions)
        for ours, theirs in zip(self.completions, other.completions, strict=True):
            assert ours == theirs | {"advantage": pytest.approx(theirs["advantage"], abs=1e-4)}
        assert self["reward"] == other["reward"] and any(self["grad_norm"])
        np.testing.assert_allclose(self["grad_norm"], other["grad_norm"], rtol=1e-4)
        np.testing.assert_allclose(self["loss"], other["loss"], atol=1e-5)

    def _lines(self, name):
        path = self.folder / name
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@pytest.fixture(scope="session")
def output():
    return Output


@pytest.fixture
def train(settings, tmp_path):
    def run(out="out", backend="torch", **changes):
        crosstune.train(settings(backend, **changes), output_dir=tmp_path / out)
        return Output(tmp_path / out)

    return run


@pytest.fixture
def register():
    """Registers for one test."""
    entries = []

    def add(category, target, name, **keywords):
        crosstune.Registry.do_register(category, target, name, **keywords)
        entries.append((category, name, keywords))
        return name

    yield add
    for category, name, keywords in entries:
        crosstune.Registry.unregister(category, name, **keywords)
