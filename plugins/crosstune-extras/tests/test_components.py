import types

import numpy as np
import pytest

from crosstune import RowError, UserError
from crosstune.testing import check_collator, check_packer, tiny_rows
from crosstune_extras import time_budget
from crosstune_extras.balanced import balanced
from crosstune_extras.dedupe import Dedupe

ROWS = [
    {"text": "a b", "id": 1},
    {"id": 1, "text": "a b"},
    {"text": "a b", "id": 2},
    {"text": "A  b\n", "id": 3},
]


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, [1, 2, 3]), ({"columns": ("text",)}, [1, 3]), ({"columns": ("text",), "normalize": True}, [1])],
)
def test_dedupe_keeps_the_first(options, kept):
    assert [row["id"] for row in Dedupe(**options)(iter(ROWS))] == kept


def test_dedupe_sees_all_of_a_long_array():
    rows = [{"input_ids": np.where(np.arange(5000) == at, 1, 0)} for at in (2000, 2001, 2000)]
    assert len(list(Dedupe()(iter(rows)))) == 2


def test_dedupe_rejects_a_row_without_the_column():
    (error,) = Dedupe(("txt",))(iter(ROWS[:1]))
    assert isinstance(error, RowError) and "'txt'" in str(error)


def test_dedupe_takes_options_from_a_config_and_is_counted(train, capsys):
    transforms = [{"name": "dedupe", "columns": "text", "normalize": "true"}]
    (step,) = train(dataset=ROWS, transforms=transforms, max_steps=1)
    assert step["tokens"] == 4
    assert "removed by the transform `dedupe`" in capsys.readouterr().err
    with pytest.raises(UserError, match="Did you mean 'columns'"):
        train("other", dataset=ROWS, transforms=[{"name": "dedupe", "column": "text"}])


def test_balanced_rows_are_even():
    check_packer("balanced")
    lengths = np.random.default_rng(0).integers(10, 200, 500)
    rows = balanced(lengths, 1024)
    assert len(rows) <= lengths.sum() // 1024 + 2
    assert np.ptp([lengths[row].sum() for row in rows]) <= 20
    assert np.ptp(list(map(len, rows))) <= 1


def test_the_packer_and_collator_change_no_loss(train):
    check_collator({"name": "pad_to_multiple", "multiple": 16})
    config = {"dataset": tiny_rows(6), "max_steps": 2}
    packing = {"packing": True, "packing_strategy": "balanced", "max_length": 128}
    changed = train("a", **config, **packing, collator={"name": "pad_to_multiple", "multiple": 100})
    plain = train("b", **config)
    assert [step["loss"] for step in changed] == pytest.approx([step["loss"] for step in plain], rel=1e-5)
    assert all(step["computed_tokens"] % 100 == 0 for step in changed)


def test_a_time_budget_stops_with_a_checkpoint_and_only_when_asked(train, tmp_path, monkeypatch, capsys):
    hours = iter(range(100))
    monkeypatch.setattr(time_budget, "time", types.SimpleNamespace(monotonic=lambda: 3600 * next(hours)))
    config = {"dataset": tiny_rows(4), "max_steps": 5}
    assert len(train(**config, callbacks={"name": "time_budget", "minutes": "1.5e2"})) == 3
    assert "the time budget of 150 minutes is spent" in capsys.readouterr().err
    assert (tmp_path / "out/checkpoint-3").is_dir()
    assert "crosstune-extras: 0.1.0" in (tmp_path / "out/run.yaml").read_text()

    assert len(train(**config, resume=True)) == 5
    train("plain", **config)
    assert "crosstune-extras" not in (tmp_path / "plain/run.yaml").read_text()


@pytest.mark.parametrize(
    ("callback", "message"),
    [("time_budget", "needs the option `minutes`"), ({"name": "time_budget", "minutes": 0}, "above 0")],
)
def test_a_bad_time_budget_is_refused(callback, message, train):
    with pytest.raises(UserError, match=message):
        train(dataset=tiny_rows(2), callbacks=[callback])
