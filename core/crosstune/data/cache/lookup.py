"""Tokenises a source once, and finds the result again by all that went into it."""

import errno
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import attrs
from filelock import FileLock

from crosstune.config.values import map_strings
from crosstune.console import activity
from crosstune.data.cache.eviction import evict, mark_in_use, size_limit
from crosstune.data.cache.fingerprint import Opaque, fingerprint
from crosstune.data.cache.home import cache_home
from crosstune.data.cache.store import TokenStore, TokenStoreWriter, is_whole
from crosstune.data.images import files
from crosstune.data.sources.origins import Files
from crosstune.data.sources.source import Source
from crosstune.data.stats.counts import SourceStats
from crosstune.data.tokens.batches import encode_batches
from crosstune.data.tokens.encoder import Encoder
from crosstune.errors import UserError

logger = logging.getLogger(__name__)

Write = Callable[[IO[bytes]], None]


def cached_samples(source: Source, encoder: Encoder) -> tuple[TokenStore, SourceStats]:
    """The samples of a source, and the report on making them."""

    def write(file: IO[bytes]) -> None:
        report, writer = SourceStats(source.name), TokenStoreWriter(file)
        rows, stamps = source.rows(report), dict[str, Any]()
        encoder.images.stamps = stamps
        with activity(f"Tokenising {source.name}", "rows") as shown:
            for samples in encode_batches(rows, encoder, report, skip_bad_rows=source.skip_bad_rows):
                writer.add(samples)
                shown.done = report.rows
        encoder.images.stamps = None
        images = {"folders": folders, "stamps": stamps}
        is_passing = writer.holds_files or any(map(files.is_on_web, stamps))
        notes = {"report": attrs.asdict(report), "names": _names(source)}
        writer.finish(notes | {"images": images, "is_passing": is_passing})

    def is_current(store: TokenStore) -> bool:
        images = store.notes.pop("images")
        unchanged = (files.stamp(path) == stamp for path, stamp in images["stamps"].items())
        return not images["stamps"] or (images["folders"] == folders and all(unchanged))

    stamp, folders = source.origin.stamp(), _image_folders(source, encoder)
    key = _key(source, encoder)
    store = _cached(key, write, is_current, lambda: source.origin.stamp() == stamp) if key else None
    if store is None:
        with _needing_room("the temporary folder", "TMPDIR"), _temporary_file() as file:
            write(file)
            store = TokenStore(file)
    renames = dict(zip(store.notes["names"], _names(source), strict=True))
    return store, SourceStats(**map_strings(partial(_renamed, renames), store.notes["report"]))


def _key(source: Source, encoder: Encoder) -> str | None:
    if (content := source.content()) is None:
        return None
    try:
        return fingerprint([content, encoder.fingerprint_parts()])
    except Opaque as reason:
        logger.info("The tokens of %s are not cached, because they depend on %s.", source.name, reason)
        return None


def _cached(
    key: str, write: Write, is_current: Callable[[TokenStore], bool], unchanged: Callable[[], bool]
) -> TokenStore | None:
    """The store under `key`, written first if need be. None if the cache can't hold it."""
    path, limit = cache_home("tokens", f"{key}.tokens"), size_limit()
    if (store := _load(path)) is not None and is_current(store):
        return store
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The ranks of one run all arrive here together. One does the work, and the others wait for it.
            stack.enter_context(FileLock(path.with_suffix(".lock")))
            if (store := _load(path)) is not None and is_current(store):
                return store
            for abandoned in path.parent.glob(f"{key}.*.draft"):
                abandoned.unlink(missing_ok=True)
            stack.callback(unfinished.unlink, missing_ok=True)
            file = stack.enter_context(unfinished.open("wb"))
            mark_in_use(file)
        except (OSError, NotImplementedError) as error:
            logger.warning(
                "Can't write to the cache %s (%s), so the tokens go to a temporary file. "
                "CROSSTUNE_CACHE names another folder.",
                path.parent,
                error,
            )
            return None
        with _needing_room(path.parent, "CROSSTUNE_CACHE"):
            with file:
                write(file)
            if not unchanged():
                raise UserError("The dataset changed while it was being read. Run again when it is finished.")
            with unfinished.open("rb") as written:
                if (store := TokenStore(written)).notes["is_passing"]:  # The cache never holds an image.
                    return store
            unfinished.replace(path)
        store = _load(path)
        evict(path.parent, limit)
        return store


def _load(path: Path) -> TokenStore | None:
    with suppress(OSError), path.open("rb") as file:
        mark_in_use(file)
        if is_whole(file):
            return TokenStore(file)
        logger.warning("The cached tokens in %s are damaged, so they are made again.", path)
    return None


def _temporary_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except FileNotFoundError as error:  # How `tempfile` says that each folder it tried is full.
        raise OSError(errno.ENOSPC, error.strerror) from error


@contextmanager
def _needing_room(folder: str | Path, variable: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"There is no room for the tokens in {folder} ({error.strerror}). Free some, name another folder "
            f"with {variable}, or set `streaming: true`."
        ) from error


def _image_folders(source: Source, encoder: Encoder) -> list[str]:
    """Where relative paths lead. The same rows in another folder name other images."""
    own = [file.folder for file in source.origin.files] if isinstance(source.origin, Files) else [""]
    return [files.as_text(files.source_of(".", encoder.images.folder or folder)) for folder in own]


def _names(source: Source) -> list[str]:
    own = source.origin.files if isinstance(source.origin, Files) else []
    return [source.name, *(file.name for file in own)]


def _renamed(renames: dict[str, str], text: str) -> str:
    """A name or a place in a cached report, under the name that the same content has now."""
    for old, new in renames.items():
        if text == old or text.startswith(f"{old}, "):
            return new + text[len(old) :]
    return text
