"""A file as a reader sees it: opened wherever it is, decompressed and decoded."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TextIO

import attrs

from crosstune.data.sources import limits
from crosstune.data.sources.options import TextUnit
from crosstune.decoding import open_text
from crosstune.errors import UserError

COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "xz"}


@attrs.frozen
class SourceFile:
    """One file of a source."""

    name: str
    """For messages: the path as the user would write it."""
    filesystem: Any
    path: str
    format: str
    """The name of its reader in the registry."""
    text_unit: TextUnit = "line"
    columns: Mapping[str, str] = attrs.field(factory=dict)
    note: Callable[[str, str], None] = lambda what, where: None
    """Counts, in the report, something that the reader passed over: `note("titles skipped", "line 1")`."""
    keep_empty_rows: bool = False

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self.path.partition("?")[0].rpartition(".")[2].lower())

    @property
    def folder(self) -> str:
        """A path on this machine, or else a URL."""
        parent = self.path.partition("?")[0].rpartition("/")[0]
        return (
            (parent or "/")
            if "file" in self.filesystem.protocol
            else self.filesystem.unstrip_protocol(parent)
        )

    @contextmanager
    def open_stored(self) -> Iterator[Any]:
        """The file's bytes as they are stored."""
        # Block size 0 reads in one request; not every web server can serve a range.
        settings = {"block_size": 0} if "http" in self.filesystem.protocol else {}
        with self.filesystem.open(self.path, "rb", **settings) as raw:
            yield io.BufferedReader(_Readable(raw)) if settings else raw

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The file's bytes, decompressed."""
        with self.open_stored() as stream:
            yield self._decompressed(stream)

    def check_expansion(self) -> None:
        """Refuse a decompression bomb, by what its first bytes grow to."""
        if not self.compression:
            return
        with self.open_stored() as stream:
            head = io.BytesIO(stream.read(limits.HARMLESS_BYTES // limits.MAX_EXPANSION))
        size, grown = 0, self._decompressed(head)
        with suppress(EOFError):  # Where the head ends.
            while chunk := grown.read(2**20):
                if (size := size + len(chunk)) > limits.HARMLESS_BYTES:
                    raise limits.too_compressed(self.name)

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """The file's text. Bytes that don't decode become lone surrogates, which `fault_in_text` finds."""
        with self.open() as stream:
            yield open_text(io.BufferedReader(_Readable(stream), 2**16))

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line, with its end, and its number. One over the size limit is cut just past it."""
        with self.open_text() as text:
            number = last_filled = 0
            while line := text.readline(limits.MAX_ROW_CHARACTERS + 2):
                number += 1
                if not line.isspace():
                    last_filled = number
                elif number - last_filled > limits.MAX_ROW_LINES:
                    raise UserError(
                        f"{self.name}, line {last_filled + 1}: Over {limits.MAX_ROW_LINES:,} blank lines "
                        "follow, which is the limit. Remove them."
                    )
                # Files that were joined end to end keep the byte order mark of each.
                yield number, line.removeprefix("\ufeff")
                if not line.endswith("\n"):
                    self._skip_line(text, number)

    def _skip_line(self, text: TextIO, number: int) -> None:
        for _ in range(limits.MAX_SKIPPED_CHARACTERS // 2**20):
            if (part := text.readline(2**20)).endswith("\n") or not part:
                return
        raise UserError(
            f"{self.name}, line {number}: The line is over {limits.MAX_SKIPPED_CHARACTERS:,} characters, "
            "which is too long even to skip. Split it, or remove it."
        )

    def _decompressed(self, stream: Any) -> Any:
        from fsspec.compression import compr

        return compr[self.compression](stream, mode="rb") if self.compression else stream


class Reader(Protocol):
    """An entry of the registry's category `source`, named after the file extension that it reads."""

    def __call__(self, file: SourceFile, /) -> Iterable[tuple[str, Any]]:
        """Yield `("line 7", row)` for each row, with a `RowError` in place of one that is malformed."""


class _Readable(io.RawIOBase):
    """Gives anything with `read` what `io.BufferedReader` needs."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
