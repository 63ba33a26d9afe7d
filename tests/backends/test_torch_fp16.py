"""`precision: fp16`, and its loss scale."""

import logging

import pytest
import torch

import crosstune
from crosstune.run import learner as learners
from crosstune.run.loss_scale import LossScale
from crosstune_torch import logprobs
from tests import reference, runs

ROWS = runs.token_rows()
RECIPE = {"max_steps": 4, "learning_rate": 1e-3}
FP16 = {"dataset": ROWS, "shuffle": False, "precision": "fp16", **RECIPE}


@pytest.fixture(scope="module")
def expected(tiny):
    return reference.train(reference.load(tiny), ROWS, **RECIPE)


def starting_at(value, monkeypatch):
    scale = LossScale(value)
    monkeypatch.setattr(learners, "LossScale", lambda: scale)
    return scale


def test_a_step_that_overflows_is_redone_at_a_lower_scale(tiny, expected, tmp_path, monkeypatch):
    scale = starting_at(2.0**24, monkeypatch)
    runs.assert_same_steps(runs.train(tiny, tmp_path, **FP16, micro_batch_tokens=64), expected, 3e-3)
    assert 2**10 < scale.value < 2**20


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("max_grad_norm", [0.0, 0.1])
def test_the_optimiser_gets_the_gradient_without_the_scale(fused, max_grad_norm, tiny, monkeypatch):
    """Adam's update hardly depends on the gradient's size, but its first moment does."""
    if not fused:
        monkeypatch.setattr(torch.optim, "AdamW", _unfused(torch.optim.AdamW))
    moments = []
    for precision in ("fp16", "fp32"):
        learner = crosstune.load(
            model=str(tiny), backend="torch", precision=precision, max_grad_norm=max_grad_norm
        )
        learner.step(ROWS)
        moments.append(dict(learner.engine.optimizer_state())["model.layers.0.mlp.up_proj.weight.exp_avg"])
    runs.assert_close(*moments, 1e-2)


def _unfused(adamw):
    return lambda *args, **kwargs: adamw(*args, **kwargs | {"fused": False})


def test_an_adapter_on_fp16_weights_keeps_the_fast_paths_with_large_logits(tmp_path, caplog):
    """Their summed squares have a gradient beyond fp16, which the probe would take for a leak."""
    model = reference.load(crosstune.testing.tiny_model(tmp_path / "small", vocab_size=20_000))
    model.model.norm.weight.data *= 8
    model.save_pretrained(tmp_path / "small")
    caplog.set_level(logging.INFO, "crosstune")
    got, exact = (
        crosstune.load(model=str(tmp_path / "small"), backend="torch", precision=each, lora_r=2)
        for each in ("fp16", "fp32")
    )
    assert got.model.get_input_embeddings().weight.dtype == torch.float16
    assert got.engine.why_no_trees is None and "logits are computed" not in caplog.text
    ours, theirs = (each.step(ROWS[:2]) for each in (got, exact))
    assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-2)


def test_the_head_takes_a_vocabulary_that_fp16_cannot_count():
    torch.manual_seed(0)
    layer, states = torch.nn.Linear(4, 100_000), (0.1 * torch.randn(3, 4)).requires_grad_()
    ids, weights = torch.tensor([1, 2, 3]), torch.full((3,), 1024.0)
    with torch.autocast("cpu", torch.float16):
        projection = logprobs.Projection(layer, logprobs.LogitTransform(), layer.out_features)
        got = projection.logprobs(states, logprobs.Targets(ids), weights)["logprobs"]
    exact = layer(states).log_softmax(-1)[range(3), ids]
    ours, theirs = (
        torch.autograd.grad(each @ weights, [states, *layer.parameters()]) for each in (got, exact)
    )
    for one, other in zip(ours, theirs, strict=True):
        runs.assert_close(one, other, 3e-3)


def test_a_gradient_that_no_scale_makes_finite_stops_the_run_with_the_weights_as_they_were(tiny):
    learner = crosstune.load(model=str(tiny), backend="torch", precision="fp16")
    weight = learner.model.model.norm.weight
    before = weight.detach().clone()
    with weight.register_hook(lambda gradient: gradient * torch.nan), pytest.raises(crosstune.UserError):
        learner.step(ROWS[:1])
    assert torch.equal(weight, before) and learner.step(ROWS[:1]).step == 1
