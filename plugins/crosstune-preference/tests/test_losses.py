import inspect
import math
import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import crosstune_preference
from crosstune import UserError
from crosstune.testing import check_trainer, tiny_model, tiny_pairs, tiny_tokenizer
from crosstune_preference import DPOConfig, ORPOConfig, RewardConfig, SimPOConfig

TOKENIZER = tiny_tokenizer()
PAIRS = [pair | {"margin": index / 4} for index, pair in enumerate(tiny_pairs(4))]


def ids_of(pair, side):
    """The whole chat's ids, and where its answer starts. The line end after the answer is no target."""
    prompt = TOKENIZER.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
    return TOKENIZER.apply_chat_template(pair["prompt"] + pair[side])["input_ids"], len(prompt)


def logprobs(model, pair):
    for side in ("chosen", "rejected"):
        ids, start = ids_of(pair, side)
        every = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        yield torch.stack([every[at - 1, ids[at]] for at in range(start, len(ids) - 1)])


def dpo(model, reference, pair):
    ours, theirs = logprobs(model, pair), logprobs(reference, pair)
    chosen, rejected = (0.5 * (a.sum() - b.sum()) for a, b in zip(ours, theirs, strict=True))
    return -0.9 * logsigmoid(chosen - rejected) - 0.1 * logsigmoid(rejected - chosen), chosen - rejected


def orpo(model, _, pair):
    chosen, rejected = (each.mean() for each in logprobs(model, pair))
    odds = [each.exp() / (1 - each.exp()) for each in (chosen, rejected)]
    return -chosen - 0.5 * logsigmoid(torch.log(odds[0] / odds[1])), 0.5 * (chosen - rejected)


def simpo(model, _, pair):
    chosen, rejected = (2.5 * each.mean() for each in logprobs(model, pair))
    return -logsigmoid(chosen - rejected - 0.3), chosen - rejected


def reward(model, _, pair):
    chosen, rejected = (
        model(torch.tensor([ids_of(pair, s)[0]])).logits[0, 0] for s in ("chosen", "rejected")
    )
    loss = -logsigmoid(chosen - rejected - pair["margin"]) + 0.1 * (chosen + rejected) ** 2
    return loss, chosen - rejected


FORMULAS = {
    "dpo": (dpo, {"beta": 0.5, "label_smoothing": 0.1}),
    "orpo": (orpo, {"beta": 0.5}),
    "simpo": (simpo, {"beta": 2.5, "simpo_gamma": 0.3}),
    "reward": (reward, {"center_rewards_coefficient": 0.1}),
}


