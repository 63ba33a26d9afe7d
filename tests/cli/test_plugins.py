import json
import subprocess
import sys

import pytest

from tests.plugins.fixtures import install, own_registry, site  # noqa: F401

HEAVY = {"torch", "jax", "flax", "transformers", "datasets", "numpy", "pyarrow", "peft"}


@pytest.mark.parametrize("arguments", [["--help"], ["plugins"], ["plugins", "--json"]])
def test_it_answers_without_importing_a_framework(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "crosstune", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "crosstune.cli.main" in imported and not HEAVY & imported


def test_it_lists_entries_with_their_backend_and_distribution(cli):
    listing = json.loads(cli("plugins", "--json")[1])
    assert listing["failed"] == []
    for category, name, backend in (("trainer", "sft", None), ("optimizer", "adamw", "jax")):
        entry = {"category": category, "name": name, "backend": backend, "distribution": "crosstune"}
        assert entry in listing["entries"]
    assert ["trainer", "sft", "-", "crosstune"] in [line.split() for line in cli("plugins")[1].splitlines()]


def test_it_shows_what_failed(cli, request):
    put = request.getfixturevalue("install")
    put("eager", "raise RuntimeError('at once')")
    put("rival", "", "[crosstune.packers]\nbfd = rival:bfd\n")
    put("lazy", "raise RuntimeError('when used')", "[crosstune.packers]\nlate = lazy:pack\n")
    eager, clash = json.loads(cli("plugins", "--json")[1])["failed"]
    assert eager == {"distribution": "eager", "plugin": "eager", "error": "RuntimeError: at once"}
    assert "both crosstune" in clash["error"] and "and rival" in clash["error"]
    checked = cli("plugins", "--check")[1]
    assert checked.count("FAILED") == 3 and "RuntimeError: when used" in checked
