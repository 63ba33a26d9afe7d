"""torch ranks that split each micro-batch give the results of one."""

import json
from functools import partial

import pytest
import transformers

import crosstune
from crosstune.testing import tiny_model
from tests import reference, runs
from tests.distributed import cluster, worker
from tests.distributed.test_parity import DATA
from tests.images import models
from tools.sweep import trial

TREES = {"dataset": trial.nested_rows(), "share_prefixes": True}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
LONGROPE |= {"original_max_position_embeddings": 48, "rope_theta": 100.0}
OF_LAYOUT = {"step_seconds": 0, "computed_tokens": 0}
RECIPE = {"max_steps": 2, "batch_size": 4, "learning_rate": 1e-3}


def family(name, **changes):
    return lambda folder: reference.save_family(folder, name, **changes)


ODD_HEADS = family("llama", hidden_size=24, num_attention_heads=3, num_key_value_heads=1)
ENCODER = family("bert", auto=transformers.AutoModel, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
LONG_PHI = family("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=48)
JOBS = {
    "packed": (tiny_model, {"dataset": DATA["sft"], "packing": True, "max_length": 256, "batch_size": 2}),
    "trees in windows": (family("gemma2"), TREES | {"gradient_checkpointing": True, "sharding": "fsdp"}),
    "heads that don't divide": (ODD_HEADS, TREES | {"micro_batch_tokens": 80}),
    "one target": (tiny_model, {"dataset": [{"input_ids": [5, 6]}]}),
    "sinks and experts": (family("gpt_oss"), TREES | {"router_aux_loss_coef": 0.5}),
    "dpo": (tiny_model, {"trainer": "dpo", "dataset": DATA["dpo"]}),
    "dpo with an adapter": (tiny_model, {"trainer": "dpo", "dataset": DATA["dpo"], "lora_r": 2}),
    "decoder's classes": (tiny_model, {"trainer": "classify", "dataset": DATA["classify"]}),
    "encoder's classes": (ENCODER, {"trainer": "classify", "dataset": DATA["classify"]}),
    "rope that changes": (LONG_PHI, {"dataset": trial.nested_rows()}),
}


def assert_like_one_rank(jobs, processes, split, folder, *more):
    saved = {name: save(folder / name / "base") for name, (save, _) in jobs.items()}
    keys = {name: RECIPE | {"eval_dataset": own["dataset"]} | own for name, (_, own) in jobs.items()}
    configs = [
        runs.settings(saved[name], folder / name / "split", context_parallel=split, **keys[name])
        for name in jobs
    ]
    logs = cluster.run_well("torch", processes, [*configs, *more], folder)
    for name in jobs:
        expected = runs.train(saved[name], folder / name / "one", **keys[name])
        runs.assert_same_steps(runs.steps(folder / name / "split"), expected)
        got, expected = (
            [line | OF_LAYOUT for line in runs.lines(folder / name / each)] for each in ("split", "one")
        )
        assert got == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in expected], name
    return logs[0]


def with_images(folder):
    rows = models.mixed_rows()
    for row in rows:
        images, row["images"] = row["images"], [str(folder / f"{id(each)}.png") for each in row["images"]]
        for image, path in zip(images, row["images"], strict=True):
            image.save(path)
    keys = {"dataset": runs.write_jsonl(folder / "rows.jsonl", rows), "freeze_vision": False}
    return {name: (partial(models.save_model, family=name), keys) for name in ("gemma3", "qwen3_vl")}


def test_two_ranks(tiny, tmp_path):
    loop = runs.settings(tiny, tmp_path / "loop", dataset=DATA["sft"])
    hybrid = runs.settings(reference.save_family(tmp_path / "lfm2", "lfm2"), tmp_path / "no", may_fail=True)
    teacher = {"trainer": "distill", "teacher": tiny_model(tmp_path / "teacher", seed=1)}
    jobs = JOBS | with_images(tmp_path) | {"a teacher": (tiny_model, teacher | {"dataset": DATA["sft"]})}
    more = [each | {"context_parallel": 2} for each in (loop | {"own_loop": True}, hybrid)]
    log = " ".join(assert_like_one_rank(jobs, 2, 2, tmp_path, *more).split())
    found = json.loads((tmp_path / "loop/found-1.json").read_text())
    assert found == pytest.approx(worker.own_loop(loop), rel=1e-4)
    assert "lfm2 model has recurrent layers" in log
    assert log.count("saves no memory") == 1


def test_two_replicas_of_two_ranks_sharded_over_all_four(tiny, tmp_path):
    loop = runs.settings(tiny, tmp_path / "loop", dataset=DATA["sft"], sharding="fsdp")
    jobs = {name: JOBS[name] for name in ("trees in windows", "dpo")}
    assert_like_one_rank(jobs, 4, 2, tmp_path, loop | {"own_loop": True, "context_parallel": 2})
    found = json.loads((tmp_path / "loop/found-3.json").read_text())
    assert found == pytest.approx(worker.own_loop(loop), rel=1e-4)


def test_devices_must_be_a_multiple(tiny, tmp_path):
    with pytest.raises(crosstune.UserError, match="multiple of 2 devices, and this run has 1"):
        runs.train(tiny, tmp_path, context_parallel=2)
