"""The key of the token cache: a digest of plain values and of source code.

A wrong miss costs some seconds and a wrong hit trains on the wrong tokens. Any function may read a global, a
file or the clock, so code counts as known in two cases only: it is one of crosstune's functions, or its class
says what it depends on, with `fingerprint_parts`. Everything else is `Opaque`, and is never cached.
"""

import functools
import importlib.metadata
import json
import sys
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import xxhash

_LIBRARIES = ("jinja2", "numpy", "pyarrow", "tokenizers", "transformers")


class Opaque(Exception):
    """Something has no fingerprint. The message names it."""


def fingerprint(value: Any) -> str:
    try:
        text = json.dumps([_environment(), value], default=_describe)
    except (TypeError, ValueError, RecursionError, OSError) as error:
        raise Opaque(f"something that can't be read ({error})") from error
    return xxhash.xxh3_128_hexdigest(text.encode())


@functools.cache
def _environment() -> list[str]:
    """Part of every key. Our own source is in it, so that tokens from before a correction are never used."""
    return [sys.version, _source_digest("crosstune"), *map(importlib.metadata.version, _LIBRARIES)]


def _describe(value: Any) -> Any:
    """What stands for a value that is not JSON."""
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, MethodType):
        return _declared(value.__self__, value.__name__)
    if not isinstance(value, FunctionType | type):
        return _declared(value, "__call__")
    name = f"{value.__module__}.{value.__qualname__}"
    if not name.startswith("crosstune.") or "<" in name or hasattr(value, "__wrapped__"):
        raise Opaque(name)
    return {"code": name}


def _declared(owner: Any, method: str) -> dict[str, Any]:
    """What `owner` says that `method` depends on. A class that overrides the method must say so anew."""
    for cls in type(owner).__mro__:
        if "fingerprint_parts" in vars(cls):
            is_ours = cls.__module__.startswith("crosstune.")  # Its source is in `_environment` already.
            code = [cls.__module__, cls.__qualname__, method, is_ours or _source_digest(cls.__module__)]
            return {"code": code, "parts": owner.fingerprint_parts()}
        if method in vars(cls):
            break
    raise Opaque(f"{type(owner).__qualname__}.{method}".removesuffix(".__call__"))


def _source_digest(module: str) -> str:
    """A digest of the source of the module's whole package, or of its one file."""
    home = sys.modules.get(module.partition(".")[0])
    if folders := getattr(home, "__path__", None):
        paths = sorted(path for folder in folders for path in Path(folder).rglob("*.py"))
    elif file := getattr(home, "__file__", None):
        paths = [Path(file)]
    else:
        raise Opaque(f"code in {module}, which has no source file")
    return xxhash.xxh3_128_hexdigest(b"\0".join(path.read_bytes() for path in paths))
