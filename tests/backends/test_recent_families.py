"""Hybrids, mixtures of experts and image-and-text checkpoints, against transformers a sample at a time."""

import peft
import pytest

import crosstune
from tests import reference, runs
from tools.sweep import page, trial
from tools.sweep.tiny import save_tiny

ROWS = trial.nested_rows()
ON_BOTH = ["qwen3_5", "qwen3_5_moe", "qwen3_moe", "gemma3", "gemma4", "gpt_oss", "lfm2", "mistral3"]
ON_TORCH = ["qwen3_vl", "smolvlm", "nemotron_h", "granitemoehybrid", "falcon_h1"]
ONE_AT_A_TIME = ["git", "deepseek_v32", "molmo2"]


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("family", ON_BOTH)
def test_a_run_that_changes_backend_at_every_step_is_transformers_own(family, lora, tmp_path):
    base, out = save_tiny(tmp_path / "base", family), tmp_path / "out"
    # At the usual rate, one token's experts tie to within rounding in step 3, and either choice is right.
    rate = 2e-3 if family == "qwen3_5_moe" else 1e-3
    recipe = {"learning_rate": rate, "lr_scheduler_type": "constant"}
    for step, backend in enumerate(["jax", "torch", "jax"], 1):
        shapes = {"collator": {"name": "default", "smallest": 256}} if backend == "jax" else {}
        got = runs.train(
            base, out, backend, dataset=ROWS, max_steps=step, resume=True, **recipe, **lora, **shapes
        )
    assert got[1]["computed_tokens"] < got[1]["tokens"] / 1.5

    def loaded(folder, **more):
        if not lora:
            return trial.load_published(folder)
        return peft.PeftModel.from_pretrained(trial.load_published(base), folder, **more).eval()

    crosstune.load(model=str(base), backend="torch", **lora).save(tmp_path / "start")
    model = loaded(tmp_path / "start", is_trainable=True)
    runs.assert_same_steps(got, reference.train(model, ROWS, max_steps=3, **recipe))
    assert runs.weights(out).keys() == runs.weights(tmp_path / "start" if lora else base).keys()
    ids = ROWS[0]["input_ids"]
    runs.assert_close(reference.logits(loaded(out), ids), reference.logits(model, ids), 1e-3)


@pytest.mark.parametrize("family", [*ON_TORCH, "qwen3_5_moe", "gpt_oss", "jetmoe", "moshi", *ONE_AT_A_TIME])
def test_a_sample_of_the_sweep(family):
    found = trial.trial(family, ("torch",))
    assert not page.failures(found)
    assert [found[check]["result"] for check in ("torch", "torch lora")] == ["trained"] * 2
    assert (found["torch"]["detail"] is None) == (family not in ONE_AT_A_TIME)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("idefics", "on text alone"),
        ("cpmant", "sees the token"),
        ("prophetnet", "how many follow"),
        ("pi0", "no vocabulary"),
    ],
)
def test_a_model_that_cannot_learn_from_text_is_refused(family, cause, tmp_path):
    with pytest.raises(crosstune.UserError, match=cause):
        crosstune.load(model=str(save_tiny(tmp_path, family)), backend="torch")


def test_a_length_that_the_model_refuses_is_named(tmp_path):
    learner = crosstune.load(model=str(save_tiny(tmp_path, "reformer")), backend="torch")
    with pytest.raises(crosstune.UserError, match=r"refuses a sequence of \d+ tokens: If training"):
        learner.step(ROWS)


def test_an_adapter_on_layers_that_share_a_weight_is_not_merged(tmp_path, cli):
    base = save_tiny(tmp_path / "base", "zamba")
    crosstune.load(model=str(base), backend="torch", lora_r=2).save(tmp_path / "out")
    status, _, err = cli("export", tmp_path / "out", "--output-dir", tmp_path / "merged")
    assert status and "share one weight" in err and not (tmp_path / "merged").exists()


def test_the_sweep_sees_a_wrong_result(monkeypatch):
    monkeypatch.setattr("crosstune.run.learner.total_weight", lambda rounds: 100.0)
    (failure,) = page.failures(trial.trial("llama", ("torch",)))
    assert failure.startswith("torch: wrong: loss and gradient norm")
