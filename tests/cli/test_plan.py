import re

import pytest

from crosstune.testing import tiny_rows
from tests import runs


@pytest.mark.parametrize(
    ("lora", "trained"), [([], None), (["--lora-r", 2, "--lora-target-modules", "q_proj"], 256)]
)
def test_plan_counts_without_reading_weights(backend, lora, trained, tiny, tmp_path, cli):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_bytes((tiny / "config.json").read_bytes())
    data = runs.write_jsonl(tmp_path / "rows.jsonl", tiny_rows(20))
    flags = [
        "--model",
        tmp_path / "model",
        "--tokenizer",
        tiny,
        "--dataset",
        data,
        "--backend",
        backend,
        *lora,
    ]
    status, out, err = cli("plan", *flags)
    total = sum(tensor.size for tensor in runs.weights(tiny).values()) + (trained or 0)
    assert status == 0, err
    assert f"{total:,}, of which {trained or total:,} are trained" in out and re.search(r"steps +9\n", out)


def test_plan_shards_what_one_device_would_not_hold(tiny, cli):
    flags = ["--model", tiny, "--devices", 4, "--sharding", "fsdp", "--per-device-train-batch-size", 2]
    out = cli("plan", *flags, "--backend", "torch")[1]
    assert "over 4 devices" in out and "8 samples" in out
