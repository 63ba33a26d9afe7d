"""`freeze` does what `requires_grad_(False)` does in transformers."""

import json
import re

import numpy as np
import pytest
from peft import PeftModel

import crosstune
from crosstune import UserError
from crosstune.models.freeze import Freeze
from crosstune.models.weights import Weights
from tests import reference, runs
from tools.sweep.tiny import save_tiny

ROWS = runs.token_rows(8)
RECIPE = {"max_steps": 3, "learning_rate": 1e-2, "weight_decay": 0.5}
OTHER = {"torch": "jax", "jax": "torch"}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return reference.save_family(folder, "llama", num_hidden_layers=3, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("experts") / "model", "qwen3_moe")


def only(model, trains):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and bool(re.search(trains, name)))
    return model


def changed(folder, start):
    got, was = runs.weights(folder), runs.weights(start)
    assert got.keys() == was.keys()
    return {name for name in got if not np.array_equal(got[name], was[name])}


def with_state(checkpoint):
    return {name.rpartition(".")[0] for name in Weights.in_folder(checkpoint, "optimizer")}


@pytest.mark.parametrize(
    ("patterns", "trains"),
    [
        ([".", r"!layers\.[12]\.", r"2\.mlp\.up"], r"layers\.1|layers\.2\.(?!mlp\.up)"),
        ([".", "!lm_head"], "embed_tokens"),
    ],
    ids=["some layers", "a tied head"],
)
def test_a_run_equals_transformers_and_resumes_on_the_other_backend(
    patterns, trains, backend, tied, tmp_path
):
    model = only(reference.load(tied), trains)
    expected = reference.train(model, ROWS, **RECIPE)
    keys = RECIPE | {"dataset": ROWS, "freeze": patterns, "gradient_checkpointing": True}
    runs.train(tied, tmp_path, backend, callbacks=[runs.StopAt(2)], **keys)
    runs.assert_same_steps(runs.train(tied, tmp_path, OTHER[backend], resume=True, **keys), expected)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert changed(tmp_path, tied) == with_state(tmp_path / "checkpoint-2") == trained
    ids = ROWS[0]["input_ids"]
    runs.assert_close(reference.logits(reference.load(tmp_path), ids), reference.logits(model, ids), 1e-3)


def test_an_adapters_tensors(backend, tied, tmp_path):
    keys = {"lora_r": 2, "lora_target_modules": ["q_proj", "up_proj"], "modules_to_save": ["lm_head"]}
    crosstune.load(model=str(tied), backend="torch", **keys).save(tmp_path / "start")
    model = PeftModel.from_pretrained(reference.load(tied), tmp_path / "start", is_trainable=True).eval()
    expected = reference.train(only(model, r"layers\.[12].*lora_B"), ROWS, **RECIPE)
    keys |= RECIPE | {"dataset": ROWS, "freeze": ["lora_A", r"layers\.0\.", "lm_head"]}
    runs.assert_same_steps(runs.train(tied, tmp_path / "out", backend, **keys), expected)
    moved = changed(tmp_path / "out", tmp_path / "start")
    assert len(moved) == 4 and moved == with_state(tmp_path / "out/checkpoint-3")


def test_experts_go_by_their_stored_names_and_freeze_together(backend, experts):
    def load(pattern):
        return crosstune.load(model=str(experts), backend=backend, freeze=pattern)

    size = load(r"experts\.\d+\.down_proj").engine.footprint
    stored = runs.weights(experts).items()
    assert size.parameters - size.trainable == sum(
        x.size for n, x in stored if re.search(r"\d\.down_proj", n)
    )
    with pytest.raises(UserError, match=r"experts\.0\.\w+.weight but not .* as one tensor"):
        load(r"experts\.0\.")


def test_frozen_weights_are_not_rounded_in_bf16(backend, tied, tmp_path):
    keys = {"model": str(tied), "backend": backend, "precision": "bf16", "freeze": "mlp|embed"}
    learner = crosstune.load(**keys)
    learner.save(tmp_path)
    assert not changed(tmp_path, tied)
    size = learner.engine.footprint
    assert size.budget.state_bytes == 4 * size.parameters + 12 * size.trainable


def test_plan_counts_what_trains(backend, tied, cli):
    flags = ["plan", "--model", tied, "--backend", backend, "--freeze"]
    trained = sum(tensor.size for name, tensor in runs.weights(tied).items() if ".1." in name)
    assert f"of which {trained:,} are trained" in cli(*flags, ".", r"!layers\.1\.")[1]
    assert "matches no tensor that this run would train" in cli(*flags, r"layers\.3\.")[2]


def test_the_backward_pass_ends_at_the_first_layer_that_trains(tied):
    keys = {"freeze": ["embed_tokens", r"layers\.0\."], "gradient_checkpointing": True}
    learner, seen = crosstune.load(model=str(tied), backend="torch", **keys), []
    learner.model.model.layers[0].register_forward_hook(lambda *call: seen.append(call[2].requires_grad))
    learner.step(ROWS)
    assert seen == [False]


def test_a_loaded_jax_model_is_divided_and_joined_again(tied):
    from crosstune_jax import load_model

    model, ids = load_model(tied), np.array(ROWS[0]["input_ids"])
    expected = reference.logits(reference.load(tied), ids.tolist())
    for patterns, count in (([r"layers\.0\."], 2), ([], 1)):
        crosstune.load(model=model, backend="jax", freeze=patterns)
        assert len(model.layers.runs) == count
        runs.assert_close(model(ids), expected)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (("a", "!c"), "'!c', which matches no tensor .* such as a, b"),
        (("a", "b"), "nothing to train"),
        (("!a",), 'put "." first'),
        (("*a",), "no regular expression"),
        (("a", "!"), "empty pattern"),
    ],
)
def test_mistakes(patterns, message):
    with pytest.raises(UserError, match=message):
        Freeze(patterns).among({"a": ["a"], "b": ["b"]}, {}, None)


def test_a_checkpoint_from_before_the_key_froze_nothing(tied, tmp_path):
    runs.train(tied, tmp_path, dataset=ROWS, max_steps=1)
    manifest = json.loads((path := tmp_path / "checkpoint-1/checkpoint.json").read_text())
    del manifest["config"]["freeze"], manifest["checksum"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"`freeze` was \[\] and is now"):
        runs.train(tied, tmp_path, dataset=ROWS, max_steps=2, resume=True, freeze="mlp")
    assert len(runs.train(tied, tmp_path, dataset=ROWS, max_steps=2, resume=True)) == 2
