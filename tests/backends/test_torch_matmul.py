"""Products through oneDNN, forced on here whatever the processor and however small the matrices."""

import os

import pytest
import torch
from torch.nn import functional

from crosstune_torch.cpu import matmul
from tests import reference, runs

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available())
    or torch.cuda.is_available(),
    reason="needs an x86 CPU as the device",
)


@pytest.fixture
def calls(monkeypatch):
    seen, product = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *a: seen.append(a) or product(*a))
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "LEAST_COLUMNS", 1)
    torch.manual_seed(0)
    return seen


@pytest.mark.parametrize("shape", [(24,), (7, 24), (2, 7, 24)])
@pytest.mark.parametrize(
    "layout", [torch.clone, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 2)[:, :24]]
)
@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (2,)])
def test_values_and_gradients_are_those_of_float64(shape, layout, trained, calls):
    inputs = torch.randn(shape), layout(torch.randn(10, 24)), torch.randn(10)
    upstream = torch.randn(*shape[:-1], 10)

    def results(function, dtype):
        leaves = [each.detach().to(dtype).requires_grad_(i in trained) for i, each in enumerate(inputs)]
        output = function(*leaves).clamp_(max=3)  # In place, as OLMo clips its queries.
        return output.detach(), *torch.autograd.grad(output, [leaves[i] for i in trained], upstream.to(dtype))

    pairs = zip(results(matmul.linear, torch.float32), results(functional.linear, torch.float64), strict=True)
    for got, expected in pairs:
        runs.assert_close(got, expected, 1e-6)
    assert len(calls) == 1 + (0 in trained) + (1 in trained)


@pytest.mark.parametrize("rows", [1, 2, 8, 9, 64])
def test_a_product_with_the_weight_first_is_the_same(rows):
    x, weight, bias = torch.randn(1, rows, 24), torch.randn(10, 24), torch.randn(10)
    with matmul.weight_first():
        got = matmul.linear(x, weight, bias)
    assert got.is_contiguous()
    runs.assert_close(got, functional.linear(x, weight, bias), 1e-6)


def test_a_tall_sum_of_products_is_made_in_parts(calls):
    lefts, rights = torch.randn(2, 3, 9000), torch.randn(2, 3, 512)
    total = torch.full((9000, 512), torch.nan)
    for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        matmul.add_product(total, left.T, right, first=index == 0)
    runs.assert_close(total, torch.einsum("nki,nkj->ij", lefts.double(), rights.double()), 1e-6)
    assert len(calls) > 2


def test_torch_keeps_what_onednn_does_not_suit(calls, monkeypatch):
    x, weight = torch.randn(7, 24), torch.randn(10, 24)
    assert matmul.linear(x[:0], weight).shape == (0, 10)  # An expert that was sent no token.
    assert matmul.linear(x.double(), weight.double()).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(x, weight).dtype == torch.bfloat16
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert matmul.linear(x, weight).equal(x @ weight.T)
    assert not calls


@pytest.mark.parametrize(
    ("name", "avx512", "expected"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)],
)
def test_the_make_of_the_processor_decides(name, avx512, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    assert matmul.prefers_onednn.__wrapped__() == expected


def test_a_run_limits_the_kernel_caches_unless_the_user_has(calls, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "500")
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    runs.train(tiny, tmp_path, max_steps=1)
    assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("32", "500")


@pytest.mark.parametrize(("family", "checkpoints"), [("llama", False), ("llama", True), ("qwen2", False)])
def test_a_run_is_that_of_plain_transformers(family, checkpoints, calls, tmp_path):
    model, rows = reference.save_family(tmp_path / "model", family), runs.token_rows()
    settings = {"dataset": rows, "shuffle": False, "gradient_checkpointing": checkpoints}
    got = runs.train(model, tmp_path / "run", **settings)
    runs.assert_same_steps(got, reference.train(reference.load(model), rows, max_steps=4, learning_rate=1e-2))
    assert {(32, 32), (48, 32), (32, 48)} <= {tuple(weight.shape) for _, weight, *_ in calls}


@pytest.mark.parametrize("changes", [{"lora_r": 4}, {"trainer": "dpo"}, {"trainer": "dpo", "lora_r": 4}])
def test_adapters_and_references_run_as_with_mkl(changes, calls, tiny, tmp_path, monkeypatch):
    if "trainer" in changes:
        changes |= {
            "dataset": [{"prompt": f"Count {n}.", "chosen": " one", "rejected": " no"} for n in range(8)]
        }
    got = runs.train(tiny, tmp_path / "onednn", **changes)
    count = len(calls)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: False)
    runs.assert_same_steps(got, runs.train(tiny, tmp_path / "mkl", **changes))
    assert 0 < count == len(calls)
