"""What only the torch backend has: its kernels, its probe and its ways with transformers' models."""

import logging

import numpy as np
import pytest
import torch
import transformers

import crosstune
from crosstune.backend import Reading, Sample, TokenSequence, build_batch
from crosstune_torch import logprobs
from crosstune_torch.attention import flex, segments
from crosstune_torch.attention.flex import BLOCK, FlexAttention, visible_blocks
from crosstune_torch.attention.kernel import Scores
from crosstune_torch.attention.segments import SegmentAttention
from tests import reference, runs

TRUNK = np.random.default_rng(0).integers(3, 99, 420).tolist()
SEQUENCES = [TRUNK, [*TRUNK[:140], 1, *TRUNK[:30]], TRUNK[:9], [1, 2], [2, 2, 2], [*TRUNK[:140], 1, 1]]
KINDS = [(True, True, None), (True, True, 50), (True, False, None), (True, False, 50), (False, False, None)]


def batch_and_mask(causal, share, window):
    samples = [
        Sample((TokenSequence(np.array(ids, np.int32), np.array([-100, *ids[1:]], np.int32)),))
        for ids in SEQUENCES
    ]
    batch = build_batch(samples, Reading(causal=causal), share=share)
    query, key = np.indices((batch.sizes[0],) * 2)
    seen = (key <= query) & (query < batch.ends[key]) if causal else batch.ends[query] == batch.ends[key]
    return batch, seen & (batch.position_ids[query] - batch.position_ids[key] < (window or 10**6))


