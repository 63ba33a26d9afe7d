"""A run's folder on a disk."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from crosstune.errors import UserError

HIDDEN = ".crosstune-"
"""The start of the names of the lock and of unfinished work."""


class DiskStore:
    """Commits by writing under a temporary name, syncing and renaming."""

    def __init__(self, url: str) -> None:
        self.url, self.root = url, Path(url).expanduser()

    def names(self) -> list[str]:
        found = self.root.iterdir() if self.root.is_dir() else ()
        return sorted(path.name for path in found if not path.name.startswith(HIDDEN))

    def read(self, name: str) -> bytes | None:
        return path.read_bytes() if (path := self.root / name).is_file() else None

    def open(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")

    def write(self, name: str, content: bytes) -> None:
        with self.staging() as staged:
            (file := staged / "file").write_bytes(content)
            _sync_files(staged)
            (target := self.root / name).parent.mkdir(exist_ok=True)
            file.replace(target)
        _sync_folder(target.parent)

    def append(self, name: str, content: bytes) -> None:
        path = self.root / name
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)  # A full disk may have taken a part.
            raise

    def remove(self, name: str) -> None:
        if (path := self.root / name).is_dir():
            with self.staging() as trash:
                path.rename(trash / name)
        else:
            path.unlink(missing_ok=True)

    def move(self, name: str, folder: str) -> None:
        (self.root / folder).mkdir(exist_ok=True)
        (self.root / name).rename(self.root / folder / name)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        self.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f"{HIDDEN}partial-", dir=self.root) as parent:
            # The inner folder gets the user's usual permissions, which a temporary one doesn't.
            (staged := Path(parent, "staged")).mkdir()
            yield staged

    def publish_files(self, staged: Path) -> None:
        _sync_files(staged)
        for path in sorted(staged.iterdir()):
            if path.is_dir():
                self.remove(path.name)
            path.replace(self.root / path.name)
        _sync_folder(self.root)

    def begin_folder(self, staged: Path, name: str) -> str:
        return f"{staged.parent.name}/{staged.name}"

    def publish_folder(self, staged: Path, name: str, marker: str) -> None:
        _sync_files(staged)
        _sync_folder(staged)
        staged.rename(self.root / name)
        _sync_folder(self.root)

    @contextlib.contextmanager
    def local(self, name: str, wanted: Callable[[str], object] = bool) -> Iterator[Path]:
        yield self.root / name

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        made = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
        lock = FileLock(self.root / f"{HIDDEN}lock", timeout=0, thread_local=False)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is using {self.url}. Stop it, or choose another `output_dir`."
            ) from None
        except OSError as error:
            raise UserError(
                f"{self.url} can't be written ({error.strerror}). Choose another `output_dir`."
            ) from error
        try:
            for leftover in self.root.glob(f"{HIDDEN}partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            yield
        finally:
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
            with contextlib.suppress(OSError):  # Folders stay unless the run left them empty.
                for folder in made:
                    folder.rmdir()


def _sync_files(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems can't, and don't need to.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
