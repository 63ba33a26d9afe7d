"""The step on a device that isn't there: nothing stays on the host, and the host waits once."""

import attrs
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import crosstune
from crosstune.backend import EngineOptions
from crosstune_torch import cluster
from crosstune_torch.attention import flex
from crosstune_torch.attention.choice import ByLayout
from crosstune_torch.attention.varlen import VarlenAttention
from crosstune_torch.blocks import Blocks
from crosstune_torch.cpu.tuning import Tuning
from tests import reference, runs

ROWS = runs.token_rows(4)
META = torch.device("meta")
PAIRS = [{"prompt": f"Count to ten, {n} times", "chosen": " one, two", "rejected": f" {n}"} for n in range(4)]


class Device(TorchDispatchMode):
    """Makes `meta` as strict as a GPU. Its tensors have no values, so whatever the host reads of one is 4."""

    def __init__(self):
        super().__init__()
        self.waits, self.calls = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in tensors):
            self.calls[name] = kwargs
            assert all(each.is_meta or each.ndim == 0 for each in tensors), f"{name} got a tensor on the host"
            if name == "_local_scalar_dense":
                self.waits += 1
                return torch.tensor(4).to(args[0].dtype).item()
            if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
                self.waits += 1
                return torch.full(args[0].shape, 4, dtype=args[0].dtype)
        return function(*args, **kwargs)


def unfused(query, key, value, score_mod, mask, scale, grouped, return_aux):
    index = torch.arange(query.shape[2], device=mask.kv_indices.device)
    seen = mask.mask_mod(0, 0, index[:, None], index)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, enable_gqa=grouped), None


@pytest.fixture
def on_meta(monkeypatch):
    """Loads a learner on the CPU, where the probe has values to compare, and then moves it."""
    # torch has no autocast for `meta`.
    init, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    monkeypatch.setattr(
        torch.autocast, "__init__", lambda self, device_type, *a, **k: init(self, "cpu", *a, **k)
    )
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))
    monkeypatch.setattr(flex, "flex_attention", unfused)

    def load(folder, fused=True, **settings):
        learner = crosstune.load(model=str(folder), backend="torch", micro_batch_tokens=64, **settings)
        engine, network = learner.engine, learner.engine._network
        learner.model.to(META)
        if fused:
            network.body.kernel = ByLayout(packed=VarlenAttention, trees=flex.FlexAttention)
        tuning = Tuning(network.body.model, META, torch.float32, compiled=False, processes=1)
        engine._network = attrs.evolve(network, blocks=Blocks(network.body, META, None), tuning=tuning)
        engine._device, engine._tensors = META, network.tensors()
        return learner

    with torch.compiler.set_stance("force_eager"):
        yield load


@pytest.mark.parametrize(
    ("family", "rows", "settings"),
    [
        ("mistral", ROWS, {"share_prefixes": False}),
        ("mistral", ROWS, {"share_prefixes": True, "gradient_checkpointing": True}),
        ("mistral", ROWS, {"share_prefixes": True, "fused": False}),
        ("llama", PAIRS, {"trainer": "dpo", "lora_r": 2}),
    ],
)
def test_a_step_leaves_nothing_on_the_host_and_waits_once(family, rows, settings, on_meta, tmp_path):
    learner = on_meta(reference.save_family(tmp_path, family), **settings)
    with Device() as device:
        assert learner.step(rows).computed_tokens > 64
        assert device.waits == 1 and "_fused_adamw_" in device.calls
        learner.evaluate(rows[:1])
        assert device.waits == 2


def test_a_hybrid_also_waits_once_a_micro_batch_where_transformers_looks_for_padding(on_meta, tmp_path):
    learner = on_meta(reference.save_family(tmp_path, "lfm2"), share_prefixes=True)
    with Device() as device:
        learner.step([{"input_ids": [5, 6, 7, last, last]} for last in (8, 9)])
    assert device.waits == 2


def test_no_layer_is_swapped_for_one_from_the_hub_after_the_probe(tiny):
    learner = crosstune.load(model=str(tiny), backend="torch")
    assert not getattr(learner.model, "use_kernels", False)


def test_clipping_relies_on_grad_scale_only_where_it_is_known_to_work(on_meta, tiny):
    learner = on_meta(tiny, max_grad_norm=0.5)
    with Device() as device:
        assert learner.step(ROWS[:1]).grad_norm == 2
    assert "_foreach_mul_" in device.calls and device.calls["_fused_adamw_"].get("grad_scale") is None


def test_a_stray_tensor_on_the_host_is_found(on_meta, tiny):
    learner = on_meta(tiny)
    learner.model.model.norm.register_forward_hook(lambda _module, _inputs, x: x[:, torch.arange(x.shape[1])])
    with Device(), pytest.raises(AssertionError, match="index got a tensor on the host"):
        learner.step(ROWS)


def test_sdpa_never_takes_cudnn_and_the_users_setting_comes_back(tiny, monkeypatch):
    allowed, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def noting(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    learner = crosstune.load(model=str(tiny), backend="torch", gradient_checkpointing=True)
    learner.step(ROWS)
    learner.evaluate(ROWS)
    list(learner.engine.generate([5, 6, 7], 2, np.argmax))
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_both_process_groups_wait_for_as_long_as_ddp_timeout_says(monkeypatch):
    timeouts = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(cluster, "_host_group", [])
    monkeypatch.setattr(cluster.atexit, "register", lambda *_: None)
    monkeypatch.setattr(cluster.dist, "get_rank", lambda: 0)
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(cluster.dist, name, lambda *_, timeout, **__: timeouts.append(timeout))
    for _ in range(2):
        cluster.connect(EngineOptions(ddp_timeout=12_345))
    assert [each.total_seconds() for each in timeouts] == [12_345] * 2
