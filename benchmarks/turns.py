"""Runs contestants in processes of their own, one at a time.

A shared machine changes speed from minute to minute. So each process stops itself after a step, and the next
takes its turn: all of them meet the same conditions, and none runs beside another.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jobs import Result

Order = dict[str, Any]
"""What `contestants.py` is to run."""


class Runner:
    """One contestant's process. It starts at its first turn."""

    def __init__(self, order: Order, folder: Path) -> None:
        self._order, self._folder = order, folder
        self._process: subprocess.Popen[bytes] | None = None
        self.result: Result | None = None

    def take_turn(self) -> None:
        """Returns when the process has stopped itself, or has ended."""
        if self._process is None:
            self._process = self._start()
        else:
            os.kill(self._process.pid, signal.SIGCONT)
        _, status, usage = os.wait4(self._process.pid, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            return
        self._process.returncode = code = os.waitstatus_to_exitcode(status)
        if code:
            log = (self._folder / "log").read_text("utf-8")
            raise RuntimeError(f"{self._order['contestant']} failed with status {code}:\n{log[-2000:]}")
        rss = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        self.result = json.loads((self._folder / "result.json").read_text()) | {"rss": rss}

    def end(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        (self._folder / "order.json").write_text(json.dumps(self._order))
        python = self._order["settings"].get("python", sys.executable)
        script = Path(__file__).resolve().with_name("contestants.py")
        with (self._folder / "log").open("wb") as log:
            return subprocess.Popen(
                [python, script, str(time.time())], cwd=self._folder, stdout=log, stderr=log
            )


def run_in_turns(orders: Sequence[Order]) -> list[Result]:
    """All the processes hold their memory at once."""
    with ExitStack() as stack:
        runners = [
            Runner(order, Path(stack.enter_context(tempfile.TemporaryDirectory()))) for order in orders
        ]
        for runner in runners:
            stack.callback(runner.end)
        while waiting := [runner for runner in runners if runner.result is None]:
            for runner in waiting:
                runner.take_turn()
        return [runner.result for runner in runners if runner.result]
