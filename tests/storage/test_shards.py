"""Files that processes write in turns, and read in parts."""

import json

import ml_dtypes
import numpy as np
import pytest

from crosstune.backend import unread, write_weights
from crosstune.models.weights import Weights
from crosstune.run import output
from crosstune.storage.disk import DiskStore
from crosstune.storage.shards import ShardWriter, read_shards
from tests import reference, runs

TENSORS = {f"t{index}": np.full((index + 1, 5), index, np.float32) for index in range(9)}


@pytest.mark.parametrize("shard_bytes", [1, 200, 500, 10_000])
@pytest.mark.parametrize(("processes", "writers"), [(1, 1), (3, 1), (3, 3), (12, 12)])
def test_each_file_is_written_by_one_process(processes, writers, shard_bytes, tmp_path):
    written = []
    for rank in range(processes):
        writer = ShardWriter(DiskStore(str(tmp_path)), shard_bytes, rank, writers)
        writer.write(TENSORS.items(), "model")
        written.append(list(writer.files))
    assert sorted(name for names in written for name in names) == sorted(p.name for p in tmp_path.iterdir())
    counts = [sum(name.endswith(".safetensors") for name in names) for names in written]
    assert max(counts) - min(counts[:writers]) <= 1 and not any(counts[writers:])
    assert (tmp_path / "model.safetensors").exists() == (shard_bytes == 10_000)
    np.testing.assert_equal(dict(Weights.in_folder(tmp_path)), TENSORS)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.uint32, np.bool_])
def test_a_part_is_what_slicing_the_whole_gives(dtype, tmp_path):
    cube = (np.arange(60).reshape(5, 4, 3) % 7).astype(dtype)
    tensors = {"bytes": np.arange(3, dtype=np.uint8), "cube": cube, "scalar": np.array(1, dtype)}
    write_weights(tmp_path, tensors.items(), shard_bytes=64)
    stored = read_shards(DiskStore(str(tmp_path)), "model")
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(stored[name], tensor, strict=True)
    for part in (np.s_[1:3,], np.s_[3:9, 1:2], np.s_[5:5, :], np.s_[:, :, 2:]):
        np.testing.assert_array_equal(unread(stored)["cube"][part], cube[part], strict=True)


def test_a_file_that_was_cut_after_it_was_checked_is_an_error(tmp_path):
    write_weights(tmp_path, TENSORS.items())
    stored, file = read_shards(DiskStore(str(tmp_path)), "model"), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(OSError, match="ends in the middle"):
        dict(stored)


def test_transformers_loads_a_checkpoint_in_shards(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "SHARD_BYTES", 20_000)
    runs.train(tiny, tmp_path, max_steps=1)
    index = json.loads((tmp_path / "checkpoint-1/model.safetensors.index.json").read_text())
    assert "model-00003.safetensors" in index["weight_map"].values()
    got, expected = (reference.load(each).state_dict() for each in (tmp_path / "checkpoint-1", tmp_path))
    assert all(got[name].equal(expected[name]) for name in expected)
