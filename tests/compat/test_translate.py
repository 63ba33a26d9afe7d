"""Configs written for transformers, TRL and EasyDeL."""

import dataclasses
import enum
import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest

from crosstune import Registry, SFTConfig, SFTTrainer, TrainerConfig, UserError, api, option, options
from crosstune.backend.optimization import schedule
from crosstune.compat import table
from crosstune.compat.rules import Refused, Renamed, Rewritten
from crosstune.config.files import read_config
from crosstune.testing import tiny_rows

OURS = attrs.fields_dict(SFTConfig)
HUB = {"dataset_name": "someone/chats"}
needs_dpo = pytest.mark.skipif(not Registry.exists("trainer", "dpo"), reason="needs crosstune-preference")


class Schedulers(str, enum.Enum):  # noqa: UP042 - transformers' enums are of this older kind
    NONE = "none"


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def their_defaults(*names):
    import trl

    return {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for name in names
        for field in dataclasses.fields(getattr(trl, name))
    }


@pytest.mark.parametrize("trainer", ["sft", pytest.param("dpo", marks=needs_dpo)])
def test_every_field_of_trl_and_transformers_is_known_and_its_default_accepted(trainer):
    from transformers import TrainingArguments

    theirs = their_defaults(
        f"{trainer.upper()}Config", "ModelConfig", "ScriptArguments", "DatasetMixtureConfig"
    )
    assert {field.name for field in dataclasses.fields(TrainingArguments)} < set(theirs)
    config_class = Registry.get_or_raise("trainer", trainer).config_class
    assert set(theirs) - set(attrs.fields_dict(config_class)) - set(table.RULES) == set()
    config = config_class(**theirs)
    assert (config.max_steps, config.optim, config.report_to, config.lora_r) == (None, "adamw", (), None)
    assert (config.max_length, config.per_device_train_batch_size, config.eval_steps) == (1024, 8, None)


def test_the_dump_of_a_real_training_arguments_is_accepted(tmp_path):
    from transformers import TrainingArguments

    theirs = TrainingArguments(str(tmp_path), eval_strategy="epoch", lr_scheduler_type="cosine", use_cpu=True)
    config = SFTConfig(**{field.name: getattr(theirs, field.name) for field in dataclasses.fields(theirs)})
    assert (config.eval_steps, config.lr_scheduler_type, config.learning_rate) == ("epoch", "cosine", 5e-5)


def test_the_table_is_consistent():
    assert len(table.RULES) == len(table.TRANSFORMERS) + len(table.TRL) + len(table.EASYDEL)
    assert not set(table.RULES) & set(OURS)
    assert {rule.to for rule in table.RULES.values() if isinstance(rule, Renamed)} <= set(OURS)


