"""The trainer as code from EasyDeL, TRL or transformers calls it."""

import subprocess
import sys
from types import SimpleNamespace

import datasets
import pytest
import transformers

import crosstune
import crosstune_jax
from crosstune import SFTConfig, SFTTrainer
from crosstune.testing import tiny_rows, tiny_tokenizer
from tests import reference, runs

ROWS = runs.token_rows()


def config(folder, backend="torch", **changes):
    return SFTConfig(**runs.settings(None, folder, backend, **{"dataset": None, "shuffle": False, **changes}))


def test_the_documented_call(backend, tiny, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = None
    rows = datasets.Dataset.from_list([{"body": f"Text number {index}."} for index in range(12)])
    trainer = SFTTrainer(
        arguments=config(
            tmp_path / "run", backend, per_device_train_batch_size=2, packing=True, max_sequence_length=64
        ),
        model=str(tiny),
        processing_class=SimpleNamespace(tokenizer=tokenizer),
        train_dataset=rows,
        eval_dataset={"a": rows, "b": rows.select([0])},
        formatting_func=lambda row: row["body"],
    )
    assert not list(tmp_path.iterdir())
    before = trainer.evaluate()
    run = trainer.train()
    trainer.save_model(tmp_path / "saved")

    assert trainer.evaluate() == run.evaluation and list(before) == ["eval_a_loss", "eval_b_loss"]
    assert run.evaluation["eval_a_loss"] < before["eval_a_loss"] - 0.5
    assert (trainer.config.batch_size, trainer.config.max_length, tokenizer.pad_token) == (2, 64, None)
    runs.assert_same_bits(tmp_path / "saved", tmp_path / "run")


@pytest.mark.parametrize(
    "loader", [transformers.AutoModelForCausalLM.from_pretrained, crosstune_jax.load_model]
)
def test_a_loaded_model_of_either_kind_trains_on_either_backend(backend, loader, tiny, tmp_path):
    model, expected = loader(str(tiny)), reference.load(tiny)
    trainer = SFTTrainer(args=config(tmp_path, backend), model=model, train_dataset=ROWS)
    trainer.train()
    runs.assert_same_steps(
        runs.steps(tmp_path), reference.train(expected, ROWS, max_steps=4, learning_rate=1e-2)
    )
    if (loader is crosstune_jax.load_model) == (backend == "jax"):
        model.save_pretrained(tmp_path / "own")
        runs.assert_same_bits(tmp_path / "own", tmp_path)


def test_weights_that_the_user_froze_stay_frozen_or_the_run_is_refused(tiny, tmp_path):
    model = reference.load(tiny)
    model.model.layers[0].requires_grad_(False)
    with pytest.raises(crosstune.UserError, match="frozen"):
        SFTTrainer(config(tmp_path, "jax"), model=model, train_dataset=ROWS).train()
    SFTTrainer(config(tmp_path, "auto"), model=model, train_dataset=ROWS).train()
    before, after = runs.weights(tiny), runs.weights(tmp_path)
    assert all((before[name] == after[name]).all() == (".layers.0." in name) for name in before)


@pytest.mark.parametrize("loaded", [False, True])
def test_added_tokens_grow_the_model_alike_everywhere(backend, loaded, tiny, tmp_path):
    changes = {"special_tokens": {"pad_token": "<pad>"}, "added_tokens": ["Count"]}
    got = runs.train(reference.load(tiny) if loaded else tiny, tmp_path / "out", backend, **changes)
    runs.assert_same_steps(got, runs.train(tiny, tmp_path / "expected", **changes))
    saved, tokenizer = (
        reference.load(tmp_path / "out"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert (
        saved.config.vocab_size == len(tokenizer) == 261
        and saved.config.pad_token_id == tokenizer.pad_token_id == 259
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_a_transformers_style_collator_sets_the_targets(by_name, tiny, tmp_path):
    marker = "assistant\n"
    collator = crosstune.DataCollatorForCompletionOnlyLM(tiny_tokenizer(), marker)
    arguments = config(
        tmp_path,
        max_steps=1,
        collator={"name": "completion_only", "response_template": marker} if by_name else None,
    )
    rows = [{"text": f"user\nA question?\n{marker}Yes"}]
    SFTTrainer(arguments, None, tiny, rows, data_collator=None if by_name else collator).train()
    assert runs.steps(tmp_path)[0]["target_tokens"] == len("Yes") + 1


def test_a_wrong_config_type_is_a_type_error(tiny):
    for wrong in ({"max_steps": 1}, str(tiny), crosstune.TrainerConfig()):
        with pytest.raises(TypeError, match="SFTConfig"):
            SFTTrainer(wrong, model=tiny, train_dataset=tiny_rows())


def test_overriding_the_loss_drops_the_linear_declaration(backend, tiny, tmp_path):
    class Squared(SFTTrainer):
        def loss(self, outputs, xp):
            return outputs.logprobs**2

    Squared(
        config(tmp_path, backend, max_steps=1), model=tiny, train_dataset=[{"input_ids": [5, 6, 7]}]
    ).train()
    model, torch = reference.load(tiny), reference.torch
    loss = model(torch.tensor([[5, 6]])).logits[0].log_softmax(-1)[[0, 1], [6, 7]].square().mean()
    norm = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]).norm()
    runs.assert_same_steps(runs.steps(tmp_path), [{"loss": loss.item(), "grad_norm": norm.item()}])


def test_a_loss_of_the_wrong_shape_is_explained(backend, tiny, tmp_path):
    class Averaged(SFTTrainer):
        def loss(self, outputs, xp):
            return -xp.mean(outputs.logprobs)

    with pytest.raises(crosstune.UserError, match="one value for each target"):
        Averaged(config(tmp_path, backend), model=tiny, train_dataset=ROWS).train()


def test_every_public_name_imports_without_a_framework():
    code = "import sys; from crosstune import *; import crosstune.backend; "
    code += "print({'torch', 'jax', 'transformers'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "set()\n"
    )


def test_output_dir_may_be_given_by_position_as_in_transformers():
    assert SFTConfig("out", max_steps=2).output_dir == "out"
    with pytest.raises(TypeError, match="by position"):
        SFTConfig("out", 8)
