"""Reads a config from YAML, TOML or JSON, and writes one as YAML."""

import io
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from crosstune.errors import UserError

PYTHON_ONLY = "python_only"
"""The key of a mapping that stands, in a written config, for an object that no file can name."""


def read_config(path: str | Path) -> dict[str, Any]:
    text = _read_text(str(path))
    parsers: dict[str, Any] = {".toml": tomllib.loads, ".json": _parse_json}
    try:
        values = parsers.get(Path(path).suffix.lower(), parse_yaml)(text)
    except (YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"The config {path} can't be read: {error}") from error
    if not isinstance(values, dict | None):
        raise UserError(f"The config {path} must be a mapping, with lines such as `model: NAME`.")
    keys = [str(key).replace("-", "_") for key in values or {}]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"The config {path} gives `{repeated[0]}` twice, once with hyphens. Keep one.")
    return dict(zip(keys, (values or {}).values(), strict=True))


def parse_yaml(text: str) -> Any:
    """YAML 1.2, in which `2e-5` is a number and `no` is text."""
    return YAML(typ="safe", pure=True).load(text)


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.width = False, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(values), stream := io.StringIO())
    return stream.getvalue()


def plain(value: Any) -> Any:
    """`value` as JSON, with a marker in place of each object that exists only in Python."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if attrs.has(type(value)) and not callable(value):
        return plain(attrs.asdict(value, recurse=False))
    return python_only(value)


def python_only(value: Any) -> dict[str, str]:
    return {PYTHON_ONLY: getattr(value, "__qualname__", None) or type(value).__qualname__}


def refuse_python_only(values: Mapping[str, Any]) -> None:
    def marked(value: Any) -> bool:
        if isinstance(value, Mapping):
            return PYTHON_ONLY in value or any(map(marked, value.values()))
        return isinstance(value, list) and any(map(marked, value[:100]))

    if keys := [key for key, value in values.items() if marked(value)]:
        raise UserError(
            f"This config is of a run whose {', '.join(f'`{key}`' for key in keys)} existed only in Python, "
            "so the file can't repeat it. Run the program again, or give those keys new values."
        )


def _read_text(path: str) -> str:
    try:
        if "://" in path:
            import fsspec

            with fsspec.open(path) as file:
                raw: bytes = file.read()
        else:
            raw = Path(path).read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"The config {path} does not exist. Give a YAML, TOML or JSON file.") from None
    except OSError as error:
        raise UserError(f"The config {path} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(
            f"The config {path} is not UTF-8 (at byte {error.start}). Save it as UTF-8."
        ) from error


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {repeated[0]!r} is given twice")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=unique)
