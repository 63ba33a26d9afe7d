"""The CUDA step, traced on a CPU: what is compiled, how often, and that it learns the same."""

import logging
import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import crosstune
from crosstune.backend import Budget
from crosstune_torch import compiling
from crosstune_torch.attention import choice
from crosstune_torch.attention.flex import FlexAttention
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.attention.varlen import VarlenAttention
from tests import reference, runs
from tests.backends.gpu_kernels import as_on_a_gpu, tracing

ROWS = runs.token_rows(8)
RECIPE = {"max_steps": 2, "learning_rate": 1e-2}
CPU = torch.device("cpu")


def load(folder, **changes):
    usual = {"backend": "torch", "precision": "fp32", "torch_compile": True, "learning_rate": 1e-2}
    return crosstune.load(model=str(folder), **usual | changes)


def row_of(length, seed=0):
    """It computes `length` tokens, since its last is only predicted."""
    return {"input_ids": np.random.default_rng(seed).integers(3, 99, length + 1).tolist()}


def holds(graph, *names):
    return all(
        any(re.search(rf"(\b|_){name}\b", str(node.target)) for node in graph.graph.nodes) for name in names
    )


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def recompute(monkeypatch, share):
    monkeypatch.setattr(Budget, "recomputed_share", lambda *_: share)


def test_a_capped_model_with_windows_trains_in_whole_blocks_that_no_layout_compiles_again(
    tmp_path, monkeypatch, caplog
):
    folder = reference.save_family(tmp_path, "gemma2")
    expected = reference.train(reference.load(folder), ROWS, **RECIPE, lr_scheduler_type="constant")
    with as_on_a_gpu("aot_eager") as graphs:
        learner = load(folder, share_prefixes=True)
        got = [learner.step(ROWS)]
        recompute(monkeypatch, 1.0)
        got.append(learner.step(ROWS))
        learner.evaluate(ROWS)
        counts = {name: len(each) for name, each in graphs.items()}
        # Under a block, whole blocks, one short of them, and as many tokens as the model is wide.
        for share, length in zip([0, 1, 0.5, 0, 1], [5, 128, 255, 256, 32], strict=True):
            recompute(monkeypatch, share)
            assert learner.step([row_of(length)]).computed_tokens == length
            learner.evaluate([row_of(length)])
        learner.sample(["Hi", "Count to ten"], max_new_tokens=3)
        list(learner.engine.generate([5, 6, 7], 3, np.argmax))
        learner.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)
    assert not warnings_in(caplog)
    runs.assert_same_steps([{"loss": each.loss, "grad_norm": each.grad_norm} for each in got], expected)
    assert {name: len(each) for name, each in graphs.items()} == counts
    # Two kinds of layer, in training and in evaluation. Global state in transformers may add two more.
    assert 4 <= counts["_call"] <= 6 and counts["_softmax"] == 2 and counts["_attend"] == 1
    assert all(holds(graph, "flex_attention", "linear", "gelu") for graph in graphs["_call"])


def test_in_bf16_packing_takes_flash_attention_and_a_tree_takes_flex(tmp_path, caplog):
    folder = reference.save_family(tmp_path, "mistral")
    model = reference.load(folder)
    apart = [row_of(length, seed) for seed, length in enumerate([20, 3, 31])]
    expected = reference.train(
        model, [*apart, *ROWS[:3]], **RECIPE, batch_size=3, lr_scheduler_type="constant"
    )
    with as_on_a_gpu() as graphs:
        learner = load(folder, precision="bf16", share_prefixes=True, gradient_checkpointing=True)
        got = [learner.step(apart), learner.step(ROWS[:3])]
        learner.step(apart)
        count = len(graphs["_call"])
        for lengths in ([128], [2, 2], [8, 70, 8, 9]):
            learner.step([row_of(length, seed) for seed, length in enumerate(lengths)])
    assert not warnings_in(caplog)
    runs.assert_same_steps([{"loss": each.loss, "grad_norm": each.grad_norm} for each in got], expected, 3e-2)
    packed, tree, *_ = graphs["_call"]
    assert len(graphs["_call"]) == count <= 4
    assert holds(packed, "varlen_attn", "silu") and holds(tree, "flex_attention", "silu")


@pytest.mark.parametrize("causal", [True, False])
def test_flash_attention_is_given_the_sequences_and_the_window(causal):
    with as_on_a_gpu():
        for windowed in {False, causal}:
            usage = choice.Usage(4, 2, 8, 8, causal, windowed)
            choice._check(VarlenAttention, usage, CPU, torch.float32, trees=False)


def test_flex_attention_has_sinks_and_is_never_left_unfused(monkeypatch):
    with as_on_a_gpu():
        monkeypatch.setattr(compiling, "MOST_VARIANTS", 1)
        choice._check(FlexAttention, choice.Usage(4, 2, 8, 8, has_sinks=True), CPU, torch.float32, trees=True)
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            choice._check(FlexAttention, choice.Usage(4, 2, 8, 8), CPU, torch.float32, trees=True)


