"""Reads the other tools' files with the parsers that they use."""

import json
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from crosstune import UserError

_MOST_BYTES = 2**20


def read_mapping(path: Path) -> dict[str, Any]:
    """JSON, or YAML 1.1, in which `no` is false and a repeated key has its last value."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
    if len(raw) > _MOST_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it is no recipe. Give the file that describes the run.")
    try:
        values = json.loads(raw) if path.suffix.lower() == ".json" else yaml.safe_load(raw)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} can't be read: {error}.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must be a mapping, with lines such as `key: value`.")
    return values
