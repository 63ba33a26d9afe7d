"""A run's folder in an object store, through fsspec."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

import fsspec

from crosstune.errors import UserError
from crosstune.storage.disk import HIDDEN

_UPLOADING = f"{HIDDEN}uploading-"


class RemoteStore:
    """An object appears whole or not at all, but nothing can be renamed.

    So a folder is not listed while a hidden object says that it is being uploaded, and its marker goes last.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._fs, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"{url} can't be opened: {error}") from error
        self._appended: dict[str, bytes] = {}

    def names(self) -> list[str]:
        names = self._listed()
        unfinished = _unfinished(names)
        return sorted(name for name in names - unfinished if name and not name.startswith(HIDDEN))

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def open(self, name: str) -> BinaryIO:
        return cast(BinaryIO, self._fs.open(self._path(name), "rb", cache_type="none"))

    def write(self, name: str, content: bytes) -> None:
        self._fs.pipe_file(self._path(name), content)

    def append(self, name: str, content: bytes) -> None:
        self._appended[name] = self._appended.get(name, b"") + content

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm(self._path(name), recursive=True)

    def move(self, name: str, folder: str) -> None:
        for path in self._fs.find(self._path(name)):
            self._fs.mv(path, self._path(folder + path.removeprefix(self._root.rstrip("/"))))
        self.remove(name)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="crosstune-") as staged:
            yield Path(staged)

    def publish_files(self, staged: Path) -> None:
        self._upload(staged, self._root, last=None)

    def begin_folder(self, staged: Path, name: str) -> str:
        self.write(_UPLOADING + name, b"")
        self.remove(name)
        return name

    def publish_folder(self, staged: Path, name: str, marker: str) -> None:
        self._upload(staged, self._path(name), last=marker)
        self.remove(_UPLOADING + name)
        for abandoned in _unfinished(self._listed()):
            self.remove(abandoned)
            self.remove(_UPLOADING + abandoned)

    @contextlib.contextmanager
    def local(self, name: str, wanted: Callable[[str], object] = bool) -> Iterator[Path]:
        with self.staging() as folder:
            for path in self._fs.find(self._path(name), maxdepth=1):
                if wanted(file := path.rpartition("/")[2]):
                    self._fs.get_file(path, str(folder / file))
            yield folder

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Only checks for write access. A lock object would outlive a pre-empted run and bar its resume."""
        try:
            self.write(f"{HIDDEN}probe", b"")
            self.remove(f"{HIDDEN}probe")
        except Exception as error:
            raise UserError(
                f"{self.url} can't be written ({error}). Check the bucket and credentials."
            ) from error
        yield

    def _upload(self, staged: Path, folder: str, last: str | None) -> None:
        for name in list(self._appended):
            self.write(name, (self.read(name) or b"") + self._appended[name])
            del self._appended[name]
        for path in sorted(staged.rglob("*"), key=lambda path: path.name == last):
            if path.is_file():
                self._fs.put_file(str(path), f"{folder}/{path.relative_to(staged).as_posix()}")

    def _listed(self) -> set[str]:
        try:
            return {
                path.removeprefix(self._root).strip("/") for path in self._fs.ls(self._root, detail=False)
            }
        except FileNotFoundError:
            return set()

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")


def _unfinished(names: set[str]) -> set[str]:
    return {name.removeprefix(_UPLOADING) for name in names if name.startswith(_UPLOADING)} - {""}
