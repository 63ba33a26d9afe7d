"""Finds the files that a path, a folder, a glob or a URL names."""

import logging
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from crosstune.errors import UserError, did_you_mean
from crosstune.registry import Registry
from crosstune.sources.file import COMPRESSIONS, SourceFile

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w-]*|\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json|state\.json", re.IGNORECASE)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}


def file_format(path: str) -> str:
    """The extension that chooses the reader: `jsonl` for `a.JSONL.gz`."""
    name = PurePosixPath(path.partition("?")[0] if "://" in path else path).name
    extensions = name.lower().split(".")[1:]
    if extensions and extensions[-1] in COMPRESSIONS:
        extensions.pop()
    return extensions[-1] if extensions else ""


def is_hub_name(path: str) -> bool:
    """Whether `path` can only be meant as a dataset on the hub, and not as a file that is missing."""
    return (
        _HUB_NAME.fullmatch(path) is not None
        and not Registry.exists("source", file_format(path))
        and not Path(path.partition("/")[0]).exists()
    )


def looks_like_path(text: str) -> bool:
    """Whether a string in a list names data, as opposed to being a row of text."""
    if "\n" in text or len(text) > 1000:
        return False
    shaped = re.fullmatch(r"\S*[/*]\S*", text) and text.isascii()
    return bool(shaped) or Registry.exists("source", file_format(text)) or os.path.exists(text)  # noqa: PTH110


def default_split(available: list[str], evaluation: bool) -> str | None:
    """The split to read when the entry names none."""
    wanted = ["validation", "test"] if evaluation else ["train"]
    return next((s for s in wanted if s in available), available[0] if len(available) == 1 else None)


def find_files(path: str, format: str | None, split: str | None, evaluation: bool) -> list[SourceFile]:
    """The files that `path` names, in natural order: `part2` before `part10`."""
    import fsspec

    try:
        filesystem, root = fsspec.core.url_to_fs(path)
        on_web = "http" in filesystem.protocol
        if not on_web and filesystem.isdir(root):
            found = _in_folder(path, root, filesystem.find(root), format)
            found = _of_split(path, root, found, split, evaluation)
        elif split not in (None, "train"):
            raise UserError(f"{path} is not a folder or a hub name, so it has no `split: {split}`.")
        elif filesystem.isfile(root):
            return [_file(path, filesystem, root, format)]
        elif not on_web and re.search(r"[*?\[]", root):
            matches = filesystem.glob(root, detail=True)
            found = [name for name, info in matches.items() if info["type"] != "directory"]
            if not found:
                raise UserError(f"No file matches {path}.")
        elif on_web:
            raise UserError(f"There is no file at {path}, or its server can't be reached or refuses it.")
        else:
            raise UserError(f"There is no file or folder {path}.{near_files(path)}")
    except UserError:
        raise
    except (ImportError, ValueError, OSError) as error:
        raise UserError(f"Can't open {path}: {error}") from error
    found.sort(key=lambda name: [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", name)])
    return [_file(_shown(name, filesystem, path), filesystem, name, format) for name in found]


def near_files(path: str) -> str:
    """A sentence that suggests files beside the one that is missing."""
    try:
        names = [child.name for child in Path(path).parent.iterdir()]
    except OSError:
        return ""
    return did_you_mean(Path(path).name, names)


def _file(name: str, filesystem: Any, path: str, format: str | None) -> SourceFile:
    format = format or file_format(name)
    if not Registry.exists("source", format):
        known = Registry.list_implementations("source")
        kind = f"{format!r} files" if format else "a file with no extension"
        raise UserError(
            f"{name}: There is no reader for {kind}. "
            f"Save it as one of {', '.join(known)}; or, if it is one, write {{path: {name}, format: jsonl}}."
        )
    return SourceFile(name, filesystem, path, format)


def _shown(name: str, filesystem: Any, given: str) -> str:
    if "://" in given:
        return str(filesystem.unstrip_protocol(name))
    return name if Path(given).expanduser().is_absolute() else os.path.relpath(name)


def _in_folder(path: str, root: str, names: list[str], format: str | None) -> list[str]:
    visible = [name for name in names if not re.search(r"/(\.|__MACOSX|~\$)", name[len(root) :])]
    candidates = [name for name in visible if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    found = [name for name in candidates if format or Registry.exists("source", file_format(name))]
    if not found:
        known = ", ".join(Registry.list_implementations("source"))
        raise UserError(f"The folder {path} holds no data file ({known}).")
    if others := sorted(set(candidates) - set(found)):
        example = PurePosixPath(others[0]).name
        logger.warning("%s: left out %d files of unknown types, such as %s.", path, len(others), example)
    if not format and len(kinds := sorted(set(map(file_format, found)))) > 1:
        logger.warning("%s: reading all its %s files. A glob can choose.", path, " and ".join(kinds))
    return found


def _of_split(path: str, root: str, names: list[str], split: str | None, evaluation: bool) -> list[str]:
    """A folder that holds `train.jsonl` and `test.jsonl` must not be trained on whole."""
    words = {name: set(re.split(r"[\W_\d]+", name[len(root) :].lower())) for name in names}

    def files_of(split: str) -> list[str]:
        return [name for name in names if words[name] & _SPLIT_WORDS.get(split, {split.lower()})]

    if split is None:
        available = [name for name in _SPLIT_WORDS if files_of(name)]
        if len(available) < 2:
            if available and available != ["train"] and not evaluation:
                logger.warning("%s: training on all its files, those named for %s too.", path, available[0])
            return names
        split = default_split(available, evaluation) or "train"
        logger.warning("%s holds files for %s; reading those for %s.", path, " and ".join(available), split)
    if not (chosen := files_of(split)):
        raise UserError(f"No file in {path} has the split {split!r} in its name. Set `split`, or use a glob.")
    return chosen
