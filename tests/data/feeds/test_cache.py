import errno
import gc
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import datasets
import ml_dtypes
import numpy as np
import pytest

from crosstune import UserError
from crosstune.data.cache.store import TokenStore, TokenStoreWriter
from crosstune.data.samples import Sample, TokenSequence
from crosstune.testing import tiny_tokenizer


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "one"}\nnot JSON\n{"text": "two"}\n')
    return path


@pytest.fixture
def cached(make):
    return lambda dataset, **keys: make(dataset, **{"on_bad_row": "skip", **keys})


def ids(data):
    return [sample.sequences[0].input_ids.tolist() for sample in data.train.samples()]


def stored(tmp_path, pattern="*.tokens"):
    return list((tmp_path / "cache" / "tokens").glob(pattern))


def test_a_store_gives_back_exactly_what_went_in():
    def sequence(length, **more):
        return TokenSequence(np.arange(length, dtype=np.int32), -np.arange(length, dtype=np.int32), **more)

    def plain(sample):
        def show(_, __, value):
            return (
                (str(value.dtype), value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
            )

        return attrs.asdict(sample, value_serializer=show)

    token_values = {"mask": np.array([True, False, True]), "top": np.ones((3, 2), np.float16)}
    samples = [
        Sample((sequence(3, token_values=token_values), sequence(1)), {"weight": np.array(0.5)}, row=7),
        Sample((sequence(2, token_type_ids=np.array([0, 1], np.int32)),), {"weight": np.array(2, np.int8)}),
        Sample((sequence(5),), {"grid": np.eye(2, 3, dtype=ml_dtypes.bfloat16).T}, splittable=True),
    ] * 100
    with tempfile.TemporaryFile() as file:
        writer = TokenStoreWriter(file)
        for part in (samples[:1], [], samples[1:]):
            writer.add(part)
        writer.finish({})
        store = TokenStore(file)
    assert [plain(store.sample(item)) for item in range(len(store))] == list(map(plain, samples))


def test_the_same_content_is_tokenised_once_wherever_it_is(make, cached, path):
    cold = cached(path)
    assert make.encoded == [0, 2]
    moved = path.rename(path.with_name("b.jsonl"))
    warm = cached(moved, seed=1, batch_size=1)
    assert make.encoded == []
    assert (ids(warm), warm.train.fingerprint) == (ids(cold), cold.train.fingerprint)
    assert warm.reports[0].name == str(moved)
    assert warm.reports[0].places == {"bad rows skipped": [f"{moved}, line 2"]}
    assert cached(["one", "two"]).train.fingerprint == cold.train.fingerprint
    assert cached(["two", "one"]).train.fingerprint != cold.train.fingerprint


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(cached, path):
    before, times = ids(cached(path)), path.stat()
    path.write_text(path.read_text().replace("one", "uno"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert ids(cached(path)) == ids(cached(["uno", "two"])) != before


@pytest.mark.parametrize(
    "keys",
    [
        {"append_eos": False},
        {"max_length": 32},
        {"columns": {"text": "TEXT"}},
        {"text_unit": "file"},
        {"transforms": {"name": "filter", "column": "text", "equals": "two"}},
    ],
)
def test_each_setting_has_its_own_entry(make, cached, path, keys):
    cached(path, transforms={"name": "filter", "column": "text", "equals": "one"})
    cached(path)
    cached(path, **keys)
    assert make.encoded
    cached(path, **keys)
    assert not make.encoded


def test_another_tokenizer_or_a_stricter_run_does_not_hit(make, cached, path):
    before = ids(cached(path))
    with pytest.raises(UserError, match="line 2"):
        make(path)
    make.tokenizer = tiny_tokenizer()
    make.tokenizer.add_tokens(["one"])
    assert ids(cached(path))[0] == [len(make.tokenizer) - 1, before[0][-1]]


def test_a_dataset_is_keyed_by_its_rows(make):
    suffix = ["a"]
    dataset = datasets.Dataset.from_dict({"text": ["x"]})
    dataset.set_transform(lambda batch: {"text": [text + suffix[0] for text in batch["text"]]})
    first = ids(make(dataset))
    assert (ids(make(dataset)), make.encoded) == (first, [])
    suffix[0] = "b"
    assert ids(make(dataset)) == ids(make(["xb"]))


def test_a_callable_with_no_fingerprint_skips_the_cache(make, tmp_path, monkeypatch):
    for suffix in "ab":
        monkeypatch.setenv("SUFFIX", suffix)
        data = make([{"text": "x"}], formatting_func=lambda row: row["text"] + os.environ["SUFFIX"])
        assert make.tokenizer.decode(ids(data)[0][:-1]) == f"x{suffix}"
    assert stored(tmp_path) == []


@pytest.mark.parametrize("damage", [lambda b: b[:-5], lambda b: b"", lambda b: b[:5] + b"\xff" + b[6:]])
def test_a_damaged_entry_is_made_again(cached, path, tmp_path, caplog, damage):
    before = ids(cached(path))
    [entry] = stored(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert ids(cached(path)) == before
    assert "damaged" in caplog.text


def test_a_failed_pass_leaves_no_entry(make, path, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="line 2"):
        make(path)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(TokenStoreWriter, "finish", full)
    with pytest.raises(UserError, match=r"no room .* CROSSTUNE_CACHE"):
        make(path, on_bad_row="skip")
    assert stored(tmp_path) + stored(tmp_path, "*.draft") == []


@pytest.mark.parametrize(("cache", "advice"), [("cache", "CROSSTUNE_CACHE"), ("a.jsonl/cache", "TMPDIR")])
def test_a_disk_that_takes_no_more_is_a_clear_error(make, path, tmp_path, monkeypatch, cache, advice):
    monkeypatch.setenv("CROSSTUNE_CACHE", str(tmp_path / cache))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, before[1]))
    try:
        with pytest.raises(UserError, match=f"no room .* {advice}"):
            make([{"input_ids": [5] * 1000}] * 600, max_length=1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert stored(tmp_path) + stored(tmp_path, "*.draft") == []


def test_the_least_recently_used_entry_goes_first_and_never_one_in_use(make, tmp_path, monkeypatch):
    def is_cached(letter):
        time.sleep(0.03)  # Uses within one tick of the kernel's clock have no order.
        make([letter])
        gc.collect()
        return not make.encoded

    in_use = make(["a"])
    monkeypatch.setenv("CROSSTUNE_TOKEN_CACHE_GB", str(3.5 * stored(tmp_path)[0].stat().st_size / 1e9))
    assert [is_cached(letter) for letter in "bcbd"] == [False, False, True, False]
    assert len(stored(tmp_path)) == 3
    assert [is_cached(letter) for letter in "abdc"] == [True, True, True, False]

    monkeypatch.setenv("CROSSTUNE_TOKEN_CACHE_GB", "0")
    is_cached("e")
    assert len(stored(tmp_path)) == 2
    assert ids(make(["a"])) == ids(in_use) and not make.encoded


def test_a_file_that_changes_while_it_is_read_is_not_cached(cached, path, tmp_path, monkeypatch):
    finish = TokenStoreWriter.finish
    monkeypatch.setattr(TokenStoreWriter, "finish", lambda *args: (path.write_text('"new"'), finish(*args)))
    with pytest.raises(UserError, match="changed while"):
        cached(path)
    assert stored(tmp_path) == []


def test_an_unwritable_cache_falls_back_with_a_notice(cached, path, monkeypatch, caplog):
    expected = ids(cached(path))
    monkeypatch.setenv("CROSSTUNE_CACHE", str(path / "under-a-file"))
    assert ids(cached(path)) == expected
    assert "temporary file" in caplog.text


def test_of_runs_that_arrive_together_one_does_the_work(make):
    runs = [attrs.evolve(make, tokenizer=tiny_tokenizer()) for _ in range(3)]
    dataset = [f"row {number}" for number in range(500)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda run: ids(run(dataset)), runs))
    assert results[0] == results[1] == results[2]
    assert sorted(len(run.encoded) for run in runs) == [0, 0, 500]
