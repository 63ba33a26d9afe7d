"""Nothing in `output_dir` is deleted unless a whole, newer copy exists, and no resume takes the wrong one."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest

import crosstune
from crosstune.run import cadence
from crosstune.storage.checkpoint import DamagedError, open_checkpoint
from crosstune.testing import tiny_model, tiny_rows
from tests import runs

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
BEST = {"eval_dataset": tiny_rows(2), "eval_steps": 1, "load_best_model_at_end": True}


def killed(model, folder, step, **changes):
    with pytest.raises(runs.Killed):
        runs.train(model, folder, callbacks=[runs.KillAt(step)], **changes)


@pytest.fixture
def losses(monkeypatch):
    """Sets the evaluation loss of each step, from step 1."""

    def script(*values):
        scored = lambda learner, _: {"eval_loss": float(values[learner.position.step - 1])}  # noqa: E731
        monkeypatch.setattr(cadence, "evaluate", scored)

    return script


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_only_checkpoint_is_left_alone_when_it_is_damaged(overwrite, tiny, tmp_path):
    killed(tiny, tmp_path, 3, save_steps=2)
    (tmp_path / "checkpoint-2/tokenizer.json").write_text("{}")
    before = runs.snapshot(tmp_path)
    with pytest.raises(crosstune.UserError, match=r"tokenizer\.json is not as it was.*nothing was changed"):
        runs.train(tiny, tmp_path, resume=True, overwrite_output_dir=overwrite)
    assert runs.snapshot(tmp_path) == before


def test_a_damaged_checkpoint_that_is_skipped_is_kept(tiny, tmp_path):
    killed(tiny, tmp_path, 3, save_steps=1)
    (tmp_path / "checkpoint-2/tokenizer.json").write_text("damaged")
    runs.train(tiny, tmp_path, resume=True, save_steps=1, save_total_limit=1)
    assert (tmp_path / "crosstune-kept/checkpoint-2/tokenizer.json").read_text() == "damaged"


def test_another_tools_checkpoints_are_never_deleted(tiny, tmp_path):
    for step in (1, 4):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/optimizer.pt").write_text(f"theirs {step}")
    runs.train(tiny, tmp_path, overwrite_output_dir=True, save_steps=2, save_total_limit=1)
    assert sorted(path.read_text() for path in tmp_path.rglob("optimizer.pt")) == ["theirs 1", "theirs 4"]


def test_any_changed_digit_of_a_manifest_is_damage(tiny, tmp_path):
    runs.train(tiny, tmp_path, max_steps=1, eval_dataset=tiny_rows(2))
    file = tmp_path / "checkpoint-1/checkpoint.json"
    text = file.read_text()
    for number in re.finditer(r"\d+", text):
        at = number.start()
        file.write_text(text[:at] + str(int(text[at]) % 9 + 1) + text[at + 1 :])
        with pytest.raises(DamagedError), open_checkpoint(str(file.parent)):
            pass
    file.write_text(text.replace("\n", "\r\n"))
    with open_checkpoint(str(file.parent)) as checkpoint:
        assert checkpoint.manifest.step == 1


@pytest.fixture
def released(tmp_path):
    home = shutil.copytree(FORMAT_1, tmp_path / "fixture")

    def resume(kind, **changes):
        moved = {"model": home / "model", "dataset": home / "rows.jsonl", "output_dir": home / kind}
        return crosstune.train(home / kind / "run.yaml", **moved, backend="torch", resume=True, **changes)

    resume.home = home
    return resume


def test_a_changed_place_in_a_manifest_without_a_checksum_is_damage(released):
    file = released.home / "full/checkpoint-2/checkpoint.json"
    manifest = json.loads(file.read_text())
    manifest["data_position"]["offset"] += 1
    file.write_text(json.dumps(manifest))
    with pytest.raises(DamagedError):
        released("full")


@pytest.mark.parametrize("kind", ["full", "stream"])
def test_a_released_run_whose_data_is_now_read_differently_resumes_on_request(kind, released, caplog):
    file = released.home / "rows.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows[0]["messages"] += [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "no", "loss": False},
    ]
    runs.write_jsonl(file, rows)
    with pytest.raises(
        crosstune.UserError, match=r"(?s)has been corrected: turns marked.*--allow-changes data"
    ):
        released(kind)
    run = released(kind, allow_changes=["data"])
    assert run.step == run.total_steps and "has been corrected: turns marked" in caplog.text


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "crosstune")
    runs.train(tiny, tmp_path, max_steps=6, save_steps=2)
    abandoned = runs.snapshot(tmp_path / "checkpoint-6")
    killed(tiny, tmp_path, 3, max_steps=8, resume=tmp_path / "checkpoint-2")
    assert not runs.weights(tmp_path)
    got = runs.train(tiny, tmp_path, max_steps=8, resume=True)
    assert [step["step"] for step in got] == list(range(1, 9)) and "/checkpoint-6." not in caplog.text
    kept = tmp_path / "crosstune-kept"
    assert sorted(runs.snapshot(kept / "checkpoint-6").values()) == sorted(abandoned.values())
    runs.assert_same_bits(kept, kept / "checkpoint-6")
    assert len(runs.steps(kept)) == 6


def test_a_run_resumed_into_a_new_folder_continues_there(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "crosstune")
    runs.train(tiny, tmp_path / "first", save_steps=2)
    killed(tiny, tmp_path / "second", 3, resume=tmp_path / "first/checkpoint-2")
    runs.train(tiny, tmp_path / "second", resume=True)
    assert f"Resuming from {tmp_path}/second/checkpoint-2" in caplog.text
    runs.assert_same_bits(tmp_path / "second", tmp_path / "first")


def test_an_overwritten_run_is_kept_until_the_new_one_has_saved(tiny, tmp_path):
    out = tmp_path / "out"
    runs.train(tiny, out, max_steps=5)
    old = shutil.copytree(out, tmp_path / "old")
    killed(tiny, out, 1, overwrite_output_dir=True)
    assert not runs.weights(out) and not runs.checkpoints(out) and not (out / "README.md").exists()
    runs.assert_same_bits(out / "crosstune-old-model", old)
    runs.assert_same_bits(out / "crosstune-old-checkpoints/checkpoint-5", old)
    assert (out / "crosstune-old-model/run.yaml").read_text() == (old / "run.yaml").read_text()

    killed(tiny, out, 4, resume=True, save_steps=2)
    assert [path.name for path in out.glob("crosstune-*")] == ["crosstune-old-model"]
    runs.train(tiny, out, resume=True)
    assert not list(out.glob("crosstune-*")) and runs.checkpoints(out) == [2, 4]


@pytest.mark.parametrize("scheme", ["file://", "local://"])
def test_a_url_of_the_models_own_folder_keeps_the_model(scheme, tmp_path):
    folder = tiny_model(tmp_path / "model")
    before = (folder / "model.safetensors").read_bytes()
    crosstune.train(runs.settings(folder, f"{scheme}{folder}", max_steps=1, overwrite_output_dir=True))
    assert (folder / "original/model.safetensors").read_bytes() == before
    with pytest.raises(crosstune.UserError, match="would delete"):
        runs.train(folder / "checkpoint-1", f"{scheme}{folder}", overwrite_output_dir=True)


def test_an_adapter_never_replaces_its_base(tmp_path):
    base = tiny_model(tmp_path / "base")
    before = runs.snapshot(base)
    trainer = crosstune.SFTTrainer(crosstune.SFTConfig(**runs.settings(base, tmp_path / "lora", lora_r=2)))
    trainer.train()
    with pytest.raises(crosstune.UserError, match="base model"):
        trainer.save_model(base)
    with pytest.raises(crosstune.UserError, match=r"base is .* would delete"):
        runs.train(tmp_path / "lora", base, overwrite_output_dir=True)
    assert runs.snapshot(base) == before


def test_the_card_has_the_score_of_the_weights_that_it_describes(tiny, tmp_path, losses):
    losses(3.25, 1.25, 4.25, 5.25)
    runs.train(tiny, tmp_path / "best", callbacks=[runs.StopAt(3)], **BEST)
    runs.train(tiny, tmp_path / "best", resume=True, **BEST)
    card = (tmp_path / "best/README.md").read_text()
    assert "| `eval_loss` | 1.25 |" in card and "| `steps` | 2 |" in card and "5.25" not in card
    runs.train(
        tiny, tmp_path / "stopped", eval_dataset=tiny_rows(2), eval_steps=2, callbacks=[runs.StopAt(3)]
    )
    assert "eval_loss" not in (tmp_path / "stopped/README.md").read_text()


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (BEST, BEST | {"eval_dataset": tiny_rows(3)}, "`eval_dataset` has changed"),
        (BEST | {"greater_is_better": True}, BEST, "`greater_is_better` has changed"),
        (BEST | {"load_best_model_at_end": False}, BEST, "no whole checkpoint"),
    ],
)
def test_a_best_that_no_longer_counts_starts_again(first, second, reason, tiny, tmp_path, losses, caplog):
    losses(1, 5, 3, 4) if "greater_is_better" not in first else losses(2, 1, 0, 4)
    runs.train(tiny, tmp_path, callbacks=[runs.StopAt(2)], **first)
    runs.train(tiny, tmp_path, resume=True, **second)
    assert reason in caplog.text
    runs.assert_same_bits(tmp_path, tmp_path / "checkpoint-3")
    assert [line["step"] for line in runs.lines(tmp_path) if "eval_loss" in line] == [1, 2, 3, 4]


def test_the_best_follows_a_run_through_two_new_folders(tiny, tmp_path, losses):
    losses(1, 2, 3, 4)
    runs.train(tiny, tmp_path / "a", callbacks=[runs.StopAt(2)], **BEST)
    runs.train(tiny, tmp_path / "b", resume=tmp_path / "a/checkpoint-2", callbacks=[runs.StopAt(3)], **BEST)
    runs.train(tiny, tmp_path / "c", resume=tmp_path / "b/checkpoint-3", **BEST)
    runs.assert_same_bits(tmp_path / "c", tmp_path / "a/checkpoint-1")


def test_an_evaluation_that_a_failure_cut_short_still_counts(tiny, tmp_path, losses):
    class Failing:
        def on_step(self, run):
            if run.step == 2:
                raise ConnectionError

    losses(3, 1, 4, 5)
    with pytest.raises(ConnectionError):
        runs.train(tiny, tmp_path, callbacks=[Failing()], **BEST)
    runs.train(tiny, tmp_path, resume=True, save_total_limit=1, **BEST)
    runs.assert_same_bits(tmp_path, tmp_path / "checkpoint-2")
