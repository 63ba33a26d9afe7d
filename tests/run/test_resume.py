import json
import logging
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import crosstune
from crosstune.testing import tiny_model, tiny_rows
from tests import processes, runs

FIXTURES = Path(__file__).parents[1] / "fixtures"
SIX = {"max_steps": 6, "save_steps": 1}


def killed(model, folder, backend, after, **changes):
    """Dies during the step that follows `after`, which has been logged and not saved."""
    with pytest.raises(runs.Killed):
        runs.train(model, folder, backend, callbacks=[runs.KillAt(after + 1)], **changes)


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2, "lora_dropout": 0.2}], ids=["full", "lora"])
def test_a_resumed_run_ends_bit_for_bit_with_dropout_and_shuffling(backend, lora, tmp_path):
    model = tiny_model(tmp_path / "model", attention_dropout=0.2)
    # Epochs have three steps, so the stops are inside one and at its edge.
    changes = {**SIX, **lora, "dataset": tiny_rows(20), "eval_dataset": tiny_rows(2), "eval_steps": 2}
    whole = runs.train(model, tmp_path / "whole", backend, **changes)
    for after in (2, 3):
        killed(model, tmp_path / "parts", backend, after, resume=True, **changes)
    runs.train(model, tmp_path / "parts", backend, resume=True, **changes)

    assert runs.untimed(runs.lines(tmp_path / "parts")) == runs.untimed(runs.lines(tmp_path / "whole"))
    runs.assert_same_bits(tmp_path / "parts", tmp_path / "whole")
    calm = runs.train(model, tmp_path / "calm", disable_dropout=True, **changes)
    assert abs(calm[0]["loss"] - whole[0]["loss"]) > 1e-4
    saved = tmp_path / "calm" / ("base_config.json" if lora else "config.json")
    assert json.loads(saved.read_text())["attention_dropout"] == 0.2


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}], ids=["full", "lora"])
@pytest.mark.parametrize(
    "data",
    [{"packing": True, "max_length": 128, "batch_size": 2}, {"streaming": True}],
    ids=["packed", "streaming"],
)
def test_a_run_moves_to_the_other_backend_and_back(lora, data, tiny, tmp_path):
    changes = {**SIX, **lora, **data, "dataset": runs.write_jsonl(tmp_path / "rows.jsonl", tiny_rows(20))}
    whole = runs.train(tiny, tmp_path / "whole", **changes)
    killed(tiny, tmp_path / "parts", "torch", 2, **changes)
    killed(tiny, tmp_path / "parts", "jax", 4, resume=True, **changes)
    got = runs.train(tiny, tmp_path / "parts", "torch", resume=True, micro_batch_tokens=50, **changes)
    runs.assert_same_steps(got, whole)


@pytest.mark.parametrize("after", [5, 7])
def test_a_short_stream_resumes_on_the_same_batches(after, tiny, tmp_path):
    changes = {
        "dataset": tiny_rows(5),
        "streaming": True,
        "max_steps": 12,
        "batch_size": 1,
        "save_steps": after,
    }
    whole = runs.train(tiny, tmp_path / "whole", **changes)
    killed(tiny, tmp_path / "parts", "torch", after, **changes)
    assert runs.untimed(runs.train(tiny, tmp_path / "parts", resume=True, **changes)) == runs.untimed(whole)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", ["cut", "missing", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(file, harm, tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "crosstune")
    whole = runs.train(tiny, tmp_path, max_steps=3, save_steps=1)
    path = tmp_path / "checkpoint-3" / file
    content = path.read_bytes()
    path.unlink()
    if harm != "missing":
        path.write_bytes(content[:-9] if harm == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
    assert runs.untimed(runs.train(tiny, tmp_path, max_steps=3, resume=True)) == runs.untimed(whole)
    assert "checkpoint-3 is" in caplog.text and f"Resuming from {tmp_path}/checkpoint-2" in caplog.text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.5}, "`learning_rate` was 0.01 and is now 0.5"),
        ({"seed": 1}, "`seed`"),
        ({"batch_size": 4}, "`batch_size`"),
        ({"lora_r": 2}, "`lora_r`"),
        ({"precision": "bf16"}, "`precision`"),
        ({"dataset": tiny_rows(seed=1)}, "training data"),
        ({"max_steps": 3}, "may only grow"),
        ({"model": "other"}, "weights of `model`"),
    ],
)
def test_a_different_run_is_refused_with_the_difference(change, named, tiny, tmp_path):
    runs.train(tiny, tmp_path / "out", callbacks=[runs.StopAt(2)])
    model = tiny_model(tmp_path / "other", seed=1) if "model" in change else tiny
    before = runs.snapshot(tmp_path)
    with pytest.raises(crosstune.UserError, match=named):
        runs.train(model, tmp_path / "out", resume=True, **{k: v for k, v in change.items() if k != "model"})
    assert runs.snapshot(tmp_path) == before


