import re
from pathlib import Path

import pytest

from crosstune import Registry

PLUGIN = Path(__file__).parents[1]


def test_the_example_converts_as_the_manual_shows_and_trains(cli, tiny, monkeypatch, tmp_path):
    monkeypatch.chdir(PLUGIN / "example")
    status, out, err = cli("convert", "axolotl.yaml")
    assert status == 0 and "how it differs" in err
    assert out in re.findall(
        r"```yaml\n(.*?)```", (PLUGIN.parents[1] / "docs/recipes.md").read_text("utf-8"), re.S
    )
    (tmp_path / "run.yaml").write_text(out)
    flags = ["--model", tiny, "--output-dir", tmp_path / "out", "--max-steps", 1, "--backend", "torch"]
    status, _, err = cli("train", tmp_path / "run.yaml", *flags)
    assert status == 0, err
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "must be a mapping"),
        (b"base_model: [", "can't be read"),
        (b"base_model: caf\xe9", "can't be read"),
        (b"#" * 2**21, "over 1 MiB"),
        (b"model: m\ndataset: d", "no training recipe"),
        (b"model_name_or_path: m\ndataset_name: d", "TRL's keys"),
        (b"model_name_or_path: m\nexport_dir: d", "trains nothing"),
        (b"base_model: m\ndatasets: [a]", "`datasets`: Input should be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_recipe(cli, content, cause):
    if content is not None:
        Path("recipe.yaml").write_bytes(content)
    status, out, err = cli("convert", "recipe.yaml")
    assert (status, out) == (2, "") and cause in err


def test_yaml_is_read_as_those_tools_read_it(cli):
    text = "base_model: m\ndatasets: [{path: d}]\nlearning_rate: 1e-5\n"
    text += "bf16: no\nsequence_len: 8\nsequence_len: 1_024"
    Path("recipe.yaml").write_text(text, "utf-16")
    assert {"precision: fp32", "max_length: 1024"} <= set(cli("convert", "recipe.yaml")[1].splitlines())


def test_a_trainer_that_isnt_installed_is_named(problems, monkeypatch):
    monkeypatch.setattr(Registry, "exists", lambda *_: False)
    recipe = {"base_model": "m", "datasets": [{"path": "d"}], "learning_rate": 1e-5, "rl": "dpo"}
    assert problems(recipe) == ["It needs `trainer: dpo`: pip install ./plugins/crosstune-preference"]


def test_no_secret_is_printed_and_no_key_escapes_its_comment(convert):
    recipe = {"base_model": "m", "datasets": [{"path": "d"}], "learning_rate": 1e-5}
    config, comments = convert(
        recipe | {"comet_api_key": "hush", "my_key": "hush", "a\nseed: 1": None}, "--partial"
    )
    assert "hush" not in comments and "my_key" in comments and "seed" not in config