@pytest.mark.parametrize("trainer", FORMULAS)
def test_with_lora_the_loss_and_gradient_are_the_formula(trainer, backend, train, tiny, tmp_path):
    """At step 2, when the adapter has moved away from the reference."""
    formula, keys = FORMULAS[trainer]
    config = {"dataset": PAIRS, "lora_r": 2, "learning_rate": 1e-2, "max_steps": 2, "save_steps": 1}
    first, second = train(trainer=trainer, backend=backend, **config, **keys)

    if trainer == "reward":
        base = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
    else:
        base = AutoModelForCausalLM.from_pretrained(tiny)
    model = PeftModel.from_pretrained(base, tmp_path / "out/checkpoint-1", is_trainable=True)
    reference = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    losses, margins = map(torch.stack, zip(*(formula(model, reference, pair) for pair in PAIRS), strict=True))
    losses.mean().backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()

    assert second["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    assert second["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert second["reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert second["reward_accuracy"] == (margins > 0).float().mean().item()
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize(
    ("backend", "loss_type"), [("torch", "sigmoid"), ("jax", "sigmoid"), ("torch", "ipo")]
)
def test_dpo_matches_trl_on_the_same_ids(backend, loss_type, train, tiny, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    texts = [{key: pair[key][0]["content"] for key in ("prompt", "chosen", "rejected")} for pair in PAIRS]
    common = {"beta": 0.2, "learning_rate": 1e-3, "max_steps": 5, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    theirs = trl.DPOTrainer(
        *(AutoModelForCausalLM.from_pretrained(tiny) for _ in range(2)),
        args=trl.DPOConfig(tmp_path / "trl", loss_type=[loss_type], logging_steps=1, **common, **quiet),
        train_dataset=Dataset.from_list(texts),
        processing_class=tiny_tokenizer(),
    )
    theirs.train()
    ids = theirs.train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]).to_list()

    for out, rows in (("ids", ids), ("texts", texts)):
        ours = train(out, trainer="dpo", backend=backend, dataset=rows, loss_type=loss_type, **common)
        for key in ("loss", "grad_norm"):
            expected = [line[key] for line in theirs.state.log_history[:5]]
            assert [line[key] for line in ours] == pytest.approx(expected, rel=1e-4)
        assert ours[0]["loss"] == pytest.approx(math.log(2) if loss_type == "sigmoid" else 2.5**2, rel=1e-5)


@pytest.mark.parametrize("trainer", FORMULAS)
def test_it_conforms(trainer):
    check_trainer(trainer, tiny_pairs(4), backends=["torch"])


def test_a_resumed_dpo_run_finds_its_stored_reference(train, tmp_path, monkeypatch):
    config = {"trainer": "dpo", "dataset": tiny_pairs(6), "batch_size": 2, "max_steps": 4, "save_steps": 2}
    unbroken = train(**config)
    shutil.rmtree(tmp_path / "out/checkpoint-4")

    def scored_again(*_):
        raise AssertionError("The reference was computed a second time.")

    monkeypatch.setattr("crosstune_torch.engine.TorchEngine.predict", scored_again)
    assert [line["loss"] for line in train(**config, resume=True)] == [line["loss"] for line in unbroken]


def test_a_stream_needs_a_fresh_adapter(train):
    config = {"trainer": "dpo", "dataset": PAIRS, "streaming": True, "max_steps": 1}
    with pytest.raises(UserError, match=r"remove `streaming`.*`lora_r`"):
        train(**config)
    assert train(**config, lora_r=2)[0]["loss"] == pytest.approx(math.log(2))


def test_an_adapter_that_is_continued_is_its_own_reference(train, tmp_path):
    config = {"trainer": "dpo", "dataset": PAIRS, "learning_rate": 1e-2, "max_steps": 2}
    assert train("first", **config, lora_r=2)[1]["loss"] < 0.65
    assert train(**config, model=tmp_path / "first")[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)


def test_batch_size_counts_pairs_whose_prompt_runs_once(train):
    config = {"trainer": "dpo", "dataset": PAIRS, "batch_size": 2, "num_train_epochs": 1}
    steps = train(**config, eval_dataset=PAIRS, micro_batch_tokens=1)
    *steps, evaluation = steps
    assert len(steps) == 2 and evaluation["eval_reward_accuracy"] == 1
    assert all(step["computed_tokens"] < 0.7 * step["tokens"] for step in steps)


def test_packed_pairs_give_the_same_loss(train):
    config = {"trainer": "simpo", "dataset": PAIRS, "max_steps": 1}
    (packed,), (plain,) = train("a", **config, packing=True, max_length=256), train("b", **config)
    assert packed["loss"] == pytest.approx(plain["loss"], rel=1e-5)


def test_dropout_is_off_by_default(train, tmp_path):
    model = tiny_model(tmp_path / "model", attention_dropout=0.5)
    assert train(trainer="dpo", model=model, dataset=PAIRS, max_steps=1)[0]["loss"] == pytest.approx(
        math.log(2)
    )
    assert all(config().disable_dropout for config in (ORPOConfig, SimPOConfig, RewardConfig))


def test_a_reward_model_loads_in_transformers(train, tmp_path):
    *_, evaluation = train(trainer="reward", dataset=PAIRS, eval_dataset=PAIRS, max_steps=3)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    margin = sum(reward(model, None, pair)[1].item() for pair in PAIRS) / len(PAIRS)
    assert evaluation["eval_reward_margin"] == pytest.approx(margin, rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss_type": "ipo", "label_smoothing": 0.1}, "no `label_smoothing`"),
        ({"loss_type": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"beta": 0}, "above 0"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        DPOConfig(**keys)


def test_a_new_loss_takes_under_25_lines():
    assert len(inspect.getsource(crosstune_preference.simpo).splitlines()) < 25


def test_it_imports_no_framework():
    code = "import sys, crosstune_preference; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
