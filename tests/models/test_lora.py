"""LoRA against PEFT: training, the saved adapter, and the merged export."""

import json

import numpy as np
import peft
import pytest
import transformers

import crosstune
from crosstune.testing import tiny_model, tiny_rows
from tests import reference, runs

ROWS = runs.token_rows()
IDS = ROWS[0]["input_ids"]
NEW_ROWS = [{"input_ids": [*row["input_ids"][:5], 259, 7, 260, 2]} for row in ROWS]
ADDED = {"added_tokens": ["<a>", "<b>"], "dataset": NEW_ROWS}
CASES = {
    "all linear": ("llama", {}),
    "rslora on some": ("llama", {"use_rslora": True, "lora_target_modules": r".*\.0\..*(q|down)_proj"}),
    "transposed": ("gpt2", {}),
    "tied head only": ("tied", {"lora_target_modules": ["lm_head"]}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "added tokens, tied": ("tied", ADDED),
    "added tokens, untied": ("llama", ADDED),
}


def base_model(folder, kind):
    return tiny_model(folder) if kind == "tied" else reference.save_family(folder, kind)


def export(cli, source, target, *flags):
    status, _, err = cli("export", source, "--output-dir", target, *flags)
    assert status == 0, err
    return target


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_lora_trains_as_peft_does_and_merges_to_the_same_logits(backend, case, tmp_path, cli):
    kind, changes = CASES[case]
    base = base_model(tmp_path / "base", kind)
    changes = {"lora_r": 4, "dataset": ROWS, "shuffle": False, "disable_dropout": True, **changes}
    runs.train(base, tmp_path / "start", **{**changes, "learning_rate": 0.0, "max_steps": 1})
    got = runs.train(base, tmp_path / "out", backend, **changes)

    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "start", is_trainable=True).eval()
    runs.assert_same_steps(got, reference.train(model, changes["dataset"], max_steps=4, learning_rate=1e-2))
    ids = changes["dataset"][0]["input_ids"]
    adapted = reference.logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").eval(), ids)
    runs.assert_close(adapted, reference.logits(model, ids), 1e-3)
    merged = reference.load(export(cli, tmp_path / "out", tmp_path / "merged"))
    runs.assert_close(reference.logits(merged, ids), adapted)
    assert merged.config.tie_word_embeddings == (kind != "llama" and case != "tied head only")
    start, end = runs.weights(tmp_path / "start"), runs.weights(tmp_path / "out")
    assert all(np.abs(end[name] - start[name]).max() > 1e-3 for name in start)
    assert any("trainable_tokens" in name for name in end) == case.startswith("added")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["distilbert", "llama"])
def test_a_classifier_adapter_carries_its_head_and_labels(backend, family, tmp_path, cli):
    auto = transformers.AutoModelForSequenceClassification
    base = reference.save_family(tmp_path / "base", family, transformers.AutoModel)
    rows = [{"text": "abc"[index % 3] * (index + 2), "label": "xyz"[index % 3]} for index in range(8)]
    runs.train(
        base, tmp_path / "out", backend, trainer="classify", dataset=rows, lora_r=2, disable_dropout=True
    )
    merged = reference.load(export(cli, tmp_path / "out", tmp_path / "merged"), auto)
    adapted = peft.PeftModel.from_pretrained(
        auto.from_pretrained(base, num_labels=3), tmp_path / "out"
    ).eval()
    runs.assert_close(reference.logits(merged, IDS), reference.logits(adapted, IDS))
    assert merged.config.id2label == {0: "x", 1: "y", 2: "z"}


def test_an_adapter_continues_from_where_it_was(backend, tiny, tmp_path):
    runs.train(tiny, tmp_path / "first", lora_r=4, eval_dataset=tiny_rows(8), dataset=tiny_rows(8))
    (got,) = runs.train(tmp_path / "first", tmp_path / "second", backend, dataset=tiny_rows(8), max_steps=1)
    assert got["loss"] == pytest.approx(runs.lines(tmp_path / "first")[-1]["eval_loss"], rel=1e-5)
    assert json.loads((tmp_path / "second/adapter_config.json").read_text())[
        "base_model_name_or_path"
    ] == str(tiny)
    with pytest.raises(crosstune.UserError, match="adapter with lora_r 4"):
        runs.train(tmp_path / "first", tmp_path / "third", lora_r=8)


def test_frozen_weights_stay_bf16_and_take_no_gradient_or_optimiser_state(tiny, tmp_path):
    trainer = crosstune.SFTTrainer(
        crosstune.SFTConfig(**runs.settings(tiny, tmp_path, lora_r=2, precision="bf16"))
    )
    trainer.train()
    kinds = {("lora_" in name, p.requires_grad, str(p.dtype)) for name, p in trainer.model.named_parameters()}
    assert kinds == {(True, True, "torch.float32"), (False, False, "torch.bfloat16")}
    state = crosstune.models.weights.Weights.in_folder(tmp_path / "checkpoint-4", "optimizer")
    assert set(state) == {
        f"{name}.{slot}" for name in runs.weights(tmp_path) for slot in ("exp_avg", "exp_avg_sq")
    }


def test_a_peft_config_is_the_same_as_the_keys(tiny, tmp_path):
    config = peft.LoraConfig(
        r=4, lora_alpha=5, use_rslora=True, target_modules=["v_proj"], task_type="CAUSAL_LM"
    )
    crosstune.SFTTrainer(
        crosstune.SFTConfig(**runs.settings(tiny, tmp_path / "object")), peft_config=config
    ).train()
    runs.train(tiny, tmp_path / "keys", lora_r=4, lora_alpha=5, use_rslora=True, lora_target_modules="v_proj")
    runs.assert_same_bits(tmp_path / "object", tmp_path / "keys")


@pytest.mark.parametrize(
    "field",
    [
        {"bias": "all"},
        {"init_lora_weights": False},
        {"layers_to_transform": 0},
    ],
)
def test_a_peft_field_that_cannot_be_honoured_is_an_error(field):
    with pytest.raises(crosstune.UserError, match=next(iter(field))):
        crosstune.SFTTrainer(peft_config=peft.LoraConfig(**field))


@pytest.mark.parametrize(("eos", "rows", "warned"), [(0, [], True), (0, [2], False), (2, [], False)])
def test_an_end_of_turn_token_that_the_base_never_stopped_on_is_named(eos, rows, warned, tmp_path, caplog):
    runs.train(
        tiny_model(tmp_path / "base", eos_token_id=eos),
        tmp_path / "out",
        lora_r=2,
        lora_token_rows=rows,
        max_steps=1,
    )
    assert ("Turns end with <|im_end|>" in caplog.text) == warned


def test_an_end_of_turn_row_of_zeros_is_named(tmp_path, caplog):
    base = tiny_model(tmp_path / "base")
    tensors = runs.weights(base)
    tensors["model.embed_tokens.weight"][2] = 0
    crosstune.backend.write_weights(base, tensors.items())
    runs.train(base, tmp_path / "out", lora_r=2, max_steps=1)
    assert "lora_token_rows: [2]" in caplog.text
