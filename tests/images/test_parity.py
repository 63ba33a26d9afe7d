"""Packed and shared images against plain transformers, one row at a time."""

import numpy as np
import pytest

import crosstune
from tests.images.models import (
    ON_BOTH,
    ON_TORCH,
    in_tower,
    inputs_of,
    load,
    loss_and_norm,
    mixed_rows,
    processor_of,
    target_logprobs,
)

ON_JAX = [(family, "jax") for family in ON_BOTH]
CASES = [(family, "torch") for family in ON_BOTH + ON_TORCH] + ON_JAX


def learner_of(folder, backend, **keys):
    return crosstune.load({"model": str(folder), "backend": backend, "learning_rate": 1e-3, **keys})


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(("family", "backend"), CASES)
def test_a_step_equals_transformers(vlm, family, backend, frozen):
    folder, rows = vlm(family), mixed_rows()
    learner = learner_of(folder, backend, freeze_vision=frozen, share_prefixes=frozen)
    result = learner.step(rows)

    expected = loss_and_norm(
        load(folder), processor_of(folder, family), rows, lambda name: not (frozen and in_tower(name))
    )
    np.testing.assert_allclose((result.loss, result.grad_norm), expected, rtol=1e-4)
    assert learner.engine.why_no_trees is None


@pytest.mark.parametrize(("family", "backend"), CASES)
def test_greedy_replies_equal_transformers(vlm, family, backend):
    folder, rows = vlm(family), mixed_rows()
    model, processor = load(folder), processor_of(folder, family)
    learner = learner_of(folder, backend, lora_r=2)
    replies = learner.sample(rows, temperature=0, max_new_tokens=4)

    assert learner.engine.why_no_decoder() is None
    for row, (reply,) in zip(rows, replies, strict=True):
        inputs = inputs_of(processor, row, prompt=True)
        made = model.generate(
            **inputs, do_sample=False, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        assert reply.token_ids == made.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        expected = [each.log_softmax(-1).max().item() for each in made.logits]
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "backend"), [(family, "torch") for family in ("gemma3", "qwen3_vl")] + ON_JAX
)
def test_an_adapter_on_the_tower_runs_in_peft(vlm, family, backend, tmp_path):
    from peft import PeftModel

    folder, rows = vlm(family), mixed_rows()
    learner = learner_of(folder, backend, lora_r=2, freeze_vision=False, freeze_projector=False)
    learner.step(rows, learning_rate=0.03)
    learner.save(tmp_path)
    result = learner.step(rows)

    model = PeftModel.from_pretrained(load(folder), tmp_path, is_trainable=True).eval()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert any(in_tower(name) and "lora_B" in name and p.any() for name, p in trained.items())
    assert any("modules_to_save" in name for name in trained)
    processor = processor_of(tmp_path, family)
    np.testing.assert_allclose(
        (result.loss, result.grad_norm), loss_and_norm(model, processor, rows), rtol=1e-4
    )

    (reloaded,) = learner_of(tmp_path, backend).logprobs(rows[4:5])
    np.testing.assert_allclose(reloaded, target_logprobs(model, processor, rows[4]).detach(), atol=1e-4)
