"""Which weights train, at what rates and with which optimiser, and rows that need a transform."""

import json
import math
import re
from pathlib import Path

import pytest

from crosstune import build_component

AXOLOTL = {"base_model": "org/model", "datasets": [{"path": "rows.json", "type": "alpaca"}]}
AXOLOTL |= {"learning_rate": 0.01}
LORA = AXOLOTL | {"adapter": "lora", "lora_r": 4, "lora_alpha": 4, "lora_target_linear": True}
FACTORY = {"model_name_or_path": "model", "do_train": True, "dataset": "rows"}
V1 = {"model": "model", "train_dataset": "rows.json"}
PATTERNS = {"lora_rank_pattern": {"q_proj": 2}, "lora_alpha_pattern": {"v_proj": 8}}


@pytest.fixture(autouse=True)
def files(workplace):
    for folder in ("data", "model"):
        Path(folder).mkdir()
    Path("data/dataset_info.json").write_text('{"rows": {"file_name": "rows.json"}}')
    Path("model/config.json").write_text('{"text_config": {"num_hidden_layers": 12}}')


@pytest.mark.parametrize(
    ("recipe", "ours"),
    [
        (AXOLOTL | {"optimizer": "adafactor"}, {"optim": "adafactor"}),
        (LORA | PATTERNS | {"peft_use_dora": True}, PATTERNS | {"use_dora": True}),
        (LORA | {"peft_init_lora_weights": "gaussian"}, {"init_lora_weights": "gaussian"}),
        (
            LORA | {"loraplus_lr_ratio": 16, "weight_decay": 0.1, "embedding_lr": 0.1},
            {"lr_scales": {"lora_B": 16}, "weight_decay": None},
        ),
        (
            FACTORY | {"loraplus_lr_ratio": 4, "use_dora": True, "weight_decay": 0.1},
            {"lr_scales": {"lora_B|lora_magnitude_vector": 4}, "weight_decay": 0.1, "use_dora": True},
        ),
        (FACTORY | {"use_muon": True, "optim": "adamw_torch"}, {"optim": "muon"}),
        (FACTORY | {"use_dft_loss": True}, {"trainer": "dft"}),
        (V1 | {"optim_config": {"name": "muon"}}, {"optim": "muon", "weight_decay": 0.1, "adam_beta2": 0.95}),
        (FACTORY | {"model_revision": "a1"}, {"model": "model"}),
    ],
)
def test_keys(convert, recipe, ours):
    config, _ = convert(recipe)
    assert {key: config.get(key) for key in ours} == ours


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (AXOLOTL | {"optimizer": "muon"}, "isn't ours"),
        (AXOLOTL | {"unfrozen_parameters": ["^model.embed_tokens.weight$[:32000]"]}, "frozen whole"),
        (AXOLOTL | {"lr_quadratic_warmup": True, "warmup_steps": 10}, "`warmup_ratio`"),
        (AXOLOTL | {"loraplus_lr_ratio": 16}, "needs a new adapter"),
        (LORA | {"peft_init_lora_weights": "pissa"}, "gaussian start"),
        (LORA | {"lora_model_dir": "saved", "revision_of_model": "a1"}, "Download that revision"),
        (V1 | {"optim_config": {"name": "muon", "momentum": 0.9}}, "momentum of 0.95"),
        (FACTORY | {"finetuning_type": "freeze", "model_name_or_path": "no/such/folder"}, "config.json"),
        (FACTORY | {"finetuning_type": "freeze", "use_llama_pro": True, "freeze_trainable_layers": 5}, "12"),
    ],
)
def test_what_only_seems_the_same_is_refused(problems, recipe, cause):
    assert [cause in problem for problem in problems(recipe)] == [True]


def test_a_revision_is_downloaded_first(convert):
    config, comments = convert(AXOLOTL | {"revision_of_model": "refs/pr/1"})
    assert config["model"] == "./model-refs-pr-1"
    assert "first: hf download org/model --revision refs/pr/1 --local-dir ./model-refs-pr-1" in comments


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({}, [10, 11]),
        ({"freeze_trainable_layers": -2}, [0, 1]),
        ({"freeze_trainable_layers": 3, "use_llama_pro": True}, [3, 7, 11]),
    ],
)
def test_freeze_tuning_counts_the_models_layers(convert, keys, layers):
    everything, exempt = convert(FACTORY | {"finetuning_type": "freeze"} | keys)[0]["freeze"]
    names = [f"model.layers.{number}.mlp.experts.1.w1.weight" for number in range(12)]
    assert everything == "." and [n for n in range(12) if re.search(exempt[1:], names[n])] == layers


