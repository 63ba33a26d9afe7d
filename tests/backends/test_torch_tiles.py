"""A long micro-batch's MLPs run a tile at a time."""

import pytest

import crosstune
from tests import reference
from tools.sweep import trial


@pytest.mark.parametrize(
    ("family", "keys", "is_tiled"),
    [("llama", {}, True), ("llama", {"lora_r": 2}, True), ("lfm2", {}, True), ("mixtral", {}, False)],
)
def test_tiles_change_no_result(family, keys, is_tiled, tmp_path, monkeypatch):
    config = {"model": reference.save_family(tmp_path, family), "backend": "torch", **keys}
    found, most_tokens = [], []
    for limit in (10_000, 16):
        monkeypatch.setattr("crosstune_torch.tiles.TILED_ABOVE", limit)
        learner, tokens = crosstune.load(config | {"gradient_checkpointing": True}), []
        names = ("mlp.gate_proj", "feed_forward.w1", "mlp.gate")
        first = next(module for name, module in learner.model.named_modules() if name.endswith(names))
        first.register_forward_pre_hook(lambda _, inputs, seen=tokens: seen.append(inputs[0].shape[-2]))
        steps = [learner.step(trial.nested_rows(), 1e-3) for _ in range(2)]
        found.append([number for step in steps for number in (step.loss, step.grad_norm)])
        most_tokens.append(max(tokens))
    assert found[1] == pytest.approx(found[0], rel=1e-5)
    assert most_tokens[1] == (-(-most_tokens[0] // 8) if is_tiled else most_tokens[0])
