"""`--dtype auto`, and formats that plugins add."""

import logging
import shlex
import shutil

import pytest

from crosstune import Registry
from crosstune.models.weights import Weights
from tests import runs


@pytest.mark.parametrize(("dtype", "lora_r"), [("bf16", 2), ("bf16", None), ("fp16", None)])
def test_the_closing_lines_export_keeps_the_base_s_dtype(dtype, lora_r, tiny, tmp_path, cli, caplog):
    base = tmp_path / "base"
    assert cli("export", tiny, "--output-dir", base, "--dtype", dtype)[0] == 0
    with caplog.at_level(logging.INFO, "crosstune"):
        runs.train(base, tmp_path / "out", lora_r=lora_r, max_steps=1, save_steps=0)
    (line,) = {line for line in caplog.text.splitlines() if line.endswith("--dtype auto")}
    command = shlex.split(line)[1:]
    assert cli(*command)[0] == 0
    assert Weights.in_folder(tmp_path / command[3]).dtypes == Weights.in_folder(base).dtypes != {"F32"}

    if not lora_r:
        shutil.rmtree(base)
        assert "keeps its own" in cli(*command, "--overwrite-output-dir")[2]
        assert Weights.in_folder(tmp_path / command[3]).dtypes == {"F32"}


def test_a_format_is_refused_before_anything_is_read(tmp_path, cli, monkeypatch):
    command = ["export", "no-such-model", "--output-dir", tmp_path / "out"]
    assert "one of fp32, bf16, fp16, auto" in cli(*command, "--dtype", "q8_0")[2]
    assert "'onnx'" in cli(*command, "--format", "onnx")[2]
    monkeypatch.setattr(Registry, "exists", lambda *_, **__: False)
    assert "pip install ./plugins/crosstune-gguf" in cli(*command, "--format", "gguf")[2]