@pytest.mark.parametrize(
    ("recipe", "trained"),
    [
        (
            AXOLOTL | {"unfrozen_parameters": ["model.layers.[1-9]+.mlp.up", "^model.norm|embed_tokens"]},
            {"model.layers.1.mlp.up_proj.weight", "model.norm.weight"},
        ),
        (
            FACTORY
            | {"finetuning_type": "freeze", "freeze_trainable_layers": 1, "freeze_trainable_modules": "mlp"},
            {f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "down", "gate")},
        ),
    ],
)
def test_only_the_named_weights_move(convert, cli, tiny, recipe, trained):
    from safetensors.numpy import load_file

    for rows in ("rows.json", "data/rows.json"):
        Path(rows).write_text('[{"instruction": "Hi", "output": "Yo"}]')
    keys = {"base_model" if "base_model" in recipe else "model_name_or_path": tiny}
    convert(recipe | keys | {"output_dir": "out", "max_steps": 1, "warmup_steps": 0})
    status, _, err = cli("train", "run.yaml", "--backend", "torch", "--precision", "fp32")
    assert status == 0, err
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (tiny, "out"))
    assert {name for name in before if (before[name] != after[name]).any()} == trained


def test_the_first_group_of_a_matrix_gives_its_rate(convert):
    groups = [
        {"name": "a", "modules": ["layers.1."], "lr": 0.02},
        {"name": "b", "modules": ["mlp"], "lr": 0.04},
    ]
    scales = convert(AXOLOTL | {"lr_groups": groups, "embedding_lr": 0.005})[0]["lr_scales"]
    factors = {
        "model.layers.1.mlp.up_proj.weight": 2,
        "model.layers.10.mlp.up_proj.weight": 4,
        "model.layers.1.input_layernorm.weight": 1,
        "model.layers.0.mlp.up_proj.bias": 1,
        "lm_head.weight": 0.5,
    }
    for name, factor in factors.items():
        assert [1, *(scales[pattern] for pattern in scales if re.search(pattern, name))][-1] == factor


def test_a_quadratic_warm_up(convert):
    config, _ = convert(AXOLOTL | {"lr_quadratic_warmup": True, "warmup_ratio": 0.2})
    share = build_component("scheduler", config["lr_scheduler_type"])
    assert "warmup_steps" not in config
    assert list(map(share, (0, 0.1, 0.2, 0.4, 1))) == pytest.approx([0, 0.25, 1, 0.5 + math.sqrt(1 / 8), 0])


def test_a_relative_of_alpaca(convert, learned):
    Path("rows.json").write_text('[{"question": "It is red.", "category": "Planets", "answer": "Mars"}]')
    convert(AXOLOTL | {"datasets": [{"path": "rows.json", "type": "jeopardy"}]})
    ((text, targets),) = learned()
    assert "It is red.\n\n### Input:\nPlanets" in text and targets.startswith("what is Mars")


def test_typed_parts(convert, learned, cli, tiny):
    def turn(role, text, **more):
        return {"role": role, "content": [{"type": "text", "value": text}], **more}

    chat = [turn("user", "Hi", loss_weight=0.0), turn("assistant", "Eh", loss_weight=0.0)]
    chat += [turn("user", "Hi!", loss_weight=0.0), turn("assistant", "Yo", loss_weight=1.0)]
    Path("rows.json").write_text(json.dumps([{"messages": chat}]))
    convert(V1)
    ((text, targets),) = learned()
    assert "Eh" in text and targets == "Yo<|im_end|>"
    Path("rows.json").write_text(json.dumps([{"messages": [chat[0], chat[1] | {"loss_weight": 0.5}]}]))
    assert cli("inspect", "run.yaml", "--model", tiny)[0] == 2
