"""Messages for the user. They go to stderr, through the `crosstune` logger."""

import logging
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a user's data can't drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` for each message, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        text = printable(prefix + record.getMessage()).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=sys.stderr, flush=True)


def show_messages(*, is_main: bool = True) -> None:
    """Print notices and warnings, on the main process only, unless the program has set up the logger."""
    logger = logging.getLogger("crosstune")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.setLevel(logger.level or logging.INFO)
    for handler in logger.handlers:
        if isinstance(handler, _Stderr):
            handler.setLevel(logging.NOTSET if is_main else logging.ERROR)
