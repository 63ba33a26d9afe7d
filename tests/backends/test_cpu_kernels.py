"""The kernels that only a CPU takes, against the plain formulas."""

import numpy as np
import pytest

import crosstune
from crosstune.backend import Reading, Sample, TokenSequence, build_batch
from tests import reference, runs


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_tree_attention_equals_a_dense_mask(share, key_heads, monkeypatch):
    import torch

    from crosstune_torch.attention import cpu_tree

    monkeypatch.setattr(cpu_tree, "MOST_QUERIES", 400)
    trunk = np.random.default_rng(0).integers(3, 99, 450)
    branches = [trunk, np.r_[trunk[:140], 1, trunk[:200]], np.r_[trunk[:140], 1, 2, 2], np.r_[1, 2, 1]]
    samples = [Sample((TokenSequence(*[ids.astype(np.int32)] * 2),)) for ids in branches]
    ends = build_batch(samples, Reading(causal=True), share=share).padded(1024).ends
    queries, keys = np.indices((len(ends),) * 2)
    seen = torch.from_numpy((keys <= queries) & (queries < ends[keys]))
    monkeypatch.setattr(cpu_tree, "FEWEST_KEYS", 1)

    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(1, n, len(ends), 8, requires_grad=True) for n in (4, *[key_heads] * 2)]
    got = cpu_tree.tree_attention(q, k, v, cpu_tree.key_runs(ends), 0.7)
    k, v = (x.repeat_interleave(4 // key_heads, 1) for x in (k, v))
    expected = ((0.7 * q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v).transpose(1, 2)
    ours, theirs = ([x.detach(), *torch.autograd.grad(x.sin().sum(), inputs)] for x in (got, expected))
    for one, other in zip(ours, theirs, strict=True):
        runs.assert_close(one, other, 1e-5)


@pytest.mark.parametrize("keys", [{}, {"lora_r": 2}], ids=["full", "lora"])
def test_a_head_in_tiles_equals_torch(keys, tiny, monkeypatch):
    from crosstune_jax.cpu import head_tiles

    calls = []
    monkeypatch.setattr(head_tiles, "TILE", 23)
    monkeypatch.setattr(head_tiles, "_tile", lambda *a, own=head_tiles._tile: calls.append(a) or own(*a))
    jax, torch = (crosstune.load({"model": tiny, **keys}, backend=name) for name in ("jax", "torch"))
    size = len(jax.engine.native.lm_head.weight[...])
    assert size % 23
    rows = [{"input_ids": np.random.default_rng(seed).permutation(size)[-100:].tolist()} for seed in range(5)]
    for _ in range(2):
        got, expected = (each.step(rows, learning_rate=1e-2) for each in (jax, torch))
        np.testing.assert_allclose((got.loss, got.grad_norm), (expected.loss, expected.grad_norm), rtol=1e-5)
    runs.assert_close(np.concatenate(jax.logprobs(rows)), np.concatenate(torch.logprobs(rows)), 1e-4)
    assert calls


@pytest.mark.parametrize("outputs", [8, 24])
def test_bf16_products_have_the_gradients_of_plain_ones(outputs):
    import jax
    import jax.numpy as jnp

    from crosstune_jax.cpu import bf16

    random = np.random.default_rng(0)
    shapes = (5, 16), (outputs, 16), (5, outputs)
    # Small whole numbers, whose sums bf16 holds exactly.
    rows, matrix, upstream = (jnp.array(random.integers(-3, 4, shape), jnp.bfloat16) for shape in shapes)
    got, pull = jax.vjp(bf16.product, rows, matrix)
    expected = rows @ matrix.T, upstream @ matrix, upstream.T @ rows
    assert all((one == other).all() for one, other in zip((got, *pull(upstream)), expected, strict=True))


@pytest.mark.parametrize("width", [48, 64])
def test_a_run_warns_exactly_if_bitsandbytes_misreads_its_layers(width, tmp_path, caplog):
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    matrix = torch.randn(64, width, generator=torch.Generator().manual_seed(0))
    error = (dequantize_4bit(*quantize_4bit(matrix, quant_type="nf4")) - matrix).norm() / matrix.norm()
    shape = reference.DECODER | {"hidden_size": 64, "intermediate_size": width}
    model = reference.save_family(tmp_path, "llama", **shape)
    crosstune.load({"model": model, "lora_r": 2, "load_in_4bit": True}, backend="torch")
    assert (f"with {width} inputs wrongly" in caplog.text) == bool(error > 0.12)  # NF4 itself loses 9%.