def test_a_finished_run_can_grow_and_its_rates_are_planned_again(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "crosstune")
    first = runs.train(tiny, tmp_path, max_steps=2, resume=True)
    assert runs.train(tiny, tmp_path, max_steps=2, resume=True) == first
    got = runs.train(tiny, tmp_path, max_steps=4, resume=True)
    assert [step["learning_rate"] for step in got] == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    assert "re-planned" in caplog.text


def test_a_named_checkpoint_continues_in_another_folder(tiny, tmp_path):
    whole = runs.train(tiny, tmp_path / "whole", **SIX)
    got = runs.train(tiny, tmp_path / "other", resume=tmp_path / "whole/checkpoint-3", **SIX)
    assert runs.untimed(got) == runs.untimed(whole)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_saves_and_says_how_to_continue(number, tiny, tmp_path, cli, caplog):
    class Signal:
        def on_start(self):
            os.kill(os.getpid(), number)

    data, before = runs.write_jsonl(tmp_path / "rows.jsonl", tiny_rows()), signal.getsignal(number)
    with pytest.raises(SystemExit) as ended:
        runs.train(tiny, tmp_path / "my out", dataset=data, save_steps=0, callbacks=[Signal()])
    assert ended.value.code == 128 + number and signal.getsignal(number) == before
    assert (tmp_path / "my out/checkpoint-1").is_dir()
    assert cli(*shlex.split(caplog.messages[-1].splitlines()[-1])[1:])[0] == 0
    runs.train(tiny, tmp_path / "whole", dataset=data)
    runs.assert_same_bits(tmp_path / "my out", tmp_path / "whole")


def test_file_system_rules_of_windows(tiny, tmp_path, monkeypatch):
    def refusing(real, refuses):
        def call(*args, **kwargs):
            if refuses(*args):
                raise PermissionError(args)
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(os, "fsync", refusing(os.fsync, os.path.isdir))
    monkeypatch.setattr(os, "rename", refusing(os.rename, lambda _, target: Path(target).exists()))
    monkeypatch.setattr(os, "replace", refusing(os.replace, lambda _, target: Path(target).is_dir()))
    runs.train(tiny, tmp_path, save_steps=2)
    runs.train(tiny, tmp_path, save_steps=2, resume=tmp_path / "checkpoint-2")
    assert len(runs.train(tiny, tmp_path, max_steps=5, resume=True)) == 5


def test_a_later_format_is_refused_and_not_skipped(tiny, tmp_path):
    runs.train(tiny, tmp_path, max_steps=1)
    (tmp_path / "checkpoint-1/checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(crosstune.UserError, match=r"format 99.*Upgrade"):
        runs.train(tiny, tmp_path, resume=True)


@pytest.mark.parametrize("kind", ["full", "lora", "stream"])
def test_a_checkpoint_of_format_1_resumes(backend, kind, tmp_path):
    """The fixtures are never made again: they stand for what users have on their disks."""
    home = shutil.copytree(FIXTURES / "format-1", tmp_path / "fixture")
    moved = {"model": home / "model", "dataset": home / "rows.jsonl", "output_dir": home / kind}
    crosstune.train(home / kind / "run.yaml", **moved, backend=backend, resume=True)
    runs.assert_same_steps(runs.steps(home / kind), json.loads((home / "expected.json").read_text())[kind])


def test_a_short_soak_of_real_kills():
    assert "the unbroken run's" in processes.output_of("tests.soak", "--kills", 5, cwd=processes.ROOT)