def dense(query, key, value, seen, cap):
    scores = query @ key.repeat_interleave(2, 1).transpose(2, 3) * 0.3
    scores = torch.tanh(scores / cap) * cap if cap else scores
    weights = scores.masked_fill(~torch.from_numpy(seen), -torch.inf).softmax(-1)
    return (weights @ value.repeat_interleave(2, 1)).transpose(1, 2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", [SegmentAttention, FlexAttention])
@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize(("causal", "share", "window"), KINDS)
def test_kernels_equal_a_dense_mask(kernel, cap, causal, share, window, monkeypatch):
    monkeypatch.setattr(segments, "MASKED_QUERIES", 100)
    monkeypatch.setattr(flex, "run_compiled", lambda function, *args, whole: function(*args))
    batch, seen = batch_and_mask(causal, share, window)
    torch.manual_seed(0)
    has_backward = kernel is SegmentAttention
    inputs = [torch.randn(1, heads, len(seen), 16, requires_grad=has_backward) for heads in (4, 2, 2)]
    got = kernel(batch, torch.device("cpu"), causal=causal, window=window)(
        *inputs, Scores(scale=0.3, soft_cap=cap)
    )
    expected = dense(*inputs, seen, cap)
    runs.assert_close(got.detach(), expected.detach(), 1e-5)
    if has_backward:
        ours, theirs = (torch.autograd.grad(each.sin().sum(), inputs) for each in (got, expected))
        for one, other in zip(ours, theirs, strict=True):
            runs.assert_close(one, other, 1e-5)


@pytest.mark.parametrize(("causal", "share", "window"), [*KINDS, (True, False, 300)])
def test_flex_skips_and_trusts_the_right_blocks(causal, share, window):
    batch, seen = batch_and_mask(causal, share, window)
    count = -(-len(seen) // BLOCK)
    blocks = np.pad(seen, (0, count * BLOCK - len(seen))).reshape(count, BLOCK, count, BLOCK)
    some, every = visible_blocks(batch.padded(tokens=count * BLOCK), causal=causal, window=window)
    assert (some >= blocks.any((1, 3))).all() and not some.all()
    assert (every <= blocks.all((1, 3))).all() and every.any() == (window != 50 and not share)


def test_a_kernel_that_cannot_train_here_gives_way_and_says_so(tiny, tmp_path, caplog):
    got = runs.train(tiny, tmp_path / "flex", attention="flex")
    assert "FlexAttention can't train on this device" in caplog.text
    runs.assert_same_steps(got, runs.train(tiny, tmp_path / "auto"))


@pytest.mark.parametrize("temperature", [None, 0.7])
@pytest.mark.parametrize("linear", [True, False])
def test_the_chunked_head_with_bias_scale_and_cap(linear, temperature, monkeypatch):
    monkeypatch.setattr(logprobs, "DEFAULT_CHUNK_LOGITS", 4 * 50)
    torch.manual_seed(0)
    layer, states = torch.nn.Linear(8, 50), torch.randn(11, 8, requires_grad=True)
    ids, weights = torch.randint(50, (11,)), torch.randn(11)
    coefficients = weights if linear else None
    produced = logprobs.Projection(layer, logprobs.LogitTransform(3.0, 2.0), 50).logprobs(
        states, logprobs.Targets(ids, torch.full((11,), temperature) if temperature else None), coefficients
    )
    every = torch.distributions.Categorical(logits=2 * torch.tanh(3 * layer(states) / 2) / (temperature or 1))
    got, expected = produced["logprobs"], every.log_prob(ids)
    if temperature:
        runs.assert_close(produced["entropies"], every.entropy().detach(), 1e-5)
    runs.assert_close(got.detach(), expected.detach(), 1e-5)
    ours, theirs = (
        torch.autograd.grad(each @ weights, [states, *layer.parameters()]) for each in (got, expected)
    )
    for one, other in zip(ours, theirs, strict=True):
        runs.assert_close(one, other, 1e-5)


def test_a_tied_lookup_is_sparse_only_while_it_trains_and_the_gradient_is_dense(tiny, tmp_path):
    model, seen = reference.load(tiny), []
    lookup = model.get_input_embeddings()
    lookup.register_forward_hook(lambda module, *_: seen.append((module.training, module.sparse)))
    layouts = set()
    lookup.weight.register_post_accumulate_grad_hook(lambda weight: layouts.add(weight.grad.layout))
    runs.train(model, tmp_path, micro_batch_tokens=64)
    assert set(seen) == {(False, False), (True, True)} and layouts == {torch.strided}
    assert not lookup.sparse
    assert model.lm_head.weight is lookup.weight and isinstance(lookup.weight, torch.nn.Parameter)


def test_a_hook_on_a_tied_weight_gets_the_gradient_of_both_its_uses(tiny, tmp_path):
    models, rows = [reference.load(tiny), reference.load(tiny)], runs.token_rows()
    for model in models:
        model.lm_head.weight.register_hook(
            lambda gradient: gradient * (torch.arange(len(gradient)) > 6)[:, None]
        )
    got = runs.train(models[0], tmp_path, dataset=rows, shuffle=False)
    runs.assert_same_steps(got, reference.train(models[1], rows, max_steps=4, learning_rate=1e-2))


def test_a_cap_that_no_config_names_is_found_by_the_probe(tiny, tmp_path, caplog):
    class Capped(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits.clamp(max=30)
            return output

    caplog.set_level(logging.INFO, "crosstune")
    rows = runs.token_rows()
    got = runs.train(Capped.from_pretrained(tiny), tmp_path, dataset=rows, shuffle=False)
    assert "every token's logits are computed" in caplog.text
    runs.assert_same_steps(
        got, reference.train(Capped.from_pretrained(tiny), rows, max_steps=4, learning_rate=1e-2)
    )


@pytest.mark.parametrize(("family", "reason"), [("bloom", "one sample at a time"), ("gpt2", "dropout")])
def test_sharing_that_cannot_work_is_an_error(family, reason, tmp_path):
    with pytest.raises(crosstune.UserError, match=f"share_prefixes: true.*{reason}"):
        runs.train(reference.save_family(tmp_path / "model", family), tmp_path / "out", share_prefixes=True)


def test_fused_experts_are_stored_as_save_pretrained_stores_them_and_resume(tmp_path):
    folder = reference.save_family(tmp_path / "model", "mixtral")
    runs.train(folder, tmp_path / "whole")
    runs.train(folder, tmp_path / "parts", callbacks=[runs.StopAt(2)])
    runs.train(folder, tmp_path / "parts", resume=True)
    runs.assert_same_bits(tmp_path / "parts", tmp_path / "whole")
    assert runs.weights(tmp_path / "whole").keys() == runs.weights(folder).keys()


def test_lora_on_four_bit_weights_learns(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = crosstune.testing.tiny_model(tmp_path / "model", hidden_size=64, intermediate_size=64)
    exact = runs.train(folder, tmp_path / "exact", lora_r=4, batch_size=16)
    got = runs.train(folder, tmp_path / "out", lora_r=4, batch_size=16, load_in_4bit=True)
    assert 1e-5 < abs(got[0]["loss"] / exact[0]["loss"] - 1) < 0.05
    assert got[-1]["loss"] < got[0]["loss"] - 0.1