CASES = [
    ({"model_name_or_path": "m", "max_seq_length": "64"}, {"model": "m", "max_length": 64}),
    ({"bf16": "True", "fp16": "False"}, {"precision": "bf16"}),
    ({"bf16": False, "fp16": True}, {"precision": "fp16"}),
    ({"bf16": False, "fp16": False}, {"precision": "fp32"}),
    ({"bf16": False, "precision": "fp16"}, {"precision": "fp16"}),
    ({"fp16": False}, {}),
    ({"dtype": "float16"}, {"precision": "fp16"}),
    ({"bf16": True, "dtype": "float16"}, {"precision": "bf16"}),
    ({"fp16": True, "dtype": "bfloat16"}, {"precision": "fp16"}),
    ({"parallelism_config": {"cp_size": 2, "tp_size": 1}}, {"context_parallel": 2}),
    ({"parallelism_config": SimpleNamespace(cp_size=4)}, {"context_parallel": 4}),
    ({"parallelism_config": {"dp_shard_size": 2}}, {}),
    ({"bf16": False, "dtype": "bfloat16"}, {"precision": "fp32"}),
    ({"torch_dtype": "torch.bfloat16"}, {"precision": "bf16"}),
    ({"model_init_kwargs": {"dtype": "bfloat16", "revision": "main"}}, {"precision": "bf16"}),
    ({"max_steps": "-1", "optim": "adamw_torch_fused", "report_to": ["none"], "output_dir": None}, {}),
    ({"warmup_ratio": 0.1, "warmup_steps": 0}, {"warmup_steps": 0.1}),
    ({"warmup_ratio": 0.1, "warmup_steps": 5}, {"warmup_steps": 5}),
    ({"warmup_ratio": 0.1, "lr_scheduler_type": "constant"}, {"lr_scheduler_type": "constant"}),
    ({"evaluation_strategy": "epoch", "eval_steps": 5}, {"eval_steps": "epoch"}),
    ({"eval_strategy": False, "eval_steps": 5}, {}),
    ({"eval_strategy": "steps", "logging_steps": 7}, {"eval_steps": 7, "logging_steps": 7}),
    ({"save_strategy": "no", "save_steps": 5}, {"save_steps": 0}),
    ({"save_strategy": "best", "eval_steps": 5}, {"save_steps": 5, "eval_steps": 5}),
    ({"resume_from_checkpoint": "out/checkpoint-5"}, {"resume": "out/checkpoint-5"}),
    ({"no_shuffle": True, "no_remove_unused_columns": True}, {"shuffle": False}),
    ({"fsdp": "full_shard auto_wrap", "num_processes": 4}, {"sharding": "fsdp", "devices": 4}),
    ({"use_peft": True, "lora_r": 64}, {"lora_r": 64, "lora_alpha": 32, "lora_dropout": 0.05}),
    ({"use_peft": False, "lora_r": 64, "lora_modules_to_save": ["lm_head"]}, {}),
    ({"eos_token": "<e>", "pad_token": "<p>"}, {"special_tokens": {"eos_token": "<e>", "pad_token": "<p>"}}),
    ({"chat_template_path": __file__}, {"chat_template": __file__}),
    ({"optimizer": "adamw_bnb_8bit"}, {"optim": "adamw_8bit"}),
    ({"truncation_mode": "keep_end"}, {"truncation_side": "left"}),
    (
        {"report_to": "tensorboard", "logging_dir": "logs", "use_wandb": True, "wandb_entity": "lab"},
        {"report_to": [{"name": "tensorboard", "folder": "logs"}, {"name": "wandb", "entity": "lab"}]},
    ),
    (
        {
            **HUB,
            "dataset_config": "en",
            "dataset_train_split": "a",
            "dataset_test_split": "b",
            "eval_steps": 2,
        },
        {
            "dataset": {"path": "someone/chats", "name": "en", "split": "a"},
            "eval_dataset": {"path": "someone/chats", "name": "en", "split": "b"},
            "eval_steps": 2,
        },
    ),
    ({"dataset_name": "rows.jsonl", "eval_strategy": "steps"}, {"dataset": "rows.jsonl", "eval_steps": 10}),
    (
        {"datasets": [{"path": "a/b"}, {"path": "json", "data_files": ["c.txt"]}], "test_split_size": 0.1},
        {"dataset": [{"path": "a/b"}, {"path": "c.txt", "format": "json"}], "eval_dataset": 0.1},
    ),
    ({"total_batch_size": "32", "gradient_accumulation_steps": "4"}, {"batch_size": 128}),
    ({"save_directory": "out/", "model_name": "first"}, {"output_dir": "out/first"}),
    ({"max_training_steps": 9, "clip_grad": None}, {"max_steps": 9, "max_grad_norm": 0}),
    ({"scheduler": Schedulers.NONE, "backend": "tpu"}, {"lr_scheduler_type": "constant", "backend": "jax"}),
    ({"train_on_inputs": True}, {"assistant_only_loss": False, "completion_only_loss": False}),
    (
        {"scheduler": "cosine", "learning_rate": 0.5, "learning_rate_end": 0.125},
        {"learning_rate": 0.5, "lr_scheduler_type": {"name": "cosine_with_min_lr", "min_lr_rate": 0.25}},
    ),
]


@pytest.mark.parametrize(("theirs", "ours"), CASES, ids=lambda keys: ",".join(keys))
def test_their_keys_become_ours(theirs, ours):
    assert SFTConfig(**theirs) == SFTConfig(**ours)


def test_every_rewritten_key_has_a_case():
    """A key that the table promises to read, and no rewrite does, would be dropped in silence."""
    tried = {key for theirs, _ in CASES for key in theirs} | {"env", "lr_scheduler_kwargs"}
    assert {key for key, rule in table.RULES.items() if isinstance(rule, Rewritten)} <= tried


def test_env_sets_variables(monkeypatch):
    monkeypatch.setenv("CROSSTUNE_EXAMPLE", "old")
    SFTConfig(env={"CROSSTUNE_EXAMPLE": 0})
    assert os.environ["CROSSTUNE_EXAMPLE"] == "0"


