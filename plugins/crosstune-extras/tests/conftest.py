import json

import pytest

import crosstune
from crosstune.testing import tiny_model


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["torch", "jax"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def train(tiny, tmp_path):
    """Trains into `tmp_path / out`, and gives the lines of its metrics.jsonl."""

    def run(out="out", **config):
        defaults = {"model": tiny, "backend": "torch", "precision": "fp32", "learning_rate": 1e-3}
        crosstune.train(defaults | config, output_dir=tmp_path / out)
        return [json.loads(line) for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]

    return run
