import runpy
import subprocess
import sys

import pytest

from crosstune.testing import trainers
from tests.plugins.fixtures import own_registry, rediscover, site  # noqa: F401

pytestmark = pytest.mark.usefixtures("site")


def test_it_installs_passes_its_tests_and_trains(cli, tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("new-plugin", "my-Loss2")[0] == 0
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", "--target", "site", "./my-Loss2"], check=True)
    rediscover()
    monkeypatch.chdir("my-Loss2")

    # The guide's tests run the same trainer on jax.
    monkeypatch.setattr(trainers, "installed_backends", lambda: ["torch"])
    tests = runpy.run_path("tests/test_crosstune_my_loss2.py")
    tests["test_it_conforms"]()
    tests["test_the_loss_is_its_formula"](tmp_path / "model")

    status, _, err = cli("train", "example.yaml", "--model", tiny)
    assert status == 0 and "my-Loss2 on torch" in err
    assert "crosstune-my-loss2: 0.1.0" in (tmp_path / "my-Loss2/out/run.yaml").read_text()
    assert cli("new-plugin", "my-Loss2")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "one name"),
        (["../up"], "can't name a plugin"),
        (["a.jax"], "can't name a plugin"),
        (["sft"], "already a trainer"),
        (["torch"], "crosstune_torch, which exists"),
        (["taken"], "already exists"),
    ],
)
def test_a_bad_name_writes_nothing(arguments, message, cli, tmp_path, monkeypatch):
    (tmp_path / "taken").write_text("mine")
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    status, _, err = cli("new-plugin", *arguments)
    assert status == 2 and message in err and sorted(tmp_path.rglob("*")) == before