@pytest.mark.parametrize("settings", [{"min_lr": 1e-4}, {"min_lr_rate": 0.3}])
def test_cosine_with_a_floor_equals_transformers(settings):
    import torch
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    theirs = get_scheduler("cosine_with_min_lr", optimizer, 2, 10, settings).lr_lambdas[0]
    config = SFTConfig(
        learning_rate=1e-3,
        warmup_ratio=0.2,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs=settings,
    )
    assert list(map(schedule(config, 10), range(10))) == pytest.approx([1e-3 * theirs(i) for i in range(10)])


@pytest.mark.parametrize("key", [key for key, rule in table.RULES.items() if isinstance(rule, Refused)])
def test_what_would_change_the_training_is_refused(key):
    with pytest.raises(UserError, match=f"`{key}: 0.5` would change the training"):
        SFTConfig(**{key: 0.5})


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"max_length": 8, "max_seq_length": 9}, "`max_length: 8` and `max_seq_length: 9` are the same"),
        ({"seed": 1, "data_seed": 2}, "the same setting"),
        ({"model_name_or_path": "m", "lora_r": 8}, "Say which you mean"),
        ({"eval_strategy": "epochs"}, "Did you mean 'epoch'"),
        ({"dtype": "float64"}, "`dtype` must be one of"),
        ({"bf16": True, "fp16": True}, "`fp16: True` and `bf16: True` are the same"),
        ({"precision": "fp16", "fp16": False}, "the same setting"),
        ({"loss_type": "dft"}, "isn't supported"),
        ({"warmup_ratio": 1}, "below 1"),
        ({"chat_template_path": "someone/model"}, "is not a file"),
        ({"datasets": [{"path": "a/b", "fraction": 0.5}]}, "isn't supported"),
        ({"dataset": "rows.jsonl", "dataset_config": "en"}, "describes `dataset_name`"),
        ({"model_init_kwargs": {"rope_theta": 1}}, "model_overrides"),
        ({"deepspeed": "a.json", "load_in_8bit": True}, "deepspeed.*\n.*load_in_8bit"),
    ],
)
def test_what_is_unclear_is_an_error(theirs, message):
    with pytest.raises(UserError, match=message):
        SFTConfig(**theirs)


def test_a_trainers_own_key_is_never_translated():
    @options
    class Config(TrainerConfig):
        scheduler: str = option(default="", help="")

    config = Config(scheduler="mine")
    assert (config.scheduler, config.lr_scheduler_type) == ("mine", "linear")


