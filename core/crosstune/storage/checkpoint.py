"""The checkpoint format, which is permanent. docs/checkpoints.md describes it."""

import contextlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import xxhash

from crosstune.backend.engine import Tensor
from crosstune.errors import UserError
from crosstune.storage.disk import DiskStore
from crosstune.storage.ownership import KEPT, set_aside
from crosstune.storage.shards import BLOCK_BYTES, describe, read_shards
from crosstune.storage.store import Store, open_store

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
OPTIMIZER_STEM, REFERENCE_STEM = "optimizer", "reference"
ROLLOUTS_FILE = "rollouts.json"
_NAME = re.compile(r"checkpoint-(\d+)")
_LARGE = re.compile(rf"(model|{OPTIMIZER_STEM})\b.*\.safetensors")

Map = Callable[[Callable[[str], str | None], list[str]], Iterable[str | None]]
"""`map`, or one that deals the items out among the processes of a run."""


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
    """A checkpoint that is whole."""

    url: str
    folder: Path
    """Its files on this machine, which may lack the optimiser's state and a whole model's weights."""
    manifest: Manifest
    checked_by: Map = map

    def tensors(self, stem: str) -> Mapping[str, Tensor]:
        return read_shards(open_store(self.url), stem)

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


def begin_checkpoint(store: Store, staged: Path, step: int) -> str:
    """Gives the path under `store` where its large files are to be published."""
    if (name := checkpoint_name(step)) in store.names():
        logger.warning("The %s that was already there is now in %s.", name, set_aside(store, [name], KEPT))
    return store.begin_folder(staged, name)


def publish_checkpoint(store: Store, staged: Path, manifest: Manifest, published: Mapping[str, Any]) -> None:
    """Write the manifest of the staged files and of those already `published`, and make them a checkpoint."""
    files = dict(published)
    for path in staged.iterdir():
        if path.is_file() and path.name not in files:
            with path.open("rb") as file:
                files[path.name] = describe(file)
    files = dict(sorted(files.items()))
    content = {"format_version": FORMAT_VERSION, **attrs.asdict(manifest), "files": files}
    text = json.dumps(content | {"checksum": _checksum(content)}, indent=2)
    (staged / MANIFEST).write_text(text, encoding="utf-8")
    store.publish_folder(staged, checkpoint_name(manifest.step), MANIFEST)


def copy_checkpoint(checkpoint: Checkpoint, store: Store) -> None:
    """The large files pass through this machine one at a time."""
    source, step = open_store(checkpoint.url), checkpoint.manifest.step
    with store.staging() as staged:
        if source.url == f"{store.url}/{checkpoint_name(step)}":  # Its upload ended just short of listing it.
            store.publish_folder(staged, checkpoint_name(step), MANIFEST)
            return
        target = open_store(f"{store.url}/{begin_checkpoint(store, staged, step)}")
        for name in filter(_LARGE.fullmatch, source.names()):
            with target.staging() as passing:
                with source.open(name) as original, (passing / name).open("wb") as copy:
                    shutil.copyfileobj(original, copy, BLOCK_BYTES)
                target.publish_files(passing)
        for path in checkpoint.folder.iterdir():
            if path.is_file() and not _LARGE.fullmatch(path.name):
                shutil.copyfile(path, staged / path.name)
        store.publish_folder(staged, checkpoint_name(step), MANIFEST)


@contextlib.contextmanager
def open_checkpoint(url: str, check_by: Map = map, *, fetch_model: bool = True) -> Iterator[Checkpoint]:
    """Verify the checkpoint at `url` where it is, and fetch its small files, and its model if asked to."""

    def is_wanted(name: str) -> bool:
        return not (large := _LARGE.fullmatch(name)) or (fetch_model and large[1] == "model")

    manifest = _verify(url, check_by)
    with open_store(url).local("", is_wanted) as folder:
        yield Checkpoint(url, folder, manifest, check_by)


@contextlib.contextmanager
def open_newest(store: Store, check_by: Map = map) -> Iterator[Checkpoint | None]:
    """The newest whole checkpoint in a run's folder, with a warning for each newer one that is damaged.

    None if there are no checkpoints. If there are only damaged ones, starting afresh would be no resume.
    """
    with contextlib.ExitStack() as stack:
        found, faults = None, []
        for step in checkpoint_steps(store):
            try:
                url = f"{store.url}/{checkpoint_name(step)}"
                found = stack.enter_context(open_checkpoint(url, check_by, fetch_model=False))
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


def _verify(url: str, check_by: Map) -> Manifest:
    store = open_store(url)
    if (content := store.read(MANIFEST)) is None:
        raise DamagedError(f"{url} is not a whole checkpoint: it has no {MANIFEST}.")
    try:
        manifest = json.loads(content)
        if "checksum" in manifest and manifest.pop("checksum") != _checksum(manifest):
            raise DamagedError(f"{url} is damaged: {MANIFEST} is not as it was written.")
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"{url} has format {version}, and this crosstune reads {FORMAT_VERSION}. Upgrade it."
            )
        files = dict(manifest["files"].items())
        found = Manifest(**{key: manifest[key] for key in attrs.fields_dict(Manifest) if key in manifest})
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{url} is damaged: {MANIFEST} can't be read.") from error
    if fault := next(filter(None, check_by(partial(_fault, store, files), list(files))), None):
        raise DamagedError(f"{url} {fault}.")
    return found


def _fault(store: Store, files: Mapping[str, Any], name: str) -> str | None:
    try:
        with store.open(name) as file:
            return None if describe(file) == files[name] else f"is damaged: {name} is not as it was written"
    except FileNotFoundError:
        return f"is not a whole checkpoint: it has no {name}"


def _checksum(manifest: dict[str, Any]) -> str:
    """A digest of the content as it is read back, so that line ends and indentation don't matter."""
    return xxhash.xxh3_128_hexdigest(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode())
