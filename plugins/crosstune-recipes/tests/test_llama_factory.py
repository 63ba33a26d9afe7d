import json
from pathlib import Path

import pytest

RECIPE = {"model_name_or_path": "org/model", "do_train": True, "dataset": "plain"}
TAGS = {"role_tag": "who", "content_tag": "says", "user_tag": "me", "assistant_tag": "it"}
INFO = {
    "plain": {"file_name": "rows.json"},
    "hub": {
        "hf_hub_url": "org/data",
        "ms_hub_url": "x",
        "subset": "en",
        "columns": {"prompt": "q", "response": "a"},
    },
    "pairs": {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "talk", "chosen": "good", "rejected": "bad"},
        "tags": TAGS,
    },
    "seen": {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "images": "images"},
    },
    "heard": {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", "audios": "audios"},
    },
}


@pytest.fixture(autouse=True)
def info(workplace):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))


def test_its_defaults_are_written_out(convert):
    config, comments = convert(RECIPE)
    assert config == {
        "model": "org/model",
        "dataset": "data/rows.json",
        "max_length": 2048,
        "ignore_keys": ["history", "system", "tools"],
        "overlong": "truncate",
        "lora_r": 8,
        "lora_alpha": 16,
        "per_device_train_batch_size": 8,
        "num_train_epochs": 3,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "linear",
        "precision": "fp32",
    }
    assert "A blank line joins" in comments and "learns any line break" in comments


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"finetuning_type": "full", "lora_rank": 4}, {"lora_r": None}),
        ({"lora_target": "q_proj, v_proj"}, {"lora_target_modules": ["q_proj", "v_proj"]}),
        ({"adapter_name_or_path": "saves/a"}, {"model": "saves/a", "lora_r": None}),
        ({"stage": "dpo", "pref_loss": "simpo"}, {"trainer": "simpo", "beta": 0.1}),
        ({"stage": "pt"}, {"trainer": "lm", "packing": True, "packing_strategy": "wrapped"}),
        ({"warmup_ratio": 0.1, "warmup_steps": 0}, {"warmup_steps": 0.1}),
        ({"val_size": 0.1, "eval_strategy": "epoch"}, {"eval_dataset": 0.1, "eval_steps": "epoch"}),
        ({"quantization_bit": 4, "ddp_timeout": 9}, {"load_in_4bit": True, "ddp_timeout": 9}),
        ({"dataset": "seen"}, {"image_folder": "data", "max_image_pixels": 589824, "freeze_projector": True}),
        (
            {"dataset": "hub", "max_samples": 5},
            {
                "dataset": [
                    {
                        "path": "org/data",
                        "name": "en",
                        "max_rows": 5,
                        "columns": {"instruction": "q", "output": "a"},
                    }
                ]
            },
        ),
    ],
)
def test_keys(convert, theirs, ours):
    config, _ = convert(RECIPE | theirs)
    assert {key: config.get(key) for key in ours} == ours


def test_all_that_has_no_equivalent_comes_at_once(problems):
    found = problems(RECIPE | {"dataset": "heard,absent", "use_galore": True, "finetuning_type": "oft"})
    assert len(found) == 4
    for cause in ("audios", "doesn't describe 'absent'", "use_galore", "DoRA"):
        assert any(cause in problem for problem in found)


def test_a_missing_dataset_info_is_named(problems):
    assert "elsewhere/dataset_info.json can't be read" in problems(RECIPE | {"dataset_dir": "elsewhere"})[0]


def test_a_column_that_it_leaves_unread_stays_unread(convert, learned):
    Path("data/rows.json").write_text(
        json.dumps([{"instruction": "Hi", "input": "you", "output": "Yo", "system": "Shh"}])
    )
    convert(RECIPE | {"template": "qwen3_nothink"})
    ((text, targets),) = learned()
    assert "Shh" not in text and "user\nHi\n\nyou<|im_end|>" in text and targets == "Yo<|im_end|>"


def test_pairs_with_tags_of_their_own(convert, learned):
    row = {
        "talk": [{"who": "me", "says": "Hi"}],
        "good": {"who": "it", "says": "Yo"},
        "bad": {"who": "it", "says": "No"},
    }
    Path("data/rows.json").write_text(json.dumps([row]))
    convert(RECIPE | {"dataset": "pairs", "stage": "dpo", "template": "chatml"})
    assert [targets for text, targets in learned() if "user\nHi" in text] == ["Yo<|im_end|>", "No<|im_end|>"]


def test_the_second_trainer_has_other_defaults(convert, problems):
    Path("data/mix.yaml").write_text("one: {path: a.json, source: local, converter: pair, weight: 2}")
    recipe = {"model": "org/model", "train_dataset": "data/mix.yaml", "global_batch_size": 16}
    config, _ = convert(recipe | {"peft_config": {"name": "lora"}})
    expected = {
        "trainer": "dpo",
        "dataset": [{"path": "a.json", "weight": 2}],
        "batch_size": 16,
        "lora_dropout": 0.05,
    }
    expected |= {
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.01,
        "precision": "bf16",
    }
    assert expected.items() <= config.items() and "per_device_train_batch_size" not in config
    assert "peft_config.name: oft" in problems(recipe | {"peft_config": {"name": "oft"}})[0]
