import io
import json
import sys
from types import SimpleNamespace

import pytest

from crosstune import Document, Example, read_example
from crosstune.cli.inspect import show
from crosstune.data.feeds.options import FeedOptions
from crosstune.data.pipeline import open_feeds
from crosstune.data.tokens.encoder import Encoder
from crosstune.data.tokens.options import EncodingOptions
from crosstune.testing import tiny_tokenizer

ROWS = [
    {"prompt": "ab", "completion": "c", "id": 1},
    {"prompt": "p" * 40, "completion": "lost"},
    {"prompt": "[bold]\x1b[2J⟦\n", "completion": "山"},
]


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def job(transform=read_example, **options):
        path, tokenizer = tmp_path / "rows.jsonl", tiny_tokenizer()
        path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        encoder = Encoder(tokenizer, EncodingOptions(overlong="truncate"), transform, max_length=24)
        data = open_feeds(FeedOptions(dataset=str(path), batch_size=1, **options), encoder)
        plan = {"config": None, "recipe": SimpleNamespace(online=None), "why_no_trees": "so"}
        plan |= {"total_steps": 6, "steps_per_epoch": data.train.steps_per_epoch}
        return SimpleNamespace(tokenizer=tokenizer, data=data, **plan)

    return job


@pytest.mark.parametrize("options", [{}, {"packing": True}, {"streaming": True}])
def test_json_is_every_sequence_in_file_order(job, capsys, options):
    show(job(**options), as_json=True, rows=1)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    a, b, c = tiny_tokenizer().encode("abc")
    assert lines[0] == {"row": 0, "input_ids": [a, b, c, 2], "labels": [-100, -100, c, 2]}
    assert [line["row"] for line in lines] == [0, 2]


def test_the_summary(job, capsys):
    show(job(packing=True), as_json=False, rows=1)
    out = capsys.readouterr().out
    for expected in [
        "Row 0: 4 tokens, 2 targets\nab⟦c<|im_end|>⟧",
        "shortest 4, median 4, longest 18",
        "3 rows (prompt/completion) -> 2 samples, 22 tokens, 6 targets",
        "rows dropped because no target fits in max_length: 1",
        "`max_length: 45` would fit",
        "columns not used: 'id'",
        "packing fill: 91.7%",
        "steps an epoch: 1",
    ]:
        assert expected in out
    assert "Row 2" not in out


def test_a_stream_is_counted_once(job, capsys):
    show(job(streaming=True), as_json=False, rows=0)
    out = capsys.readouterr().out
    assert "3 rows (prompt/completion) -> 2 samples" in out
    assert "unknown for a stream" in out


def test_a_users_text_cannot_drive_the_terminal(job, capsys):
    show(job(), as_json=False, rows=5)
    out = capsys.readouterr().out
    assert "[bold]\\x1b[2J\\u27e6\\n\n⟦山<|im_end|>⟧" in out
    assert "\x1b" not in out


def test_targets_are_coloured_on_a_terminal(job, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    show(job(), as_json=False, rows=1)
    assert "\x1b[32mc<|im_end|>\x1b[0m" in capsys.readouterr().out


def test_a_terminal_that_is_not_utf8(job, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    show(job(), as_json=False, rows=5)
    assert b"[[\\u5c71<|im_end|>]]" in stream.buffer.getvalue()


def test_a_class_is_shown_by_name(job, capsys):
    classifying = job(lambda row: Example(Document(row["prompt"]), label=1))
    classifying.config = SimpleNamespace(label_names=["no", "yes\x07"])
    show(classifying, as_json=False, rows=1)
    assert capsys.readouterr().out.startswith("Row 0: 2 tokens, label yes\\x07\nab\n")
