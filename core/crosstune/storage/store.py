"""A run's folder, on a disk or in an object store. Nothing in it is ever seen half written."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

from crosstune.errors import UserError
from crosstune.storage.disk import DiskStore


class Store(Protocol):
    url: str

    def names(self) -> list[str]:
        """The files and folders at the top, without our hidden ones."""

    def read(self, name: str) -> bytes | None: ...

    def open(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """A file to read where it is. Only the bytes that are asked for are fetched."""

    def write(self, name: str, content: bytes) -> None: ...

    def append(self, name: str, content: bytes) -> None:
        """Add to a file. The content may be held back until the next `publish_files` or `publish_folder`."""

    def remove(self, name: str) -> None: ...

    def move(self, name: str, folder: str) -> None:
        """Move a file or a folder from the top into `folder`, which is made if need be."""

    def staging(self) -> contextlib.AbstractContextManager[Path]:
        """An empty local folder to fill and publish. What is left in it is deleted."""

    def publish_files(self, staged: Path) -> None:
        """Move the staged files to the top."""

    def begin_folder(self, staged: Path, name: str) -> str:
        """Start the new folder `name`. Gives a path under `url` where any process can publish files of it."""

    def publish_folder(self, staged: Path, name: str, marker: str) -> None:
        """Finish that folder with the staged files. If its file `marker` is there, all of it is."""

    def local(
        self, name: str, wanted: Callable[[str], object] = bool
    ) -> contextlib.AbstractContextManager[Path]:
        """The files of the folder `name`, or at least the wanted ones, on this machine, for reading."""

    def claimed(self) -> contextlib.AbstractContextManager[None]:
        """Keep other runs out."""


def without_local_scheme(url: str) -> str:
    return re.sub("^(file|local)://", "", url)


def open_store(url: str) -> Store:
    if "://" in (path := without_local_scheme(url)):
        from crosstune.storage.remote import RemoteStore

        return RemoteStore(url)
    return DiskStore(path)


@contextlib.contextmanager
def explaining_failure(store: Store) -> Iterator[None]:
    """Turn a failed write to `store`, or to its staging folder, into a `UserError`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        advice = " The disk is full: free some space, or lower `save_total_limit`." if full else ""
        raise UserError(
            f"Writing to {store.url} failed ({error}).{advice} Earlier checkpoints are whole."
        ) from error