@pytest.mark.parametrize(
    ("file", "flags", "ours"),
    [
        ({"model_name_or_path": "a"}, {"model": "b"}, {"model": "b"}),
        ({"max_length": 8}, {"max_seq_length": 9}, {"max_length": 9}),
        ({"bf16": True, "fp16": True, "dtype": "float16"}, {"precision": "fp32"}, {"precision": "fp32"}),
        ({"bf16": True}, {"fp16": "false"}, {"precision": "bf16"}),
        ({"bf16": True}, {"fp16": "true"}, {"precision": "fp16"}),
        ({"fp16": True}, {"bf16": "true"}, {"precision": "bf16"}),
        ({"fp16": True}, {"bf16": "false"}, {"precision": "fp16"}),
        ({"bf16": True}, {"no_bf16": True}, {"precision": "fp32"}),
        ({"warmup_steps": 5}, {"warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
        ({"save_strategy": "no"}, {"save_steps": 3}, {"save_steps": 3}),
        ({"total_batch_size": 4, "gradient_accumulation_steps": 2}, {"batch_size": 3}, {"batch_size": 3}),
        (
            {"total_batch_size": 4, "gradient_accumulation_steps": 2},
            {"total_batch_size": 3},
            {"batch_size": 6},
        ),
        ({"batch_size": 8}, {"per_device_train_batch_size": 2}, {"per_device_train_batch_size": 2}),
        (
            {**HUB, "dataset_config": "en", "dataset_train_split": "a"},
            {"dataset": "x.csv"},
            {"dataset": "x.csv"},
        ),
        ({"use_peft": False}, {"lora_r": 4}, {"lora_r": 4, "lora_alpha": 32, "lora_dropout": 0.05}),
        ({"lora_r": 4}, {"use_peft": "false"}, {}),
    ],
)
def test_a_flag_beats_the_file_in_any_spelling(file, flags, ours):
    assert SFTConfig(**api.merged(file, flags)) == SFTConfig(**ours)


def test_notices_come_once_and_leave_out_what_is_set(capsys):
    config = SFTConfig(dataloader_num_workers=4, dataset_num_proc=2, hub_token="secret", max_length=64)
    SFTTrainer(attrs.evolve(config, seed=1), model="m")
    err = capsys.readouterr().err
    assert err.count("`dataloader_num_workers`, `dataset_num_proc` have no effect") == 1
    assert err.count("assistant_only_loss: true; there, false") == 1
    assert "max_length" not in err and "secret" not in err
    SFTConfig(max_training_steps=5)
    assert "weight_decay: 0; there, 0.01" in capsys.readouterr().err
    SFTConfig(max_steps=5)
    assert capsys.readouterr().err == ""


@needs_dpo
@pytest.mark.parametrize(
    ("keys", "trainer"),
    [({"beta": 0.2}, "dpo"), ({"loss_type": ["ipo"]}, "dpo"), ({"loss_type": "nll"}, "sft"), ({}, "sft")],
)
def test_a_trl_file_gets_the_trainer_that_it_was_written_for(capsys, keys, trainer):
    made = api.make_trainer({**HUB, **keys}, {})
    assert made.registered_name() == made.config.trainer == trainer
    err = capsys.readouterr().err
    assert "names no trainer" in err
    assert ("1e-6 in TRL's DPOConfig" in err) == (trainer == "dpo")


def test_preference_data_is_never_imitated_in_silence(cli, tiny, tmp_path):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    write_rows(tmp_path / "pairs.jsonl", [pair])
    write_rows(tmp_path / "both.jsonl", [tiny_rows(1)[0] | {"chosen": "b", "rejected": "c"}])
    inspect = ["inspect", "--model_name_or_path", tiny, "--dataset_name"]
    for name in ("pairs.jsonl", "both.jsonl"):
        status, _, err = cli(*inspect, tmp_path / name)
        assert status == 2 and "trainer: dpo" in err
    _, out, _ = cli(*inspect, tmp_path / "both.jsonl", "--columns", "{messages: messages}")
    assert "'chosen' and 'rejected' are ignored" in out


TRL_COMMAND = (
    "--learning_rate 2.0e-4 --num_train_epochs 1 --packing --per_device_train_batch_size 2 "
    "--gradient_accumulation_steps 8 --eos_token '<|im_end|>' --eval_strategy steps --eval_steps 100 "
    "--push_to_hub"
)


@pytest.mark.parametrize("lora", ["", "--use_peft --lora_r 32 --lora_alpha 16"])
def test_the_flags_of_trls_sft_examples_run(cli, tiny, tmp_path, monkeypatch, lora):
    uploads = []
    hub = SimpleNamespace(
        create_repo=lambda name, **_: SimpleNamespace(repo_id=name),
        upload_folder=lambda repo_id, **_: uploads.append(repo_id),
    )
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: hub)
    write_rows(tmp_path / "data/train.jsonl", tiny_rows(12))
    write_rows(tmp_path / "data/test.jsonl", tiny_rows(3))
    inputs = [
        "--model_name_or_path",
        tiny,
        "--dataset_name",
        tmp_path / "data",
        "--output_dir",
        tmp_path / "out",
    ]
    status, _, err = cli("train", *inputs, *shlex.split(f"{TRL_COMMAND} {lora}"))
    assert status == 0, err
    assert re.findall(r"(\d+) rows \(", err) == ["12", "3"] and "eval_loss" in err
    assert uploads == ["out"] and err.count("These defaults differ") == 1
    written = read_config(tmp_path / "out/run.yaml")
    assert set(written) <= set(OURS)
    assert (written["batch_size"], written["lora_r"]) == (16, 32 if lora else None)
    assert Path(tmp_path, "out/adapter_config.json").exists() == bool(lora)


@needs_dpo
def test_a_trl_dpo_file_runs_and_its_cadences_may_be_shares(cli, tiny, tmp_path):
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2)
    (tmp_path / "dpo.yaml").write_text(
        f"model_name_or_path: {tiny}\ndataset_name: {tmp_path}/pairs.jsonl\noutput_dir: {tmp_path}/out\n"
        "beta: 0.2\nmax_steps: 5\nsave_steps: 0.5\nlogging_steps: 0.2\neval_strategy: no\nreport_to: none\n"
    )
    status, _, err = cli("train", "--config", tmp_path / "dpo.yaml", "--no_remove_unused_columns")
    assert status == 0, err
    assert "step 1/5  loss 0.6931" in err
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == ["checkpoint-3", "checkpoint-5"]
