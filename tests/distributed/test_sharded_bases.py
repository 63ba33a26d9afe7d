"""Sharded processes learn as one does, and none holds the whole base, whatever form it is in."""

import json
import logging
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import crosstune
from crosstune.backend import Cluster, ModelSpec, write_weights
from crosstune_torch import shared_load
from crosstune_torch.sharding import Placement
from tests import reference, runs
from tests.distributed import cluster
from tests.models.test_quantized import BLOCKS, save_bitsandbytes, save_fp8

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")

RECIPE = {"dataset": runs.token_rows(8), "batch_size": 4, "max_steps": 3, "learning_rate": 1e-3}
QLORA = {"lora_r": 2, "load_in_4bit": True}


def in_fp16(folder):
    write_weights(folder, runs.weights(folder).items(), dtype="fp16")
    return folder


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    llama = in_fp16(reference.save_family(folder / "llama", "llama", attention_bias=True))
    save_fp8(folder / "fp8", BLOCKS, (16, 16))
    nested = {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}
    save_bitsandbytes(folder / "packed", load_in_4bit=True, **nested)
    return {
        "4 bits": (llama, QLORA | {"eval_dataset": RECIPE["dataset"][:1], "sample_prompts": ["Hi"]}),
        "4 bits, transposed": (reference.save_family(folder / "gpt2", "gpt2"), QLORA),
        "4 bits, in bf16": (llama, QLORA | {"precision": "bf16"}),
        "stored in 4 bits": (folder / "packed", {"lora_r": 2, "gradient_checkpointing": True}),
        "fp16, partly frozen": (llama, {"freeze": ["embed", r"layers\.0\.", "up_proj"]}),
        "fp8": (folder / "fp8", {"lora_r": 2, "freeze": "lora_A"}),
        "new": (llama, {"from_scratch": True}),
        "experts": (reference.save_family(folder / "mixtral", "mixtral"), {}),
    }


@pytest.fixture
def workers(monkeypatch):
    """They run this file."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(cluster, "WORKER", __file__)


def test_two_torch_ranks_equal_one_and_hold_their_shares(jobs, workers, tmp_path, monkeypatch):
    common = RECIPE | {"disable_dropout": True, "sample_max_new_tokens": 3}
    configs = [
        runs.settings(model, tmp_path / name / "two", sharding="fsdp", **common, **keys)
        for name, (model, keys) in jobs.items()
    ]
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    logs = cluster.run_well("torch", 2, configs, tmp_path)
    assert not list(scratch.glob("crosstune-*"))

    held = [list(map(json.loads, re.findall("held: (.*)", log))) for log in logs]
    for (name, (model, keys)), *ranks in zip(jobs.items(), *held, strict=True):
        one, two = tmp_path / name / "one", tmp_path / name / "two"
        expected = runs.train(model, one, **common, **keys)
        runs.assert_same_steps(runs.steps(two), expected, 1e-2 if "precision" in keys else 1e-4)
        assert runs.weights(two).keys() == runs.weights(one).keys()
        if "sample_prompts" in keys:
            assert runs.lines(two)[-1] == runs.lines(one)[-1]
        for rank in ranks:
            assert rank["unmapped"] == [], name
            assert rank["after"] <= 0.55 * rank["before"], name


def test_a_jax_mesh_divides_four_bit_weights(tmp_path):
    base = reference.save_family(tmp_path / "base", "llama", hidden_size=128, intermediate_size=192)
    layout = {"devices": 4, "mesh": {"fsdp": 2, "tensor": 2}}
    config = runs.settings(base, tmp_path / "four", "jax", **RECIPE, **QLORA, **layout)
    cluster.run_well("jax", 1, [config], tmp_path)
    runs.assert_same_steps(
        runs.steps(tmp_path / "four"), runs.train(base, tmp_path / "one", **RECIPE, **QLORA)
    )


def test_without_room_for_the_files_a_process_loads_its_own_copy(jobs, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError("No space left on device")

    folder = jobs["new"][0]
    monkeypatch.setattr(shared_load, "write_weights", full)
    monkeypatch.setattr(logging.getLogger("crosstune"), "propagate", True)
    spec = ModelSpec(config=transformers.AutoConfig.from_pretrained(folder), source=str(folder))
    alone = Cluster(description="")
    model, _ = shared_load.load_shared(spec, torch.float32, torch.float32, alone, four_bit=False)
    assert "No space left" in caplog.text
    for name, tensor in runs.weights(folder).items():
        np.testing.assert_array_equal(model.get_parameter(name).detach(), tensor)


def held_bytes(model):
    """Of all parameters, and of the scales that bitsandbytes keeps beside its own."""
    scales = (module.quant_state.absmax for module in model.modules() if hasattr(module, "quant_state"))
    tensors = [*model.parameters(), *(each for each in scales if not each.is_meta)]
    return sum(getattr(each, "to_local", each.detach)().nbytes for each in tensors)


def watched(placement, model, *arguments, place=Placement.__init__):
    """Prints what a rank holds, just before it shards the model and after."""
    spans = re.findall(r"(\w+)-(\w+) .*safetensors", Path("/proc/self/maps").read_text())
    unmapped = [
        name
        for name, each in model.named_parameters()
        if each.ndim > 1
        and "lora_" not in name
        and not any(int(a, 16) <= each.data_ptr() < int(b, 16) for a, b in spans)
    ]
    before = held_bytes(model)
    place(placement, model, *arguments)
    print(
        "held:",
        json.dumps({"unmapped": unmapped, "before": before, "after": held_bytes(model)}),
        file=sys.stderr,
    )


if __name__ == "__main__":
    Placement.__init__ = watched
    for config in json.loads(Path(sys.argv[1]).read_text()):
        crosstune.train(config)
