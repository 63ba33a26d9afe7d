import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from crosstune.cli.main import main


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROSSTUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def convert(cli):
    """Gives the config, which is also left in run.yaml, and its comments as one line."""

    def run(recipe, *flags):
        Path("recipe.json").write_text(json.dumps(recipe))
        status, out, err = cli("convert", "recipe.json", *flags)
        assert status == 0, err
        Path("run.yaml").write_text(out, "utf-8")
        comments = " ".join(line.lstrip("# ") for line in out.splitlines() if line.startswith("#"))
        return YAML(typ="safe", pure=True).load(out), comments

    return run


@pytest.fixture
def problems(cli):
    def run(recipe):
        Path("recipe.json").write_text(json.dumps(recipe))
        status, out, err = cli("convert", "recipe.json")
        assert (status, out) == (2, "")
        return [line.removeprefix("  - ") for line in err.splitlines() if line.startswith("  - ")]

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from crosstune.testing import tiny_model

    return str(tiny_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def learned(cli, tiny):
    """Gives, for each sequence that run.yaml would train on, its text and the text of its targets."""

    def run():
        from transformers import AutoTokenizer

        status, out, err = cli("inspect", "run.yaml", "--model", tiny, "--json")
        assert status == 0, err
        decode = AutoTokenizer.from_pretrained(tiny).decode
        lines = map(json.loads, out.splitlines())
        return [(decode(x["input_ids"]), decode([t for t in x["labels"] if t != -100])) for x in lines]

    return run
