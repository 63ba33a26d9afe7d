"""Scripts written for TRL's and transformers' trainers."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import attrs
import numpy as np
import pytest

from crosstune import SFTConfig, SFTTrainer, UserError
from crosstune.testing import tiny_model, tiny_pairs, tiny_rows, tiny_tokenizer
from crosstune.trainers.classify import ClassifyConfig, ClassifyTrainer
from tests import runs

ROWS = runs.token_rows(8)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(backend="torch", folder="out", kind=SFTConfig, **changes):
    return kind(**runs.settings(None, folder, backend, **{"dataset": None, "shuffle": False, **changes}))


def dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.fixture
def only_backend(backend, monkeypatch):
    """A quick start has no config, and so gets the backend that is installed."""
    monkeypatch.setattr("crosstune.backend.choice.installed_backends", lambda: [backend])
    return backend


def test_the_sft_quick_start(only_backend, tiny, capsys):
    chats = dataset([row | {"source": "counting", "num_turns": 2} for row in tiny_rows(2)])
    trainer = SFTTrainer(model=str(tiny), train_dataset=chats)
    result = trainer.train()

    losses = [step["loss"] for step in runs.steps("trainer_output")]
    assert trainer.args.backend == only_backend and result.global_step == 3 and losses[2] < losses[0]
    assert "assistant_only_loss: true; there, false" in capsys.readouterr().err


def test_the_dpo_quick_start(only_backend, tiny):
    DPOTrainer = pytest.importorskip("crosstune_preference").DPOTrainer
    sides = ("chosen", "rejected")
    pairs = [{side: row["prompt"] + row[side] for side in sides} for row in tiny_pairs(2)]
    pairs = dataset([row | {"score_chosen": 8.0, "score_rejected": 2.0} for row in pairs])
    DPOTrainer(model=str(tiny), train_dataset=pairs).train()

    first, _, last = runs.steps("trainer_output")
    assert first["loss"] == pytest.approx(math.log(2), abs=0.01) and last["loss"] < first["loss"]


def test_the_grpo_quick_start(only_backend):
    GRPOTrainer = pytest.importorskip("crosstune_rl").GRPOTrainer
    pytest.importorskip("math_verify")
    accuracy_reward = pytest.importorskip("trl.rewards").accuracy_reward
    model = tiny_model("model", num_hidden_layers=1)
    # With so many ways to stop, a random model's replies are short.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(100, 259)]}))
    sums = dataset([{"prompt": [{"role": "user", "content": "1+1?"}], "solution": "$2$"}])
    GRPOTrainer(model=str(model), reward_funcs=accuracy_reward, train_dataset=sums).train()

    assert [0 <= step["rewards/accuracy_reward"] <= 1 for step in runs.steps("trainer_output")] == [True] * 3


def test_a_whole_script(backend, tiny, monkeypatch, capsys):
    import transformers

    uploads = {}
    hub = SimpleNamespace(
        create_repo=lambda name, **_: SimpleNamespace(repo_id=f"me/{name}"),
        upload_folder=lambda repo_id, folder_path, **_: uploads.update({repo_id: runs.weights(folder_path)}),
    )
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: hub)
    cadence = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "per_device_train_batch_size": 4}
    trainer = SFTTrainer(str(tiny), config(backend, **cadence), None, ROWS, {"seen": ROWS[:2]})
    assert trainer.processing_class.eos_token == "<|im_end|>" and trainer.state.global_step == 0
    result = trainer.train()
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_metrics("test", tested := trainer.evaluate(ROWS[2:4], metric_key_prefix="test"))
    trainer.save_state()

    losses = [step["loss"] for step in runs.steps("out")]
    assert result.training_loss == pytest.approx(np.mean(losses)) and result.metrics["epoch"] == 2
    assert f"train_loss: {result.training_loss}" in capsys.readouterr().out
    assert json.loads(Path("out/all_results.json").read_text()) == result.metrics | tested
    state = transformers.TrainerState.load_from_json("out/trainer_state.json")
    assert [each["loss"] for each in state.log_history if "loss" in each] == losses
    assert (state.global_step, state.best_metric) == (4, result.evaluation["eval_seen_loss"])
    assert Path(state.best_model_checkpoint).samefile("out/checkpoint-4")
    assert (trainer.args.per_device_train_batch_size, trainer.args.eval_strategy) == (4, "steps")
    assert trainer.evaluate("seen") == {"eval_loss": result.evaluation["eval_seen_loss"]}
    output = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert tested["test_loss"] == pytest.approx(mean_loss(output, ROWS[2:4]), rel=1e-4)
    assert trainer.push_to_hub(dataset_name="counting") == "me/out"
    np.testing.assert_equal(uploads["me/out"], runs.weights("out"))

    resumed = SFTTrainer(str(tiny), config(backend, "again", **cadence), None, ROWS, {"seen": ROWS[:2]})
    resumed.train(resume_from_checkpoint=Path("out/checkpoint-2"))
    runs.assert_same_bits("again", "out")
    assert [each["loss"] for each in resumed.state.log_history if "loss" in each] == losses


def mean_loss(model, rows):
    import torch

    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    with torch.no_grad():
        losses = [model(**{key: torch.tensor([row[key]]) for key in row}).loss.item() for row in rows]
    return np.average(losses, weights=counts)


def listener(heard):
    from transformers import TrainerCallback

    def hears(event):
        def method(self, args, state, control, **kwargs):
            heard.append((event, state.global_step, round(state.epoch, 9)))
            if event == "on_step_end" and state.global_step == 1:
                control.should_evaluate = control.should_save = control.should_log = True

        return method

    events = "init_end train_begin epoch_begin step_begin step_end log epoch_end evaluate save train_end"
    return type("Listener", (TrainerCallback,), {f"on_{e}": hears(f"on_{e}") for e in events.split()})


def test_a_callback_hears_what_it_would_from_transformers(tiny):
    import transformers

    keys = {"max_steps": 5, "per_device_train_batch_size": 1, "logging_steps": 5, "eval_steps": 5}
    keys |= {"eval_strategy": "steps", "save_steps": 5}
    ours, theirs, rows = [], [], [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 3
    trainer = SFTTrainer(tiny, config(**keys), train_dataset=rows, eval_dataset=rows)
    trainer.add_callback(listener(ours))
    trainer.train()
    transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(tiny),
        transformers.TrainingArguments("theirs", use_cpu=True, disable_tqdm=True, **keys),
        train_dataset=rows,
        eval_dataset=rows,
        callbacks=[listener(theirs)],
    ).train()
    assert ours == theirs and runs.checkpoints("out") == [1, 5]
    assert [entry["step"] for entry in trainer.state.log_history] == [1, 1, 5, 5, 5]


def test_early_stopping_on_a_metric_that_a_callback_adds(backend, tiny):
    from transformers import EarlyStoppingCallback, TrainerCallback

    class Grader(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            assert state.log_history[-1]["eval_loss"] == metrics["eval_loss"]
            metrics["eval_grade"] = np.float32([1, 5, 5.25, 4, 9][state.global_step - 1])

    best = {"metric_for_best_model": "grade", "load_best_model_at_end": True, "eval_steps": 1}
    callbacks = [Grader(), EarlyStoppingCallback(2, early_stopping_threshold=0.5)]
    trainer = SFTTrainer(tiny, config(backend, max_steps=5, **best), None, ROWS, ROWS, callbacks=callbacks)
    assert trainer.train().global_step == 4
    for lines in (runs.lines("out"), trainer.state.log_history):
        assert [line["eval_grade"] for line in lines if "eval_loss" in line] == [1, 5, 5.25, 4]
    runs.assert_same_bits("out", "out/checkpoint-3")


def test_a_callback_that_calls_the_trainer_gets_the_model_in_training(tiny):
    class Saver:
        def on_checkpoint(self, run):
            trainer.save_model("copy")

    trainer = SFTTrainer(tiny, config(max_steps=1), train_dataset=ROWS, callbacks=[Saver()])
    trainer.train()
    runs.assert_same_bits("copy", "out")


@pytest.mark.parametrize(
    ("event", "method", "message"),
    [
        ("on_pre_optimizer_step", lambda *_, **__: None, "never sent here"),
        ("on_step_end", lambda *_, optimizer=None, **__: None, "register an `optimizer`"),
        ("on_log", lambda *_, **given: given["lr_scheduler"], "Read `learning_rate`"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_training(event, method, message, tiny):
    from transformers import TrainerCallback

    callback = type("Odd", (TrainerCallback,), {event: method})
    with pytest.raises(UserError, match=message):
        SFTTrainer(tiny, config(), train_dataset=ROWS, callbacks=[callback]).train()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"compute_metrics": len}, "eval_reward_funcs"),
        ({"compute_loss_func": len}, r"loss\(self, outputs, xp\)"),
        ({"optimizers": (object(), None)}, "`optim`"),
        ({"quantization_config": object()}, "load_in_4bit"),
    ],
)
def test_an_argument_that_cannot_work_names_our_way(given, message):
    SFTTrainer("name", optimizers=(None, None), compute_loss_func=None, compute_metrics=None)
    with pytest.raises(UserError, match=message):
        SFTTrainer("name", **given)


def test_dpo_takes_trls_order_and_scores_new_rows_against_the_untrained_model(tiny):
    preference = pytest.importorskip("crosstune_preference")
    arguments, pairs = config(kind=preference.DPOConfig, max_steps=2), tiny_pairs(2)
    with pytest.raises(UserError, match="Leave it out"):
        preference.DPOTrainer(tiny, "another", arguments)
    trainer = preference.DPOTrainer(tiny, None, arguments, None, pairs, pairs[:1], tokenizer=tiny_tokenizer())
    known = trainer.train().evaluation["eval_loss"]
    both = trainer.evaluate({"a": pairs[1:], "b": pairs[::-1]})
    assert both["eval_b_loss"] == pytest.approx((known + both["eval_a_loss"]) / 2, rel=1e-4) and known < 0.5


def test_a_classifier_has_compute_metrics(tiny):
    def compute_metrics(prediction):
        logits, labels = prediction
        chosen = np.take_along_axis(logits, labels[:, None], 1)[:, 0]
        return {"entropy": np.mean(np.log(np.exp(logits).sum(1)) - chosen), "rows": len(prediction.label_ids)}

    rows = [{"text": "ab"[: 1 + index % 2] * index, "label": index % 3} for index in range(1, 6)]
    arguments = config(kind=ClassifyConfig, max_steps=1, batch_size=2, metric_for_best_model="entropy")
    trainer = ClassifyTrainer(tiny, arguments, None, rows, rows, compute_metrics=compute_metrics)
    scores = trainer.train().evaluation
    assert scores["eval_entropy"] == pytest.approx(scores["eval_loss"], rel=1e-4) and scores["eval_rows"] == 5
    assert trainer.state.best_metric == scores["eval_entropy"]


def peft_model(folder, **fields):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **fields))


def test_a_peft_model_trains_as_its_config_would(backend, tiny, capsys):
    model = peft_model(tiny, modules_to_save=["norm"])
    trainer = SFTTrainer(model, config(backend), train_dataset=ROWS, eval_dataset=ROWS[:2])
    before, after = trainer.evaluate(), trainer.train().evaluation
    keys = {
        "lora_r": 2,
        "lora_alpha": 8,
        "lora_target_modules": ["q_proj", "v_proj"],
        "modules_to_save": ["norm"],
    }
    runs.assert_same_steps(runs.steps("out"), runs.train(tiny, "plain", dataset=ROWS, shuffle=False, **keys))
    assert after["eval_loss"] < before["eval_loss"]
    if backend == "jax":
        assert "trains a copy" in capsys.readouterr().err
        return
    model.save_pretrained("own")
    runs.assert_same_bits("own", "out")
    assert mean_loss(model, ROWS[:2]) == pytest.approx(after["eval_loss"], rel=1e-4)
    with pytest.raises(UserError, match="Make a new trainer"):
        trainer.train()
    with pytest.raises(UserError, match="already trained"):
        SFTTrainer(model, config())


def test_a_peft_model_that_would_train_otherwise_here_is_refused(tiny):
    with pytest.raises(UserError, match="Keep one"):
        SFTTrainer(model := peft_model(tiny), config(lora_r=4))
    model.model.model.norm.requires_grad_(True)
    with pytest.raises(UserError, match=r"norm\.weight is trainable"):
        SFTTrainer(model, config())


@pytest.mark.parametrize("how", ["name", "adapter", "object"])
def test_a_second_train_goes_on_and_keeps_the_first(how, tiny):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny) if how == "object" else tiny
    arguments = config(max_steps=1, lora_r=2 if how == "adapter" else None)
    trainer = SFTTrainer(model, arguments, None, ROWS, ROWS)
    first, weights = trainer.train(), runs.weights("out")
    second = trainer.train()
    assert second.loss == pytest.approx(first.evaluation["eval_loss"], rel=1e-5) and second.loss < first.loss
    np.testing.assert_equal(runs.weights("out/crosstune-kept"), weights)
    assert trainer.train().loss == pytest.approx(second.evaluation["eval_loss"], rel=1e-5)
    assert runs.checkpoints("out/crosstune-kept") == runs.checkpoints("out") == [1]


def test_a_second_train_starts_over_where_it_always_did(tiny, capsys):
    trainer = SFTTrainer(config(max_steps=1, overwrite_output_dir=True), model=tiny, train_dataset=ROWS)
    first = trainer.train().loss
    assert trainer.train().loss == first and "starts again from `model`" in capsys.readouterr().err
    trainer.arguments = attrs.evolve(trainer.arguments, output_dir="other", overwrite_output_dir=False)
    assert trainer.train().loss == first


def test_a_subclass_may_have_its_own_state_and_args_but_nobody_changes_ours():
    class Own(SFTTrainer):
        def __init__(self):
            self.state, self.args = "mine", "also mine"
            super().__init__(SFTConfig())

    assert (Own().state, Own().args) == ("mine", "also mine")
    with pytest.raises(UserError, match="evolve"):
        SFTTrainer(SFTConfig()).args.max_steps = 3
