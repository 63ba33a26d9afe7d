"""Many devices give the losses of one."""

import json
from pathlib import Path

import pytest

import crosstune
from crosstune.testing import tiny_rows
from tests import reference, runs
from tests.distributed import cluster, worker

CHATS = [row["messages"] for row in tiny_rows(10)]
# Nine rows in steps of four: the last step of the epoch leaves all replicas but one idle.
DATA = {
    "sft": [{"messages": chat} for chat in CHATS[:9]],
    "classify": [{"text": chat[1]["content"], "label": index % 3} for index, chat in enumerate(CHATS[:9])],
    "dpo": [{"prompt": a[:1], "chosen": a[1:], "rejected": [{**a[1], "content": "No."}]} for a in CHATS[:9]],
}
JOBS = {
    f"{trainer}-{kind}": {"trainer": trainer, "dataset": rows, "batch_size": 4, "learning_rate": 1e-3, **lora}
    for trainer, rows in DATA.items()
    for kind, lora in {"full": {}, "lora": {"lora_r": 2}}.items()
}
TOYS = Path(__file__).parents[2] / "plugins/crosstune-rl/tests/toys.py"
GRPO = {"trainer": "grpo", "dataset": DATA["sft"], "reward_funcs": {"name": "regex", "pattern": "^a"}}
GRPO |= {"environment_factory": f"{TOYS}:Till", "chat_template": "chatml", "max_completion_length": 60}
GRPO |= {"num_generations": 4, "max_steps": 10, "beta": 0.1, "lora_r": 2, "log_completions": True}
CLUSTERS = {
    "torch-ddp": ("torch", 2, {"sharding": "none", "micro_batch_tokens": 60}),
    "torch-fsdp": ("torch", 2, {"sharding": "fsdp", "micro_batch_tokens": 60}),
    "jax-data": ("jax", 1, {"devices": 4, "mesh": {"data": 4, "fsdp": 1}}),
    "jax-fsdp": ("jax", 1, {"devices": 4, "mesh": {"fsdp": 4}}),
    "jax-tensor": ("jax", 1, {"devices": 4, "mesh": {"fsdp": -1, "tensor": 2}}),
    "jax-processes": ("jax", 2, {"sharding": "fsdp"}),
}

# A job on jax is mostly compiling, so each layout there gets every trainer once, and both kinds of training.
ONE_HALF, OTHER_HALF = ["sft-full", "classify-lora", "dpo-full"], ["sft-full", "classify-full", "dpo-lora"]
JOBS_OF = {"jax-data": ONE_HALF, "jax-processes": ONE_HALF, "jax-fsdp": OTHER_HALF, "jax-tensor": OTHER_HALF}


