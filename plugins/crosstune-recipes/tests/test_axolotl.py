import json
from pathlib import Path

import pytest

RECIPE = {
    "base_model": "org/model",
    "datasets": [{"path": "rows.json", "type": "alpaca"}],
    "learning_rate": "2e-5",
}


def with_rows(rows, described, **keys):
    Path("rows.json").write_text(json.dumps(rows))
    return RECIPE | {"datasets": [{"path": "rows.json", **described}]} | keys


def test_its_defaults_are_written_out(convert):
    config, comments = convert(RECIPE)
    assert config == {
        "model": "org/model",
        "dataset": "rows.json",
        "transforms": ["alpaca_prompt"],
        "max_length": 512,
        "overlong": "drop",
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 2e-5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "output_dir": "model-out",
        "save_total_limit": 4,
        "save_steps": "epoch",
    }
    assert "set `devices`" in comments


LORA = {"adapter": "qlora", "lora_r": 4, "lora_alpha": 4, "lora_target_linear": True, "load_in_4bit": True}


@pytest.mark.parametrize(
    ("theirs", "ours", "comment"),
    [
        (
            {"micro_batch_size": 2, "gradient_accumulation_steps": 4},
            {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
            "`batch_size` to 8 times",
        ),
        ({"optimizer": "paged_adamw_8bit"}, {"optim": "adamw_8bit"}, "never paged out"),
        ({"lora_r": 4, "adapter": None}, {"lora_r": None}, "No new adapter is made: lora_r"),
        (LORA, {"lora_r": 4, "lora_alpha": 4, "lora_target_modules": None, "load_in_4bit": True}, "experts"),
        (LORA | {"fsdp": ["full_shard"]}, {"sharding": "fsdp", "load_in_4bit": True}, ""),
        ({"fsdp_config": {"offload_params": False}}, {"sharding": "fsdp"}, "fsdp_config"),
        ({"lr_scheduler": "constant", "warmup_steps": 9}, {"warmup_steps": None}, "has no warm-up"),
        ({"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup_steps": None}, ""),
        (
            {"cosine_min_lr_ratio": 0.1},
            {"lr_scheduler_type": {"name": "cosine_with_min_lr", "min_lr_rate": 0.1}},
            "",
        ),
        (
            {"val_set_size": 0.1, "evals_per_epoch": 4, "num_epochs": 2},
            {"eval_dataset": 0.1, "eval_steps": 0.125},
            "",
        ),
        ({"fp16": True, "bf16": "auto"}, {"precision": "fp16"}, ""),
        ({"bf16": False}, {"precision": "fp32"}, ""),
        ({"unfrozen_parameters": ["^model.language_model.*", "lm_head"]}, {"freeze_projector": True}, ""),
        ({"tokens": {"eos_token": "</s>"}}, {"special_tokens": {"eos_token": "</s>"}}, ""),
        ({"context_parallel_size": 2}, {"context_parallel": 2}, ""),
        ({"processor_type": "AutoProcessor"}, {"freeze_vision": False}, ""),
        (
            {"wandb_project": "p", "wandb_watch": None},
            {"report_to": [{"name": "wandb", "project": "p"}]},
            "wandb_watch",
        ),
        ({"special_tokens": {"eos_token": "1e5"}, "tokens": ["a\nb"]}, {"added_tokens": ["a\nb"]}, ""),
        ({"flash_attention": True}, {}, "its own kernels: flash_attention"),
    ],
)
def test_keys(convert, theirs, ours, comment):
    config, comments = convert(RECIPE | theirs)
    assert {key: config.get(key) for key in ours} == ours
    assert comment in comments


@pytest.mark.parametrize(
    ("described", "entry"),
    [
        ({"path": "org/data", "name": "en", "split": "train[:1%]"}, {"name": "en", "split": "train[:1%]"}),
        ({"path": "a.jsonl", "ds_type": "json", "split": "train[:10]"}, {"max_rows": 10}),
        ({"path": "json", "data_files": "a.jsonl", "shards": 4}, {"path": "a.jsonl", "weight": 0.25}),
        (
            {"path": "org/data", "data_files": ["a.json"], "shards": 2},
            {"path": "hf://datasets/org/data/a.json", "weight": 0.5},
        ),
    ],
)
def test_where_data_is(convert, described, entry):
    assert convert(RECIPE | {"datasets": [described]})[0]["dataset"] == [{"path": described["path"]} | entry]


def test_all_that_has_no_equivalent_comes_at_once(problems, convert):
    recipe = RECIPE | LORA | {"optimizer": "lion_8bit", "relora": True, "lora_dropuot": 0.1, "seed": "x"}
    recipe |= {"unfrozen_parameters": ["a"], "datasets": [{"path": "a", "type": "quiz"}], "adam_beta1": 2}
    named = {problem.split("`")[1].partition(":")[0] for problem in problems(recipe)}
    assert named == {
        *("optimizer", "relora", "lora_dropuot", "seed", "unfrozen_parameters", "datasets[0].type"),
        "adam_beta1",
    }
    assert "LEFT OUT" in (comments := convert(recipe, "--partial")[1]) and "relora" in comments


def test_simpo_with_its_default_likelihood_term_is_refused(problems, convert):
    recipe = RECIPE | {"rl": "simpo", "datasets": [{"path": "a", "type": "chatml.intel"}]}
    assert ["cpo_alpha" in problem for problem in problems(recipe)] == [True]
    assert convert(recipe | {"cpo_alpha": 0})[0]["beta"] == 0.1


def test_datasets_that_need_different_transforms_are_refused(problems):
    datasets = [{"path": "a", "type": "alpaca"}, {"path": "b", "type": "alpaca:chat"}]
    assert "different ways" in problems(RECIPE | {"datasets": datasets})[0]


def test_alpaca_rows_get_its_prompt_and_no_template(convert, learned):
    rows = [
        {"instruction": "Add.", "input": "{1} 2", "output": "3", "text": "x"},
        {"instruction": "Hi", "output": "Yo"},
    ]
    convert(with_rows(rows, {"type": "alpaca"}))
    (first, targets), (second, _) = learned()
    assert "further context." in first and "further context." not in second
    assert first.endswith(f"\n\n### Instruction:\nAdd.\n\n### Input:\n{{1}} 2\n\n### Response:\n{targets}")
    assert targets.startswith("3<") and "request.\n\n### Instruction:\nHi\n\n### Response:\nYo" in second


def test_a_prompt_format_of_ones_own(convert, learned, problems):
    own = {
        "field_instruction": "q",
        "field_output": "a",
        "system_prompt": "S. ",
        "no_input_format": "[{instruction}]",
    }
    convert(with_rows([{"q": "Hi", "a": "Yo"}], {"type": own}))
    assert "S. [Hi]Yo" in learned()[0][0]
    assert "{question}" in problems(with_rows([], {"type": {"format": "{question}"}}))[0]


def test_chats_with_names_of_their_own(convert, learned):
    turns = [{"who": who, "says": says} for who, says in [("system", "Shh"), ("me", "Hi "), ("it", "Yo")]]
    described = {"type": "chat_template", "field_messages": "talk", "drop_system_message": True}
    described |= {"message_property_mappings": {"role": "who", "content": "says"}}
    described |= {"roles": {"user": ["me"], "assistant": ["it"]}}
    convert(with_rows([{"talk": turns}], described, chat_template="llama3"))
    ((text, targets),) = learned()
    assert "Shh" not in text and "user<|end_header_id|>\n\nHi<|eot_id|>" in text and targets.startswith("Yo")


def test_pairs_are_chats_even_as_text(convert, learned):
    rows = [{"prompt": "Hi", "chosen": "Yo", "rejected": "No"}]
    config, _ = convert(with_rows(rows, {"type": "chatml.prompt_pairs"}, rl="dpo", rl_beta=0.3))
    assert (config["trainer"], config["beta"]) == ("dpo", 0.3)
    assert [targets for text, targets in learned() if "user\nHi" in text] == ["Yo<|im_end|>", "No<|im_end|>"]


def test_grpo_runs_the_users_own_functions(convert, cli, tiny):
    Path("mine.py").write_text(
        "def short(completions, gold, **_):\n    return [-len(each[0]['content']) for each in completions]\n"
        "def rows(cfg, *_, **__):\n    def change(row, tokenizer=None):\n"
        "        return {'prompt': [{'role': 'user', 'content': row['q']}], 'gold': row['a']}\n"
        "    return change, {'remove_columns': ['q']}\n"
    )
    trl = {"reward_funcs": ["mine.short"], "num_generations": 2, "max_completion_length": 4}
    keys = {
        "rl": "gdpo",
        "trl": trl,
        "micro_batch_size": 2,
        "max_steps": 1,
        "sequence_len": 64,
        "base_model": tiny,
    }
    config, _ = convert(with_rows([{"q": "Hi", "a": "Yo"}], {"type": "mine.rows"}, **keys))
    assert config["multi_objective_aggregation"] == "normalize_then_sum"
    status, _, err = cli("train", "run.yaml", "--backend", "torch")
    assert status == 0, err
    assert "rewards/short" in Path("model-out/metrics.jsonl").read_text()
