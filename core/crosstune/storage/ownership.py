"""Which files in an output folder are crosstune's to replace, and copies of those that are also inputs."""

import filecmp
import itertools
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from crosstune.errors import UserError
from crosstune.storage.card import CARD, CARD_MARK
from crosstune.storage.disk import DiskStore
from crosstune.storage.store import Store

RUN_FILE, METRICS_FILE, DATA_FILE = "run.yaml", "metrics.jsonl", "data_summary.json"
REPLIES_FILE = "eval_replies.jsonl"
RECORDS = (RUN_FILE, METRICS_FILE, DATA_FILE, REPLIES_FILE)
RUN_MARK = "# Written by crosstune."

OLD_MODEL, OLD_CHECKPOINTS, KEPT = "crosstune-old-model", "crosstune-old-checkpoints", "crosstune-kept"
"""Folders for the files that a new run moves aside. It deletes the first two once it has saved its own."""

_WEIGHTS = re.compile(r"(adapter_)?model(-\d+(-of-\d+)?)?\.safetensors(\.index\.json)?")
_MODEL_FILES = {"config.json", "generation_config.json", "adapter_config.json", "base_config.json"}
_MODEL_FILES |= {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
_MODEL_FILES |= {"chat_template.jinja", "chat_template.json", "additional_chat_templates", "tokenizer.model"}
_MODEL_FILES |= {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}


def is_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def is_model_file(name: str) -> bool:
    return name in _MODEL_FILES or is_weights(name)


def holds_a_run(store: Store) -> bool:
    return (store.read(RUN_FILE) or b"").startswith(RUN_MARK.encode())


def replaceable_model(store: Store) -> list[str]:
    """The files at the top that a new model makes stale, weights first. Of a stranger's, only the weights."""
    names, has_card = store.names(), CARD_MARK.encode() in (store.read(CARD) or b"")
    stale = list(filter(is_weights, names))
    if has_card or (stale and holds_a_run(store)):
        stale += [name for name in names if name in _MODEL_FILES]
    return [*stale, CARD] if has_card else stale


def set_aside(store: Store, names: Iterable[str], kind: str) -> str:
    """Move files into a new folder, with a copy of the record of the run that made them. Gives its URL."""
    taken = store.names()
    folder = next(kind + suffix for suffix in _suffixes() if kind + suffix not in taken)
    for name in names:
        store.move(name, folder)
    for name in (RUN_FILE, METRICS_FILE, REPLIES_FILE):
        if content := store.read(name):
            store.write(f"{folder}/{name}", content)
    return f"{store.url}/{folder}"


def discard(store: Store, *kinds: str) -> None:
    for name in store.names():
        if any(re.fullmatch(rf"{kind}(-\d+)?", name) for kind in kinds):
            store.remove(name)


def check_base_survives(store: Store, base: str | None) -> None:
    """An adapter replaces the model in its folder, so that can't be the model which it needs."""
    if base and isinstance(store, DiskStore) and Path(base).resolve() == store.root.resolve():
        raise UserError(
            f"{store.url} holds the adapter's base model, which would be lost. Save it elsewhere."
        )


def publish_model(store: Store, staged: Path) -> None:
    """Put a staged model at the top of `store`, and remove what would be loaded in its place."""
    new, stale = {path.name for path in staged.iterdir()}, replaceable_model(store)
    for name in new.intersection(store.names()):
        # The user's own README, or a vocab.txt that tokenizer.json makes needless, stays as it is.
        if not is_model_file(name) and CARD_MARK.encode() not in (store.read(name) or b""):
            (staged / name).unlink()
    store.publish_files(staged)
    for name in stale:
        if name not in new:
            store.remove(name)


def back_up(path: Path, output_dir: Path) -> Path | None:
    """If writing `output_dir` would replace the input `path`, copy it and return the copy.

    A copy is never overwritten: one with the same content is used again, and otherwise a new name is.
    """
    if not path.exists() or not output_dir.is_dir():
        return None
    if path.is_dir():
        if not path.samefile(output_dir) or not any(is_model_file(file.name) for file in path.iterdir()):
            return None
        files = [f for f in path.iterdir() if is_model_file(f.name) or f.name == "vocab.txt"]
        return _copy(files, (path / f"original{suffix}" for suffix in _suffixes()), as_folder=True)
    is_replaced = is_model_file(path.name) or path.name in RECORDS
    if not (is_replaced and path.parent.samefile(output_dir)):
        return None
    names = (path.with_stem(f"{path.stem}.original{suffix}") for suffix in _suffixes())
    return _copy([path], names, as_folder=False)


def _suffixes() -> Iterable[str]:
    return itertools.chain([""], (f"-{number}" for number in itertools.count(2)))


def _copy(files: list[Path], names: Iterable[Path], *, as_folder: bool) -> Path:
    for name in names:
        copies = [name / file.name if as_folder else name for file in files]
        if not name.exists():
            copies[0].parent.mkdir(exist_ok=True)
            for file, copy in zip(files, copies, strict=True):
                (shutil.copytree if file.is_dir() else shutil.copyfile)(file, copy)
            break
        pairs = [(file, copy) for file, copy in zip(files, copies, strict=True) if file.is_file()]
        if all(copy.is_file() and filecmp.cmp(file, copy, shallow=False) for file, copy in pairs):
            break
    return name
