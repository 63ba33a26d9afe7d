"""Reads a config from YAML, TOML or JSON, and writes one as YAML.

What is read has JSON's kinds of value only, so that `run.yaml` and a checkpoint can record it as it is.
"""

import datetime
import io
import json
import os
import sys
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import attrs
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import SafeRepresenter

from crosstune.decoding import decode_text
from crosstune.errors import UserError

PYTHON_ONLY = "python_only"
"""The key of a mapping that stands, in a written config, for an object that no file can name."""

_LOST_VALUES = [{PYTHON_ONLY: kind} for kind in ("date", "datetime", "time", "set")]
"""Markers that crosstune 0.1.0 wrote for values which had come from a file."""

_MOST_BYTES = 2**24
_MOST_BYTES_BY_ANOTHER_NAME = 2**20
"""Without a config's extension a large file is data, on which the YAML parser would take many seconds."""
_MOST_LEVELS = 50
_MOST_REPEATED = 1_000_000
"""Values and characters that YAML's aliases may add to those that are written out."""

_Scalar = str | int | float | None


class _Representer(SafeRepresenter):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> ScalarNode:
        """Only double quotes keep every character: single ones turn U+0085 into a space."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def read_config(path: str | Path) -> dict[str, Any]:
    text = _read_text(str(path))
    parsers: dict[str, Any] = {".toml": _parse_toml, ".json": _parse_json}
    try:
        values = parsers.get(Path(path).suffix.lower(), parse_yaml)(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"The config {path} can't be read: {error}{_likely_cause(text)}") from error
    if not isinstance(values, dict | None):
        raise UserError(f"The config {path} must be a mapping, with lines such as `model: NAME`.")
    keys = [str(key).replace("-", "_") for key in values or {}]
    if repeated := _repeated(keys):
        raise UserError(f"The config {path} gives `{repeated[0]}` twice, once with hyphens. Keep one.")
    return dict(zip(keys, (values or {}).values(), strict=True))


def parse_yaml(text: str) -> Any:
    """YAML 1.2, in which `2e-5` is a number, and `no` and `2026-03-01` are text."""
    yaml = YAML(typ="safe", pure=True)
    if (root := yaml.compose(text)) is None:
        return None
    # Before anything is built: a merge (`<<`) copies what it names.
    _check_aliases(root, most=len(text) + _MOST_REPEATED)
    return _recordable(yaml.constructor.construct_document(root))


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = False, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(values), stream := io.StringIO())
    return stream.getvalue()


def plain(value: Any) -> Any:
    """`value` as a file would give it, with a marker in place of each object that exists only in Python."""
    if isinstance(value, _Scalar):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if isinstance(value, Mapping):
        return {_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if attrs.has(type(value)) and not callable(value):
        return plain(attrs.asdict(value, recurse=False))
    return python_only(value)


def python_only(value: Any) -> dict[str, str]:
    return {PYTHON_ONLY: getattr(value, "__qualname__", None) or type(value).__qualname__}


def same_setting(recorded: Any, value: Any) -> bool:
    """Whether a `plain` value is the one that a checkpoint recorded, in JSON, whose keys are all text."""
    if recorded in _LOST_VALUES:
        return True
    if isinstance(recorded, dict) and isinstance(value, dict):
        old, new = (json.loads(json.dumps(each)) for each in (recorded, value))
        return old.keys() == new.keys() and all(same_setting(old[key], new[key]) for key in old)
    if isinstance(recorded, list) and isinstance(value, list):
        return len(recorded) == len(value) and all(map(same_setting, recorded, value))
    if isinstance(recorded, str) and isinstance(value, str) and ".py:" in value:
        return Path(recorded).name == Path(value).name  # The file of a `file.py:function` may move.
    return recorded == value or repr(recorded) == repr(value)  # NaN equals nothing.


def refuse_python_only(values: Mapping[str, Any]) -> None:
    def markers(value: Any) -> list[Any]:
        if isinstance(value, Mapping) and PYTHON_ONLY in value:
            return [value]
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
        return [marker for item in items for marker in markers(item)]

    marked = {key: found for key, value in values.items() if (found := markers(value))}
    for key, found in marked.items():
        if all(marker in _LOST_VALUES for marker in found):
            kind = found[0][PYTHON_ONLY]
            raise UserError(
                f"`{key}` had a {kind} that this file did not record. Write the run's {kind} in place of "
                f"`{PYTHON_ONLY}: {kind}`, or give `--{key.replace('_', '-')}` again."
            )
    if marked:
        raise UserError(
            f"This config is of a run whose {', '.join(f'`{key}`' for key in marked)} existed only in "
            "Python, so the file can't repeat it. Run the program again, or give those keys new values."
        )


def _key(key: Any) -> _Scalar:
    """A number stays one, as `id2label` and a template's look-ups need."""
    return key if type(key) in (int, float, bool) else str(key)


def _check_aliases(root: Node, most: int) -> None:
    unfinished = set()

    @cache
    def size(node: Node) -> int:
        if isinstance(node, ScalarNode):
            return 1 + len(node.value)
        where = f"the value on line {node.start_mark.line + 1}"
        if node in unfinished:
            raise ValueError(f"{where} holds an alias of itself. Remove that alias.")
        unfinished.add(node)
        children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
        if (total := 1 + sum(map(size, children))) > most:
            raise ValueError(f"aliases expand {where} to over {most:,} characters. Repeat less.")
        return total

    size(root)


def _recordable(value: Any, level: int = 0) -> Any:
    """A parser's result with dates as text and sets as lists."""
    if level > _MOST_LEVELS:
        raise ValueError(f"lists and mappings are nested more than {_MOST_LEVELS} deep.")
    if isinstance(value, bytes):
        raise ValueError("a value is binary. Write it as text.")
    if isinstance(value, dict):
        return {_key(key): _recordable(item, level + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        items = sorted(value, key=str) if isinstance(value, set) else value
        return [_recordable(item, level + 1) for item in items]
    return plain(value)


def _likely_cause(text: str) -> str:
    """What comes along when a config is pasted from a page, and a parser's message doesn't name."""
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith("```"):
            return f"\nLine {number} is a Markdown fence. Remove it."
        if "\xa0" in line:
            return f"\nLine {number} has a no-break space (U+00A0). Replace it with a plain one."
    return ""


def _read_text(path: str) -> str:
    is_named = Path(path.partition("?")[0]).suffix.lower() in (".yaml", ".yml", ".toml", ".json")
    most = _MOST_BYTES if is_named else _MOST_BYTES_BY_ANOTHER_NAME
    try:
        with _open(path) as file:
            raw = file.read(most + 1)
    except FileNotFoundError:
        raise UserError(f"The config {path} does not exist. Give a YAML, TOML or JSON file.") from None
    except OSError as error:
        raise UserError(f"The config {path} can't be read: {error.strerror}.") from error
    if len(raw) > most:
        raise UserError(f"{path} is over {most >> 20} MiB, so it is no config. Data goes in `--dataset`.")
    return decode_text(raw, f"The config {path}")


def _open(path: str) -> Any:
    if "://" in path:
        import fsspec

        return fsspec.open(path)
    return Path(path).open("rb")


def _parse_toml(text: str) -> Any:
    return _recordable(tomllib.loads(text))


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := _repeated(key for key, _ in pairs):
            raise ValueError(f"the key {repeated[0]!r} is given twice")
        return dict(pairs)

    return _recordable(json.loads(text, object_pairs_hook=unique))


def _repeated(keys: Iterable[str]) -> list[str]:
    return [key for key, count in Counter(keys).items() if count > 1]
