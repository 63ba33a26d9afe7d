import contextlib
import io
import logging
import sys
import threading
from types import SimpleNamespace

import pytest

from crosstune import SFTConfig, StepResult, console
from crosstune.models.heads import CLASSES
from crosstune.models.hub import download
from crosstune.monitor.progress import ProgressDisplay, sparkline
from crosstune.run.summary import closing_summary


class Terminal(io.TextIOWrapper):
    def __init__(self, encoding):
        super().__init__(io.BytesIO(), encoding=encoding, write_through=True)

    def isatty(self):
        return True

    def shown(self):
        return self.buffer.getvalue().decode(self.encoding)


@pytest.fixture(autouse=True)
def messages(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    console.show_messages(is_main=True)


def watch(seconds, total=100, every=1):
    """Steps of 1,000 tokens that take so many seconds each, with a falling loss."""
    run = SimpleNamespace(step=0, total_steps=total, logs=lambda result: result.step % every == 0)
    with contextlib.closing(ProgressDisplay(lambda: 3 * 2**30)) as display:
        display.on_start(run)
        for run.step, taken in enumerate(seconds, 1):
            counts = dict.fromkeys(["tokens", "target_tokens", "computed_tokens"], 1000)
            rest = {"epoch": 0, "ends_epoch": False, "metrics": {}, "position": {}, "grad_norm": 1.0}
            result = StepResult(
                step=run.step, loss=1 / run.step, learning_rate=0.1, step_seconds=taken, **counts, **rest
            )
            display.on_step(run, result)
        display.on_evaluation(run, {"eval_[red]\x1b[2J": 0.5})
    return display


def test_plain_lines_follow_logging_steps_and_leave_compiling_out_of_the_pace(capsys):
    watch([60, 2, 2, 2], every=2)
    assert capsys.readouterr().err.splitlines() == [
        "step 2/100  loss 0.5000  grad_norm 1  learning_rate 0.1  500 tokens/s  3.0 GiB  3m 16s left",
        "step 4/100  loss 0.2500  grad_norm 1  learning_rate 0.1  500 tokens/s  3.0 GiB  3m 12s left",
        "step 4  eval_[red]\\x1b[2J 0.5000",
    ]


@pytest.mark.parametrize(("encoding", "curve"), [("utf-8", "█▃▂▁"), ("ascii", "#,._")])
def test_a_terminal_gets_a_panel_and_its_cursor_back(monkeypatch, encoding, curve):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal(encoding))
    watch([60, 2, 2, 2])
    shown = terminal.shown()
    assert sys.stderr is terminal and shown.count("\x1b[?25l") == shown.count("\x1b[?25h") == 1
    assert "eval_[red]\\x1b[2J 0.5000" in shown and "grad_norm" not in shown
    bar, losses = shown.splitlines()[-2:]
    assert bar.endswith("step 4/100  3m 12s left")
    assert losses.split() == [curve, "loss", "0.2500", "500", "tokens/s", "3.0", "GiB"]


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch, capsys):
    outputs, frames = [], []

    def display(bundle, **_):
        outputs.append(bundle)
        return SimpleNamespace(update=lambda bundle, **_: frames.append(bundle["text/plain"]))

    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1))
    )
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr("crosstune.monitor.progress._NOTEBOOK_SECONDS", float("inf"))
    watch([1] * 100)
    assert len(outputs) == len(frames) == 1 and "step 100/100" in frames[0]
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_curve_spans_a_long_run_in_bounded_memory():
    display = watch([1] * 9000, total=9000, every=9000)
    assert len(display._losses.points) < 4096
    assert display.lines(100)[1].split()[0] == "█▂" + "▁" * 38
    assert sparkline([0, 0, 7, 7, 3, 5], 3) == "▁█▅" and sparkline([2, 2], 9) == "▁▁"


def test_only_a_slow_activity_is_mentioned_off_a_terminal(monkeypatch, capsys):
    with console.activity("Quick"):
        pass
    mentioned = threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: "7 of" in record.getMessage() and mentioned.set()
    monkeypatch.setattr(logging.getLogger("crosstune"), "handlers", [console._Stderr(), handler])
    monkeypatch.setattr(console, "FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(console, "LINE_SECONDS", 0.01)
    with console.activity("Slow", "rows", 1000) as shown:
        list(shown.counting(range(7)))
        assert mentioned.wait(60)
    err = capsys.readouterr().err
    assert "Slow: 7 of 1,000 rows (" in err and "Quick" not in err


def test_other_processes_draw_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal("utf-8"))
    console.show_messages(is_main=False)
    try:
        watch([1, 1])
    finally:
        console.show_messages(is_main=True)
    assert terminal.shown() == ""


def test_the_hubs_bars_are_replaced_by_one_count(monkeypatch, capsys):
    shown = console.Activity("Fetching", "MB")

    def snapshot_download(name, tqdm_class, **_):
        list(tqdm_class(range(3), desc="Fetching 3 files"))
        with tqdm_class(total=5_000_000, unit="B", name="bytes") as bar:
            bar.update(2_000_000)
        return name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("crosstune.models.hub.activity", lambda *_: contextlib.nullcontext(shown))
    download("someone/model", ["*"])
    assert (shown.done, shown.total) == (2, 5) and capsys.readouterr().err == ""


def test_the_closing_summary_gives_commands_that_can_be_pasted():
    run = SimpleNamespace(
        step=3, stop_reason=None, loss=1.5, evaluation={"eval_loss": 2.0}, config=SFTConfig(lora_r=8)
    )
    assert closing_summary(run, "my run", CLASSES).splitlines() == [
        "Done: 3 steps. The model is in my run.",
        "Latest: loss 1.5000, eval_loss 2.0000.",
        "Next:",
        "  crosstune predict --model 'my run' --dataset FILE",
        "  crosstune export 'my run' --output-dir 'my run-merged' --dtype auto",
        "  crosstune report 'my run'",
    ]