def test_more_variants_than_dynamo_allows_are_compiled_and_its_own_limit_stays():
    def scaled(x, name):
        return x * len(name)

    with tracing() as graphs:
        for length in range(2, 14):
            compiling.run_compiled(scaled, torch.ones(2), "x" * length)
    assert len(graphs["scaled"]) == 12 > torch._dynamo.config.recompile_limit


class NoCap(SegmentAttention):
    def __call__(self, query, key, value, scores):
        return super().__call__(query, key, value, type(scores)(scale=scores.scale))


class NoWindow(SegmentAttention):
    def __init__(self, batch, device, *, causal, window):
        super().__init__(batch, device, causal=causal, window=None)


class WrongGroups(SegmentAttention):
    def __call__(self, query, key, value, scores):
        key, value = (x.repeat(1, query.shape[1] // x.shape[1], 1, 1) for x in (key, value))
        return super().__call__(query, key, value, scores)


@pytest.mark.parametrize("kernel", [NoCap, NoWindow, WrongGroups])
def test_a_kernel_is_checked_on_what_the_model_asks_of_it(kernel, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(choice, "named_kernel", lambda *_: kernel)
    plain = reference.save_family(tmp_path / "plain", "llama", num_key_value_heads=4)
    load(plain, attention="flex", torch_compile=False)
    assert not warnings_in(caplog)
    # No short sequence reaches this window, and no small score this cap.
    far = reference.save_family(tmp_path / "far", "gemma2", sliding_window=4096, attn_logit_softcapping=50.0)
    load(far, attention="flex", torch_compile=False)
    assert f"{kernel.__name__} can't train on this device (it disagrees with SDPA)" in caplog.text


def test_a_kernel_outside_the_graph_leaves_the_rest_of_a_checkpointed_block_compiled(tiny):
    with tracing() as graphs:
        learner = load(tiny, gradient_checkpointing=True)
        got = learner.step(ROWS)
        count = len(graphs["_call"])
        learner.step([row_of(70)])
    assert len(graphs["_call"]) == count and any(holds(graph, "silu") for graph in graphs["_call"])
    expected = reference.train(reference.load(tiny), ROWS, max_steps=1, learning_rate=1e-2)
    runs.assert_same_steps([{"loss": got.loss, "grad_norm": got.grad_norm}], expected)


def test_a_compiler_that_fails_gives_way_and_says_so(tiny, tmp_path, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no Triton")

    with tracing(broken):
        got = runs.train(tiny, tmp_path / "out", torch_compile=True, gradient_checkpointing=True, **RECIPE)
    (warning,) = warnings_in(caplog)
    assert "no Triton" in warning and "runs uncompiled" in warning
    runs.assert_same_steps(got, runs.train(tiny, tmp_path / "eager", **RECIPE))


class Watch(TorchDispatchMode):
    """Keeps the arguments of each call of the operators of these names."""

    def __init__(self, *names):
        super().__init__()
        self.calls = {name: [] for name in names}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.get(function.overloadpacket.__name__, []).append(args)
        return function(*args, **kwargs or {})


@pytest.fixture
def untraced():
    """The blocks run as they do when compiled, and their operators can be watched."""
    with torch.compiler.set_stance("force_eager"):
        yield


def test_weights_are_cast_once_a_step_and_experts_multiply_in_bf16(tmp_path, untraced):
    folder = reference.save_family(tmp_path, "mixtral")
    expected = reference.train(reference.load(folder), ROWS, **RECIPE, lr_scheduler_type="constant")
    learner, got = load(folder, precision="bf16", micro_batch_tokens=64), []
    block = learner.model.model.layers[0]
    for _ in expected:
        with Watch("_to_copy", "_grouped_mm") as watch:
            got.append(learner.step(ROWS))
        assert got[-1].computed_tokens > 2 * 64
        for weight in (block.self_attn.q_proj.weight, block.mlp.experts.down_proj):
            assert sum(x.data_ptr() == weight.data_ptr() for (x,) in watch.calls["_to_copy"]) == 1
            assert weight.dtype == torch.float32 and isinstance(weight, torch.nn.Parameter)
        assert {args[1].dtype for args in watch.calls["_grouped_mm"]} == {torch.bfloat16}
    runs.assert_same_steps([{"loss": each.loss, "grad_norm": each.grad_norm} for each in got], expected, 3e-2)


@pytest.mark.parametrize(("share", "expected"), [(0.0, 0), (0.3, 2), (0.75, 3), (1.0, 4)])
def test_only_the_budgets_share_of_the_blocks_is_recomputed(share, expected, tmp_path, monkeypatch, untraced):
    folder = crosstune.testing.tiny_model(tmp_path, num_hidden_layers=4)
    recompute(monkeypatch, share)
    learner = load(folder)
    with Watch("silu") as watch:
        learner.step(ROWS)
    assert len(watch.calls["silu"]) == 4 + expected
