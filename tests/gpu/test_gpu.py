"""The fused kernels and compiled paths against the plain reference. Each needs a GPU: `make gpu`."""

import logging
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

import crosstune
from tests import reference, runs

# jax would otherwise take most of the GPU's memory at once, and torch shares this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# `make gpu ON_CPU=1`. The CPU has other kernels, so this tries only the tests themselves and the environment.
ON_CPU = bool(os.environ.get("CROSSTUNE_GPU_TESTS_ON_CPU"))

pytestmark = pytest.mark.skipif(not (ON_CPU or torch.cuda.is_available()), reason="needs a CUDA GPU")

SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
WINDOWS = {"llama": {}, "mistral": {"sliding_window": 100}, "gemma2": {"sliding_window": 100}}
ROWS = runs.token_rows(16, longest=400)
GAVE_WAY = ["can't train on this device", "runs uncompiled"]
RECIPE = {"max_steps": 4, "learning_rate": 1e-3}


@pytest.fixture(autouse=True)
def on_the_gpu(backend, caplog):
    if backend == "jax" and pytest.importorskip("jax").default_backend() != "gpu" and not ON_CPU:
        pytest.skip("needs jax with CUDA")
    # Past its limit of recompiles, dynamo would leave the later cases to the unfused path.
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "crosstune")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def of(family):
        folder = reference.save_family(tmp_path_factory.mktemp(family), family, **SIZES, **WINDOWS[family])
        return folder, reference.train(reference.load(folder), ROWS, **RECIPE)

    return of


@pytest.mark.parametrize("family", WINDOWS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2), ("fp16", 1e-2)])
@pytest.mark.parametrize("share", [False, True])
def test_the_fast_path_equals_the_reference(
    backend, family, precision, tolerance, share, trained, tmp_path, caplog
):
    folder, expected = trained(family)
    settings = {"dataset": ROWS, "shuffle": False, "precision": precision, "share_prefixes": share}
    runs.assert_same_steps(runs.train(folder, tmp_path, backend, **RECIPE, **settings), expected, tolerance)
    assert not any(words in caplog.text for words in GAVE_WAY)
    # cuDNN has no fp32 and no soft cap.
    assert "Using blockwise" not in caplog.text or precision == "fp32" or family == "gemma2"


def test_experts_train_in_bf16_under_checkpointing(backend, tmp_path, caplog):
    if backend != "torch":
        pytest.skip("this is of torch's grouped products")
    folder = reference.save_family(tmp_path / "model", "mixtral", **SIZES, sliding_window=100)
    expected = reference.train(reference.load(folder), ROWS, **RECIPE)
    settings = {"dataset": ROWS, "shuffle": False, "precision": "bf16", "gradient_checkpointing": True}
    runs.assert_same_steps(runs.train(folder, tmp_path / "out", **RECIPE, **settings), expected, 3e-2)
    assert not any(words in caplog.text for words in GAVE_WAY)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="counts a GPU's own synchronisations")
@pytest.mark.parametrize("share", [False, True])
def test_a_warm_step_compiles_nothing_and_waits_once(backend, share, trained):
    if backend != "torch":
        pytest.skip("these are torch's counters")
    settings = {"backend": backend, "share_prefixes": share, "micro_batch_tokens": 1024}
    learner = crosstune.load(model=str(trained("mistral")[0]), **settings)
    learner.step(ROWS)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.warns(match="synchronizing") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            learner.step(ROWS)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_lora_with_checkpointing_resumes(backend, trained, tmp_path):
    folder, _ = trained("llama")
    settings = {"dataset": ROWS, "lora_r": 8, "gradient_checkpointing": True, **RECIPE}
    runs.train(folder, tmp_path / "parts", backend, callbacks=[runs.StopAt(2)], **settings)
    resumed = runs.train(folder, tmp_path / "parts", backend, resume=True, **settings)
    runs.assert_same_steps(resumed, runs.train(folder, tmp_path / "whole", backend, **settings))


@pytest.mark.skipif(torch.cuda.device_count() < 2 and not ON_CPU, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["none", "fsdp"])
def test_two_gpus_give_the_losses_of_one(backend, sharding, trained, tmp_path):
    folder, expected = trained("llama")
    rows = runs.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    flags = (
        f"--devices 2 --sharding {sharding} --no-shuffle --precision fp32 --max-steps 4 --learning-rate 1e-3"
    )
    place = ["--model", folder, "--dataset", rows, "--output-dir", tmp_path / "out", "--backend", backend]
    subprocess.run([sys.executable, "-m", "crosstune", "train", *place, *flags.split()], check=True)
    runs.assert_same_steps(runs.steps(tmp_path / "out"), expected)
