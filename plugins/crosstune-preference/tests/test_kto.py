import shutil

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

import crosstune
from crosstune import Chat, Completion, RowError, UserError
from crosstune.testing import tiny_pairs, tiny_tokenizer
from crosstune_preference.unpaired import read_rated, unpair

PAIRS = tiny_pairs(8)
ROWS = [
    {
        "prompt": pair["prompt"][0]["content"],
        "completion": pair["chosen" if good else "rejected"][0]["content"],
        "label": good,
    }
    for pair, good in zip(PAIRS, [True, True, False, True] * 2, strict=True)
]
KEYS = {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 0.7, "per_device_train_batch_size": 4}
ASK, YES, NO = {"role": "user", "content": "Well?"}, *({"role": "assistant", "content": a} for a in "YN")


def in_trl(model, tiny, folder, rows=ROWS, **keys):
    """TRL's steps, and its rows in the order in which it took them."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = trl.KTOTrainer(
        model,
        AutoModelForCausalLM.from_pretrained(tiny),
        args=trl.KTOConfig(folder, logging_steps=1, gradient_checkpointing=False, **quiet, **KEYS, **keys),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
    )
    trainer.train()
    return trainer.state.log_history[:-1], trainer.train_dataset.select_columns(list(rows[0])).to_list()


def assert_same(steps, expected):
    names = {"loss": "loss", "grad_norm": "grad_norm", "kl": "kl", "reward_chosen": "rewards/chosen"}
    for ours, theirs in names.items():
        found = [step.get(ours, 0) for step in steps]
        assert found == pytest.approx([step[theirs] for step in expected], rel=1e-4, abs=1e-6), ours


@pytest.mark.parametrize(
    ("backend", "keys", "layout"),
    [
        ("torch", {}, {"micro_batch_tokens": 1}),
        ("jax", {}, {}),
        ("torch", {"loss_type": "apo_zero_unpaired"}, {}),
        ("torch", {"max_length": 22}, {"overlong": "truncate"}),
    ],
)
def test_it_trains_as_in_trl(backend, keys, layout, train, tiny, tmp_path):
    keys = {"max_steps": 3, "learning_rate": 1e-3, **keys}
    expected, rows = in_trl(AutoModelForCausalLM.from_pretrained(tiny), tiny, tmp_path / "trl", **keys)
    assert (expected[-1]["kl"] > 0.1) == ("loss_type" not in keys)
    assert_same(
        train(trainer="kto", backend=backend, dataset=rows, shuffle=False, **KEYS, **keys, **layout), expected
    )


def test_lora_resumed_on_the_other_backend_is_trl_s(train, tiny, tmp_path):
    from datasets import Dataset

    rows = Dataset.from_list(ROWS[:4]).shuffle(seed=42).to_list()  # The order that TRL gives these four.
    config = {"trainer": "kto", "dataset": rows, "shuffle": False, "lora_r": 2, "learning_rate": 1e-2, **KEYS}
    config |= {"max_steps": 2, "save_steps": 1}
    unbroken = train(**config)
    model = AutoModelForCausalLM.from_pretrained(tiny)
    model = PeftModel.from_pretrained(model, tmp_path / "out/checkpoint-1", is_trainable=True)
    expected, order = in_trl(model, tiny, tmp_path / "trl", ROWS[:4], max_steps=1)
    assert [row["prompt"] for row in order] == [row["prompt"] for row in rows] and expected[0]["kl"] > 0.01
    assert_same(unbroken[1:], expected)

    shutil.rmtree(tmp_path / "out/checkpoint-2")
    assert_same(train(**config, resume=True, backend="jax")[1:], expected)


def test_a_full_run_on_unpaired_chats_resumes_exactly(train, tmp_path):
    config = {"trainer": "kto", "dataset": PAIRS[:3], "eval_dataset": PAIRS[3:5], "transforms": ["unpair"]}
    config |= {"batch_size": 4, "max_steps": 3, "save_steps": 1}
    unbroken = train(**config)
    assert unbroken[-1]["eval_reward_margin"] > 0
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"out/checkpoint-{step}")
    resumed = train(**config, resume=True)
    for key in ("loss", "kl", "eval_loss"):
        assert [line.get(key) for line in resumed] == [line.get(key) for line in unbroken]


def test_its_targets_are_those_of_sft(tiny):
    chats = [{"prompt": [ASK, NO, ASK], "completion": [YES]}, {"prompt": "A:", "completion": " b"}]
    kto, sft = (crosstune.load(model=tiny, trainer=name, backend="torch") for name in ("kto", "sft"))
    ours, theirs = kto.step([chat | {"label": 1} for chat in chats]), sft.step(chats)
    assert (ours.tokens, ours.target_tokens) == (theirs.tokens, theirs.target_tokens)
    with pytest.raises(UserError, match=r"row 1.*'weight'"):
        kto.step([ROWS[0], ROWS[1] | {"weight": 2}])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "completion": [NO], "label": False},
        {"prompt": "Well?", "completion": [NO], "label": 0},
        {"messages": [ASK, NO], "label": "FALSE"},
        {"instruction": "Well?", "output": "N", "kto_tag": False},
    ],
)
def test_every_form_of_a_chat_reads_the_same(row):
    example = read_rated(row)
    assert example.contents == (Chat([ASK, NO], prompt_messages=1),) and example.values == {
        "desirable": False
    }


def test_ids_are_taken_as_they_are():
    (tokens,) = read_rated({"prompt_ids": [5, 6], "completion_ids": [7], "label": 1}).contents
    assert (list(tokens.input_ids), list(tokens.labels)) == ([5, 6, 7], [-100, -100, 7])


def test_unpair_gives_each_side_its_label():
    whole = {"prompt": "Well?", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES], "id": 3}
    *rows, bad = unpair(
        iter(
            [whole, {"chosen": "It is a", "rejected": "It is b"}, ROWS[0], {"chosen": "a", "rejected": None}]
        )
    )
    assert [(*read_rated(row).contents, row["label"]) for row in rows[:4]] == [
        (Chat([ASK, YES], prompt_messages=1), True),
        (Chat([ASK, NO], prompt_messages=1), False),
        (Completion("It is", " a"), True),
        (Completion("It is", " b"), False),
    ]
    assert rows[0]["id"] == 3 and rows[4] == ROWS[0] and isinstance(bad, RowError)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": PAIRS}, r"transforms: \[unpair\]"),
        ({"dataset": [ROWS[0] | {"label": "good"}]}, "true or false"),
        ({"dataset": [{"text": "a", "label": True}]}, "no prompt"),
        ({"dataset": [{"messages": [ASK], "label": True}]}, "must end in the assistant's turn"),
        ({"max_length": 22}, "max_length: 22"),
        ({"batch_size": 1}, "at least 2"),
        ({"packing": True}, "no `packing`"),
        ({"completion_only_loss": False}, "the answer alone"),
    ],
)
def test_mistakes_are_named_before_training(keys, message, train, tmp_path):
    with pytest.raises(UserError, match=message):
        train(**{"trainer": "kto", "dataset": ROWS, **keys})
    assert not (tmp_path / "out").exists()
