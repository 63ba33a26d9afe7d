"""Data and output in an S3-compatible store, served on loopback."""

# ruff: noqa: F811

import json
import shutil
import tempfile

import pytest

import crosstune
from crosstune.run import output
from crosstune.storage.remote import RemoteStore
from crosstune.testing import tiny_rows
from tests import runs
from tests.storage.bucket import bucket  # noqa: F401


def test_a_run_lives_in_a_bucket_and_the_marker_commits_a_checkpoint(
    bucket, tiny, tmp_path, cli, monkeypatch
):
    bucket.put_file(runs.write_jsonl(tmp_path / "rows.jsonl", tiny_rows()), "bucket/rows.jsonl")
    changes = {
        "dataset": "s3://bucket/rows.jsonl",
        "max_steps": 6,
        "save_steps": 2,
        "save_total_limit": 2,
        "resume": True,
    }
    config = runs.settings(tiny, "s3://bucket/run", **changes)
    put_file, uploaded = type(bucket)._put_file, []

    async def pre_empted(self, source, target, **options):
        uploaded.append(target)
        if target.endswith("checkpoint-4/checkpoint.json"):
            raise runs.Killed
        return await put_file(self, source, target, **options)

    with monkeypatch.context() as patch, pytest.raises(runs.Killed):
        patch.setattr(type(bucket), "_put_file", pre_empted)
        patch.setattr(type(bucket), "cachable", False)
        crosstune.train(config)
    assert len(bucket.ls("bucket/run/checkpoint-4")) == len(bucket.ls("bucket/run/checkpoint-2")) - 1

    status, _, err = cli("train", "s3://bucket/run/run.yaml", "--resume")
    assert status == 0 and "Resuming from s3://bucket/run/checkpoint-2" in err
    whole = runs.train(tiny, tmp_path / "whole", **changes)
    logged = [json.loads(line) for line in bucket.cat_file("bucket/run/metrics.jsonl").splitlines()]
    assert runs.untimed(logged) == runs.untimed(whole)
    assert sorted(bucket.glob("bucket/run/checkpoint-*")) == [
        "bucket/run/checkpoint-4",
        "bucket/run/checkpoint-6",
    ]
    assert cli("export", "s3://bucket/run", "--output-dir", tmp_path / "plain")[0] == 0
    runs.assert_same_bits(tmp_path / "plain", tmp_path / "whole")
    with pytest.raises(crosstune.UserError, match="not empty"):
        crosstune.train(config, resume=False)


def test_a_first_upload_that_was_cut_short_is_no_checkpoint_and_overwriting_deletes_last(
    bucket, tiny, monkeypatch
):
    config, put_file = (
        runs.settings(tiny, "s3://bucket/again", max_steps=1, resume=True),
        type(bucket)._put_file,
    )

    async def pre_empted(self, source, target, **options):
        if target.endswith("checkpoint.json"):
            raise runs.Killed
        return await put_file(self, source, target, **options)

    def cut_short(**changes):
        with monkeypatch.context() as patch, pytest.raises(runs.Killed):
            patch.setattr(type(bucket), "_put_file", pre_empted)
            patch.setattr(type(bucket), "cachable", False)
            crosstune.train(config, **changes)

    cut_short()
    crosstune.train(config)
    cut_short(resume=False, overwrite_output_dir=True)
    assert not bucket.exists("bucket/again/model.safetensors")
    assert bucket.exists("bucket/again/crosstune-old-model/model.safetensors")
    assert bucket.exists("bucket/again/crosstune-old-checkpoints/checkpoint-1/checkpoint.json")
    crosstune.train(config)
    assert bucket.exists("bucket/again/model.safetensors") and not bucket.glob("bucket/again/*crosstune-*")


@pytest.fixture
def fullest(tmp_path, monkeypatch):
    """Files are small, and this lists how many bytes the temporary folder had whenever it was emptied."""
    (folder := tmp_path / "temporary").mkdir()
    sizes, rmtree = [], shutil.rmtree

    def measured(*arguments, **options):
        sizes.append(sum(path.stat().st_size for path in folder.rglob("*.safetensors")))
        rmtree(*arguments, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(shutil, "rmtree", measured)
    monkeypatch.setattr(output, "SHARD_BYTES", 40_000)
    return sizes


def test_a_checkpoint_passes_through_the_disk_a_file_at_a_time(bucket, tiny, tmp_path, cli, fullest):
    for url, step, resume in (("first", 2, False), ("second", 4, "s3://bucket/first/checkpoint-1")):
        with pytest.raises(runs.Killed):
            runs.train(tiny, f"s3://bucket/{url}", save_steps=1, resume=resume, callbacks=[runs.KillAt(step)])
    assert 0 < max(fullest) < 42_000 < bucket.du("bucket/second/checkpoint-3") / 6

    runs.train(tiny, tmp_path / "resumed", resume="s3://bucket/second/checkpoint-1")
    runs.train(tiny, tmp_path / "whole")
    runs.assert_same_bits(tmp_path / "resumed", tmp_path / "whole")
    assert cli("export", "s3://bucket/second/checkpoint-1", "--output-dir", tmp_path / "plain")[0] == 0
    runs.assert_same_bits(tmp_path / "plain", tmp_path / "resumed/checkpoint-1")


def test_a_shard_that_is_damaged_missing_or_never_arrived_is_no_checkpoint(
    bucket, tiny, tmp_path, caplog, monkeypatch, fullest
):
    config, publish = runs.settings(tiny, "s3://bucket/shards", save_steps=1), RemoteStore.publish_files

    def cut_short(self, staged):
        if self.url.endswith("checkpoint-4") and (staged / "optimizer-00002.safetensors").exists():
            raise runs.Killed
        publish(self, staged)

    with monkeypatch.context() as patch, pytest.raises(runs.Killed):
        patch.setattr(RemoteStore, "publish_files", cut_short)
        crosstune.train(config)
    bucket.rm("bucket/shards/checkpoint-3/model-00002.safetensors")
    shard = "bucket/shards/checkpoint-2/optimizer-00003.safetensors"
    bucket.pipe_file(shard, bucket.cat_file(shard)[:-4] + b"flaw")
    assert bucket.exists("bucket/shards/checkpoint-4/optimizer-00001.safetensors")

    assert crosstune.train(config, resume=True, callbacks=[runs.StopAt(2)]).step == 2
    assert "checkpoint-3 is not a whole checkpoint: it has no model-00002.safetensors" in caplog.text
    assert "checkpoint-2 is damaged: optimizer-00003.safetensors" in caplog.text
    assert not bucket.glob("bucket/shards/*-4")


def test_a_whole_upload_that_was_never_listed_survives_being_resumed_by_name(bucket, tiny):
    config = runs.settings(tiny, "s3://bucket/unlisted", max_steps=2, save_steps=1)
    crosstune.train(config, callbacks=[runs.StopAt(1)])
    bucket.pipe_file("bucket/unlisted/.crosstune-uploading-checkpoint-1", b"")
    crosstune.train(config, resume="s3://bucket/unlisted/checkpoint-1")
    assert bucket.exists("bucket/unlisted/checkpoint-1/optimizer.safetensors")


def test_a_bucket_that_does_not_exist_is_named(bucket, tiny):
    with pytest.raises(crosstune.UserError, match="s3://missing/run can't be written"):
        crosstune.train(runs.settings(tiny, "s3://missing/run"))