@pytest.fixture(scope="module")
def single(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    expected = {name: runs.train(tiny, folder / name, **job) for name, job in JOBS.items()}
    talker = crosstune.import_object(f"{TOYS}:talker")(folder / "talker")
    expected["grpo"] = runs.train(talker, folder / "grpo", **GRPO)
    return expected | {
        "loop": worker.own_loop(runs.settings(tiny, folder / "loop", dataset=DATA["sft"]))
    }, folder


@pytest.mark.parametrize("name", CLUSTERS)
def test_every_trainer_full_and_lora(name, single, tiny, tmp_path):
    (backend, processes, layout), (expected, folder) = CLUSTERS[name], single
    jobs = JOBS_OF.get(name, JOBS)
    configs = [runs.settings(tiny, tmp_path / job, backend, **JOBS[job], **layout) for job in jobs]
    configs.append(
        runs.settings(tiny, tmp_path / "loop", backend, dataset=DATA["sft"], own_loop=True, **layout)
    )
    if samples := name == "torch-fsdp":
        configs.append(runs.settings(folder / "talker", tmp_path / "grpo", backend, **GRPO, **layout))
    logs = cluster.run_well(backend, processes, configs, tmp_path)
    if samples:
        ours, alone = ((each / "grpo/completions.jsonl").read_text() for each in (tmp_path, folder))
        assert ours == alone and '"role": "tool"' in ours
        norms = [
            [step["grad_norm"] for step in each] for each in (runs.steps(tmp_path / "grpo"), expected["grpo"])
        ]
        runs.assert_close(*norms)
    for rank in range(processes):
        found = json.loads((tmp_path / "loop" / f"found-{rank}.json").read_text())
        assert found == pytest.approx(expected["loop"], rel=1e-4)
    assert runs.weights(tmp_path / "loop").keys() == runs.weights(folder / "loop").keys()
    for job in jobs:
        runs.assert_same_steps(runs.steps(tmp_path / job), expected[job])
        assert runs.weights(tmp_path / job).keys() == runs.weights(folder / job).keys()
    ids = list(range(5, 25))
    runs.assert_close(
        *(reference.logits(reference.load(each / "sft-full"), ids) for each in (tmp_path, folder)), 1e-3
    )
    assert ["loss" in log for log in logs] == [True, False][:processes]


def test_a_checkpoint_moves_between_two_torch_ranks_and_four_jax_devices(tiny, tmp_path):
    # A constant rate, so that each leg may raise `max_steps`.
    recipe = {"lr_scheduler_type": "constant", "resume": True}
    size = {"per_device_train_batch_size": 2}
    legs = [
        ("torch", 2, {"sharding": "fsdp"}),
        ("jax", 1, {"devices": 4, "mesh": {"fsdp": 4}}),
        ("torch", 2, {"sharding": "fsdp"}),
    ]
    for leg, (backend, processes, layout) in enumerate(legs, 1):
        config = runs.settings(tiny, tmp_path / "out", backend, max_steps=2 * leg, **recipe, **size, **layout)
        cluster.run_well(backend, processes, [config | {"in_small_files": True}], tmp_path)
    runs.assert_same_steps(
        runs.steps(tmp_path / "out"), runs.train(tiny, tmp_path / "one", max_steps=6, batch_size=4, **recipe)
    )


def test_uneven_work_neither_hangs_nor_counts_twice(tiny, tmp_path):
    rows = [{"input_ids": [5, 6]}, {"input_ids": list(range(20, 30))}, {"input_ids": [7, 8, 9]}]
    little = {"dataset": rows, "eval_dataset": rows[:1], "sample_prompts": ["Hi"], "sample_max_new_tokens": 3}
    alone, experts = (reference.save_family(tmp_path / family, family) for family in ("bloom", "mixtral"))
    teacher = crosstune.testing.tiny_model(tmp_path / "teacher", seed=1)
    cases = {
        "ddp": (tiny, {"sharding": "none"}),
        "fsdp": (tiny, {"sharding": "fsdp", "gradient_checkpointing": True}),
        "one at a time": (alone, {"sharding": "fsdp"}),
        "experts": (experts, {"sharding": "none"}),
        "sharded experts": (experts, {"sharding": "fsdp"}),
        "teacher": (tiny, {"sharding": "fsdp", "trainer": "distill", "teacher": teacher}),
    }
    configs = [
        runs.settings(model, tmp_path / name / "two", **little, **changes)
        for name, (model, changes) in cases.items()
    ]
    configs.append(runs.settings(tiny, tmp_path / "bf16", sharding="fsdp", precision="bf16", lora_r=2))
    cluster.run_well("torch", 2, configs, tmp_path)
    for name, (model, changes) in cases.items():
        one = runs.train(model, tmp_path / name / "one", **little, **changes)
        runs.assert_same_steps(runs.steps(tmp_path / name / "two"), one)
        got, expected = (runs.lines(tmp_path / name / each)[-2:] for each in ("two", "one"))
        assert got == [pytest.approx(expected[0], rel=1e-4), expected[1]]
    runs.assert_same_steps(runs.steps(tmp_path / "bf16"), runs.train(tiny, tmp_path / "fp32", lora_r=2), 5e-2)
