"""Which of the files in a folder, or matched by a glob, are the data. Those left out are named."""

import functools
import logging
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import attrs

from crosstune.errors import UserError

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 20
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX|~\$)[^/]*")
_DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json|state\.json", re.IGNORECASE)
_RUN_MARK = b"# Written by crosstune."
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
# What a run writes in its folder. This matters where the folder holds the data too.
_WRITTEN_BY_A_RUN = re.compile(
    r"(checkpoint-\d+|original(-\d+)?|tensorboard|\.crosstune-[^/]*)(/.*)?"
    r"|run\.yaml|(metrics|eval_replies)\.jsonl|README\.md|(vocab|merges)\.txt"
    r"|\w+\.(jinja|model)|\w+\.original(-\d+)?\.\w+"
    r"|(data_summary|(\w+_)?config|tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|[\w-]+\.safetensors(\.index\.json)?"
)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}


def default_split(available: list[str], evaluation: bool) -> str | None:
    """The split to read when the entry names none."""
    wanted = ["validation", "test"] if evaluation else ["train"]
    return next((s for s in wanted if s in available), available[0] if len(available) == 1 else None)


@attrs.define
class Listing:
    """The files that `path` names. Each method narrows them."""

    path: str
    filesystem: Any
    root: str
    """The folder, or the last one before a glob's first wildcard. It ends with a slash."""
    names: list[str]
    """Relative to `root`."""

    def drop_outputs(self, output_dir: str | None) -> None:
        """Leave out `output_dir`, and the folders of other runs and models. A run must not read itself."""

        @functools.cache
        def is_output(folder: PurePosixPath) -> bool:
            return self._holds_outputs(f"{self.root}{folder}".removesuffix("/."), output_dir)

        def why(name: str) -> str | None:
            *below, root = PurePosixPath(name).parents
            if is_output(root) and (written := _WRITTEN_BY_A_RUN.fullmatch(name)):
                return written[1] or name
            return next((f"{folder}/" for folder in reversed(below) if is_output(folder)), None)

        self._drop(why, "what belongs to a run or a model", logging.INFO)
        if not self.names:
            raise UserError(f"{self.path} names only the files of a run or a model. Name each file to read.")

    def drop_housekeeping(self) -> None:
        def why(name: str) -> str | None:
            if hidden := _HIDDEN.search(name):
                return name[: hidden.end()]
            return name if _DESCRIPTION.fullmatch(PurePosixPath(name).name) else None

        self._drop(why, "hidden files and descriptions", logging.INFO)

    def drop_unreadable(self, has_reader: Callable[[str], bool]) -> None:
        self._drop(lambda name: None if has_reader(name) else name, "files of unknown types")

    def keep_split(self, split: str | None, evaluation: bool) -> None:
        """A folder that holds `train.jsonl` and `test.jsonl` must not be trained on whole."""
        if split is None:
            named = {each: files for each in _SPLIT_WORDS if (files := self._files_of(each))}
            if len(named) < 2 or not self._are_splits(named):
                held_out = [name for each, files in named.items() if each != "train" for name in files]
                if held_out and (len(named) > 1 or not evaluation):
                    logger.warning(
                        "%s: reading all its files, %s too. `split` or a glob can choose among them.",
                        *(self.path, _listed(held_out)),
                    )
                return
            split = default_split(list(named), evaluation) or "train"
        if not (chosen := set(self._files_of(split))):
            raise UserError(
                f"No file in {self.path} has the split {split!r} in its name. Set `split`, or use a glob."
            )
        what = f"some files, reading those for {split} (a glob reads all that it matches)"
        self._drop(lambda name: None if name in chosen else name, what)

    def _files_of(self, split: str) -> list[str]:
        words = _SPLIT_WORDS.get(split, {split.lower()})
        return [name for name in self.names if words.intersection(_words(name))]

    def _are_splits(self, named: dict[str, list[str]]) -> bool:
        """Whether the split words are meant so, as in `qa_test`, and are no accident, as in `blood_test`."""
        if len({name for files in named.values() for name in files}) == len(self.names):
            return True
        # Without its split word, a split's name is empty, or is the same as another split's.
        rests = [{_without(_SPLIT_WORDS[split], name) for name in files} for split, files in named.items()]
        everything = set[str]().union(*rests)
        return "" in everything or len(everything) < sum(map(len, rests))

    def _holds_outputs(self, folder: str, output_dir: str | None) -> bool:
        if folder == output_dir:
            return True
        names = [PurePosixPath(name).name for name in self.filesystem.ls(folder or "/", detail=False)]
        if "run.yaml" in names and self.filesystem.head(f"{folder}/run.yaml", len(_RUN_MARK)) == _RUN_MARK:
            return True
        return any(map(_WEIGHTS.fullmatch, names))

    def _drop(self, why: Callable[[str], str | None], what: str, level: int = logging.WARNING) -> None:
        """`why` gives None for a file to keep, and else the name under which to report it."""
        reasons = {name: why(name) for name in self.names}
        self.names = [name for name, reason in reasons.items() if reason is None]
        if dropped := list(dict.fromkeys(filter(None, reasons.values()))):
            logger.log(level, "%s: left out %s: %s.", self.path, what, _listed(dropped))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _without(words: set[str], name: str) -> str:
    """The part of a path that has one of `words`, less those, its extensions and its shard's number."""
    part = next(part for part in name.split("/") if words.intersection(_words(part)))
    stem = re.sub(r"\d+-of-\d+.*|\.\w+(\.(gz|bz2|xz))?$", "", part)
    return " ".join(word for word in _words(stem) if word not in words)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
