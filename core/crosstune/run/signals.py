"""Lets SIGINT and SIGTERM end a run after its current step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

ECHO_SECONDS = 1.0
"""A launcher passes on a Ctrl-C that its workers got too. One this soon after the first is that echo."""


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect the signals in a list and carry on. A second Ctrl-C interrupts at once."""
    received: list[int] = []
    first = 0.0

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal first
        if number == signal.SIGINT and received and time.monotonic() - first > ECHO_SECONDS:
            raise KeyboardInterrupt
        first = first or time.monotonic()
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
