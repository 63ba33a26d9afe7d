"""Devices that split each micro-batch's tokens give the results of one."""

import json

import numpy as np
import pytest

from crosstune import UserError
from crosstune.backend import EngineOptions
from crosstune.testing import tiny_pairs
from crosstune_jax.sharding import axis_sizes
from tests import processes, runs
from tests.distributed import cluster
from tests.jax_backend import split_steps
from tests.jax_backend.cases import assert_each_close
from tests.jax_backend.split_steps import ODD_HEADS

SPLIT = {"context_parallel": 2, "devices": 4}


def on_four_devices(*calls):
    return json.loads(processes.output_of("tests.jax_backend.split_steps", json.dumps(calls)))


def test_each_gradient_equals_that_of_one_device_beside_the_other_axes():
    models = [
        ("gpt_oss", {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"], "num_hidden_layers": 1}),
    ]
    layouts = [SPLIT, SPLIT | {"mesh": {"tensor": 2}, "sharding": "fsdp"}]
    results = on_four_devices(*(("step", *model, each) for model, each in zip(models, layouts, strict=True)))
    assert [result["layout"] for result in results] == [[2, 1], [1, 4]]
    for model, found in zip(models, results, strict=True):
        expected = split_steps.step(*model, {})
        assert found["step"] == pytest.approx(expected["step"], rel=1e-4)
        assert_each_close(*({n: np.array(g) for n, g in r["gradients"].items()} for r in (found, expected)))


def test_each_of_two_devices_holds_at_most_60_percent_of_the_activations():
    shape = ODD_HEADS | {"intermediate_size": 192, "num_hidden_layers": 30}
    whole, split = on_four_devices(
        *(("compiled", "llama", shape, {"context_parallel": n, "devices": n}) for n in (1, 2))
    )
    assert split["bytes"] <= 0.6 * whole["bytes"]
    assert split["largest_gather"] < 2048 * shape["hidden_size"]


def test_two_processes_train_dpo_evaluate_sample_and_resume_as_one_does(tiny, tmp_path):
    job = {"trainer": "dpo", "dataset": tiny_pairs(), "eval_dataset": tiny_pairs()[:2], "lora_r": 2}
    job |= {"batch_size": 4, "lr_scheduler_type": "constant", "resume": True}
    job |= {"sample_prompts": ["Hi"], "sample_max_new_tokens": 4}
    runs.train(tiny, tmp_path / "whole", "torch", **job)
    runs.train(tiny, tmp_path / "split", "torch", **job, max_steps=2)
    config = runs.settings(tiny, tmp_path / "split", "jax", **job, context_parallel=2, sharding="fsdp")
    assert "2 x CPU" in cluster.run_well("jax", 2, [config], tmp_path)[0]
    runs.assert_same_steps(runs.steps(tmp_path / "split"), runs.steps(tmp_path / "whole"))
    found, expected = (
        {key: value for line in runs.lines(tmp_path / name) for key, value in line.items()}
        for name in ("split", "whole")
    )
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert found["generation"] == expected["generation"]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, {"data": 4, "context": 2}),
        ({"sharding": "fsdp"}, {"fsdp": 4, "context_fsdp": 2}),
        ({"mesh": {"fsdp": -1, "tensor": 2}}, {"fsdp": 2, "context_fsdp": 2, "tensor": 2}),
    ],
)
def test_the_other_axes_share_the_devices_that_are_left(options, sizes):
    found = axis_sizes(EngineOptions(context_parallel=2, **options), 8)
    assert {axis: size for axis, size in found.items() if size > 1} == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_parallel": 3}, "is 3, which doesn't divide the 4 device.*set `devices`"),
        ({"context_parallel": 2, "mesh": {"data": 4}}, "with `context_parallel: 2` doesn't multiply"),
        ({"mesh": {"context": 4}}, "`context_parallel` splits sequences"),
    ],
)
def test_a_split_that_cannot_be_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        axis_sizes(EngineOptions(**options), 4)
