"""One run shows all of a config's mistakes, and another tool's recipe is sent to `crosstune convert`."""

import attrs
import pytest

from crosstune import Registry, SFTConfig, UserError
from crosstune.cli import main
from crosstune.config.schema import Options, call_with_options, option, options


def lines(build, **keys):
    with pytest.raises(UserError) as caught:
        build(**keys)
    return str(caught.value).splitlines()


def test_unknown_keys_wrong_types_and_ranges_come_together():
    assert sorted(lines(SFTConfig, sede=1, max_length="long", adam_beta1=2, lora_r=0, packing=True)) == [
        "Unknown config key 'sede'. Did you mean 'seed'?",
        "`adam_beta1` must be below 1, not 2.0.",
        "`lora_r` must be at least 1, not 0.",
        "`max_length` must be a whole number, not 'long'.",
    ]


def test_a_refused_key_hides_no_mistake_and_another_tools_values_are_none():
    found = lines(
        SFTConfig, ignore_data_skip=True, seed="x", max_steps=-1, max_grad_norm=None, output_dir=None
    )
    assert [line.split("`")[1] for line in found] == ["ignore_data_skip: True", "seed"]


def test_a_missing_key_comes_with_the_others():
    @options
    class Own(Options):
        name: str = option(default=attrs.NOTHING, help="")
        size: int = option(default=1, help="", above=0)

    assert len(lines(Own, size=0, colour="red")) == 3


def test_a_components_mistakes_come_together():
    def build(size: int, name: str): ...

    assert len(lines(call_with_options, factory=build, given={"size": "x", "colour": 1}, what="packer")) == 3


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize(
    ("text", "tool"),
    [
        ("base_model: m\nsequence_len: 8\nplugins: [axolotl.integrations.liger.LigerPlugin]", "Axolotl"),
        ("model_name_or_path: m\nstage: sft\ntemplate: qwen", "LLaMA-Factory"),
        ("model: m\nmodel_class: llm\ncutoff_len: 8", "LLaMA-Factory"),
    ],
)
def test_train_says_to_convert_a_recipe(cli, tmp_path, monkeypatch, text, tool, installed):
    monkeypatch.setattr(Registry, "exists", lambda *_: installed)
    (recipe := tmp_path / "my recipe.yaml").write_text(text)
    status, _, err = cli("train", recipe)
    assert status == 2 and f"a recipe for {tool}" in err and f"crosstune convert '{recipe}'" in err
    assert ("pip install ./plugins/crosstune-recipes" in err) != installed


@pytest.mark.parametrize("text", ["model: m\ncutoff_len: 8", "trainer: sft\ntemplate: a\ncutoff_len: 8"])
def test_a_slip_or_a_named_trainers_key_makes_no_recipe(cli, tmp_path, text):
    (config := tmp_path / "run.yaml").write_text(text)
    assert "Unknown config key 'cutoff_len'. Use `max_length`." in cli("train", config)[2]


def test_convert_without_its_plugin_says_how_to_get_it(cli, monkeypatch):
    others = {name: entry for name, entry in main.installed_commands().items() if name != "convert"}
    monkeypatch.setattr(main, "installed_commands", lambda: others)
    status, _, err = cli("convert", "recipe.yaml")
    assert status == 2 and "pip install ./plugins/crosstune-recipes" in err


def test_an_unknown_key_hides_no_refused_one():
    with pytest.raises(UserError, match=r"(?s)lerning_rate.*deepspeed"):
        SFTConfig(lerning_rate=1e-4, deepspeed="zero3.json")
