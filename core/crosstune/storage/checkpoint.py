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
from crosstune.storage.disk import DiskStore
from crosstune.storage.ownership import KEPT, set_aside
from crosstune.storage.store import Store, open_store

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
OPTIMIZER_STEM, REFERENCE_STEM = "optimizer", "reference"
ROLLOUTS_FILE = "rollouts.json"
_NAME = re.compile(r"checkpoint-(\d+)")


@attrs.frozen(kw_only=True)
class Manifest:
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
    # The first release wrote none of the following.
    evaluation_due: bool = False
    """The evaluation after this step had not finished."""
    changes: list[dict[str, Any]] = attrs.field(factory=list)
    """Each setting that was changed when the run was resumed."""
    data_version: int = 1
    """Rises whenever a correction changes the tokens that some rows give."""


@attrs.frozen
class Checkpoint:
    """A checkpoint that is whole, and on this machine."""

    url: str
    folder: Path
    manifest: Manifest

    @property
    def home(self) -> Store:
        """The folder of the run that wrote it."""
        if isinstance(store := open_store(self.url), DiskStore):
            return DiskStore(str(self.folder.absolute().parent))
        return open_store(store.url.rpartition("/")[0])

    def is_in(self, store: Store) -> bool:
        if isinstance(store, DiskStore):
            return self.folder.resolve().parent == store.root.resolve()
        return self.home.url == store.url


class DamagedError(UserError):
    """A checkpoint is unfinished, or differs from what was written."""


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def checkpoint_steps(store: Store) -> list[int]:
    """The steps of the folders that are named like checkpoints, whole or not, newest first."""
    return sorted((int(match[1]) for name in store.names() if (match := _NAME.fullmatch(name))), reverse=True)


def sealed_steps(store: Store) -> list[int]:
    """The steps whose folders have a manifest. The others may be another tool's, and are never deleted."""
    steps = checkpoint_steps(store)
    return [step for step in steps if store.read(f"{checkpoint_name(step)}/{MANIFEST}") is not None]


def publish_checkpoint(store: Store, staged: Path, step: int) -> None:
    if (name := checkpoint_name(step)) in store.names():
        logger.warning("The %s that was already there is now in %s.", name, set_aside(store, [name], KEPT))
    store.publish_folder(staged, name, MANIFEST)


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest of a folder that has all its other files."""
    files = {path.name: _describe(path) for path in sorted(folder.iterdir()) if path.is_file()}
    content = {"format_version": FORMAT_VERSION, **attrs.asdict(manifest), "files": files}
    text = json.dumps(content | {"checksum": _checksum(content)}, indent=2)
    (folder / MANIFEST).write_text(text, encoding="utf-8")


@contextlib.contextmanager
def open_checkpoint(url: str) -> Iterator[Checkpoint]:
    """Fetch and verify the checkpoint at `url`."""
    with open_store(url).local("") as folder:
        yield Checkpoint(url, folder, _verify(folder, url))


@contextlib.contextmanager
def open_newest(store: Store) -> Iterator[Checkpoint | None]:
    """The newest whole checkpoint in a run's folder, with a warning for each newer one that is damaged.

    None if there are no checkpoints. If there are only damaged ones, starting afresh would be no resume.
    """
    with contextlib.ExitStack() as stack:
        found, faults = None, []
        for step in checkpoint_steps(store):
            try:
                found = stack.enter_context(open_checkpoint(f"{store.url}/{checkpoint_name(step)}"))
                break
            except DamagedError as error:
                faults.append(error)
        if faults and not found:
            raise DamagedError(
                f"{faults[0]} There is no whole checkpoint to resume, and nothing was changed. Restore that "
                "one, or move it away to start again. If its weights are intact, `--model` can name it."
            )
        for fault in faults:
            logger.warning("%s Skipping it.", fault)
        yield found


def _verify(folder: Path, url: str) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if "checksum" in manifest and manifest.pop("checksum") != _checksum(manifest):
            raise DamagedError(f"{url} is damaged: {MANIFEST} is not as it was written.")
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"{url} has format {version}, and this crosstune reads {FORMAT_VERSION}. Upgrade it."
            )
        for name, expected in manifest["files"].items():
            if _describe(folder / name) != expected:
                raise DamagedError(f"{url} is damaged: {name} is not as it was written.")
        return Manifest(**{key: manifest[key] for key in attrs.fields_dict(Manifest) if key in manifest})
    except FileNotFoundError as error:
        raise DamagedError(
            f"{url} is not a whole checkpoint: it has no {Path(error.filename).name}."
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{url} is damaged: {MANIFEST} can't be read.") from error


def _checksum(manifest: dict[str, Any]) -> str:
    """A digest of the content as it is read back, so that line ends and indentation don't matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode())


def _describe(path: Path) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return {"bytes": path.stat().st_size, "xxh3_128": digest.hexdigest()}
