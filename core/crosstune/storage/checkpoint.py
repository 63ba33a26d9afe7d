"""The checkpoint format, which is permanent. docs/checkpoints.md describes it."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import xxhash

from crosstune.errors import UserError
from crosstune.storage.store import Store, open_store

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
OPTIMIZER_STEM, REFERENCE_STEM = "optimizer", "reference"
_NAME = re.compile(r"checkpoint-(\d+)")


@attrs.frozen(kw_only=True)
class Progress:
    """What a checkpoint holds beside tensors."""

    step: int
    total_steps: int
    data_position: dict[str, Any]
    random_state: dict[str, int]
    config: dict[str, Any]
    replica_batch_size: int | None
    """`per_device_train_batch_size` x `gradient_accumulation_steps`, if the batch size was given so."""
    fingerprints: dict[str, str]
    best: dict[str, Any]


@attrs.frozen
class Checkpoint:
    """A checkpoint that is whole, and on this machine."""

    url: str
    folder: Path
    progress: Progress


class DamagedError(UserError):
    """A checkpoint is unfinished, or differs from what was written."""


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def checkpoint_steps(store: Store) -> list[int]:
    """The steps of the folders that are named like checkpoints, whole or not, newest first."""
    return sorted((int(match[1]) for name in store.names() if (match := _NAME.fullmatch(name))), reverse=True)


def seal(folder: Path, progress: Progress) -> None:
    """Write the manifest of a folder that has all its other files."""
    files = {path.name: _describe(path) for path in sorted(folder.iterdir()) if path.is_file()}
    manifest = {"format_version": FORMAT_VERSION, **attrs.asdict(progress), "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


@contextlib.contextmanager
def open_checkpoint(url: str) -> Iterator[Checkpoint]:
    """Fetch and verify the checkpoint at `url`."""
    with open_store(url).local("") as folder:
        yield Checkpoint(url, folder, _verify(folder, url))


@contextlib.contextmanager
def open_newest(store: Store) -> Iterator[Checkpoint | None]:
    """The newest whole checkpoint in a run's folder, with a warning for each newer one that is damaged."""
    with contextlib.ExitStack() as stack:
        found = None
        for step in checkpoint_steps(store):
            try:
                found = stack.enter_context(open_checkpoint(f"{store.url}/{checkpoint_name(step)}"))
                break
            except DamagedError as error:
                logger.warning("%s Skipping it.", error)
        yield found


def _verify(folder: Path, url: str) -> Progress:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"{url} has format {version}, and this crosstune reads {FORMAT_VERSION}. Upgrade it."
            )
        for name, expected in manifest["files"].items():
            if _describe(folder / name) != expected:
                raise DamagedError(f"{url} is damaged: {name} is not as it was written.")
        return Progress(**{field.name: manifest[field.name] for field in attrs.fields(Progress)})
    except FileNotFoundError as error:
        raise DamagedError(
            f"{url} is not a whole checkpoint: it has no {Path(error.filename).name}."
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise DamagedError(f"{url} is damaged: {MANIFEST} can't be read.") from error


def _describe(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}
