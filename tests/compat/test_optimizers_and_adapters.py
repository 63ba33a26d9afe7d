"""Other tools' names for optimisers and for LoRA's variants."""

import pytest

from crosstune import Registry, SFTConfig, TrainerConfig, UserError, api, option, options
from crosstune.registry import all_entries
from crosstune.registry.entries import table

LORA = {"lora_r": 4}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"optim": "paged_adamw_8bit"}, {"optim": "adamw_8bit"}),
        (LORA | {"init_lora_weights": True}, LORA),
        (
            LORA | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
            LORA | {"lora_rank_pattern": {"q_proj": 2}, "lora_alpha_pattern": {"v_proj": 3}},
        ),
        ({"use_peft": False, "use_dora": True, "lora_target_parameters": ["experts.down_proj"]}, {}),
    ],
)
def test_their_spelling_is_ours(theirs, ours):
    assert SFTConfig(**theirs) == SFTConfig(**ours)


@pytest.mark.parametrize("name", ["adafactor", "muon"])
def test_easydels_optimiser_of_the_same_name_is_not_taken_for_ours(name):
    with pytest.raises(UserError, match=f"write `optim: {name}`"):
        SFTConfig(optimizer=name)
    assert SFTConfig(**api.merged({"optimizer": name}, {"optim": name})).optim == name


@pytest.mark.parametrize(("key", "name"), [("optim", "paged_adamw_8bit"), ("optimizer", "muon")])
def test_a_plugins_optimiser_keeps_its_name(monkeypatch, key, name):
    all_entries()  # Plugins are found once, so before the table is set aside.
    monkeypatch.setattr(table, "entries", dict(table.entries))
    Registry.do_register("optimizer", object(), name, backend="torch")
    assert SFTConfig(**{key: name}).optim == name


def test_a_plugins_key_keeps_its_value():
    @options
    class Config(TrainerConfig):
        init_lora_weights: bool = option(default=False, help="")

    assert Config(init_lora_weights=True, use_peft=False).init_lora_weights is True
