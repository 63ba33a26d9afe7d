"""A digest of values and of code, which changes whenever what they compute could.

A wrong miss costs a few seconds and a wrong hit trains on the wrong tokens, so whatever can't be seen
through is refused: a file, the clock, random numbers, the environment, a compiled library.
"""

import dis
import enum
import functools
import importlib.metadata
import inspect
import logging
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

# Code in these computes from its arguments alone, apart from `_IMPURE_NAMES`, so its version stands for it.
_PURE_PACKAGES = frozenset(
    {"crosstune", "numpy", "attr", "attrs", "xxhash", "builtins", "abc", "ast", "base64", "bisect"}
    | {"collections", "copy", "copyreg", "dataclasses", "decimal", "difflib", "enum", "fractions"}
    | {"functools", "hashlib", "heapq", "html", "itertools", "json", "logging", "math", "operator", "re"}
    | {"statistics", "string", "textwrap", "typing", "unicodedata", "warnings", "zlib"}
)
_IMPURE_NAMES = frozenset(
    {"open", "input", "eval", "exec", "globals", "__import__", "Registry"}
    | {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64"}
)
_LIBRARIES = ("jinja2", "numpy", "pyarrow", "tokenizers", "transformers")
# What attrs and dataclasses write for a class and can't alter its results.
_BOOKKEEPING = re.compile(
    r"__(dict|weakref|doc|module|annotations|slots|slotnames|repr|[gs]etstate|parameters|orig_bases|replace"
    r"|(attrs|dataclass)_(?!p(ost|re)_init)\w+)__|_abc_impl"
)
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
    types.MemberDescriptorType,
    np.ufunc,
)
_MOST_OBJECTS = 500_000


class Opaque(Exception):
    """Something has no fingerprint. The message names it."""


def fingerprint(value: Any) -> str:
    walk = _Walk()
    try:
        walk.add([_environment(), value])
    except RecursionError:
        raise Opaque("an object that is nested too deeply") from None
    return walk.digest.hexdigest()


@functools.cache
def _environment() -> list[str]:
    """What every fingerprint depends on. Our code is read, since a checkout changes under one version."""
    own = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".jinja"):
            own.update(path.read_bytes())
    return [sys.version, own.hexdigest(), *map(importlib.metadata.version, _LIBRARIES)]


class _Walk:
    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()
        # The objects are held, because a freed one's id is used again.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in (str, bytes, int, float, complex, bool) or value is None or value is Ellipsis:
            self._write(kind.__name__, value if kind in (str, bytes) else repr(value))
        elif kind is tuple:
            self._sequence("tuple", value)
        elif id(value) in self._seen:
            self._write("again", str(self._seen[id(value)][0]))
        elif len(self._seen) > _MOST_OBJECTS:
            raise Opaque("more objects than are worth reading")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._object(value)

    def _write(self, tag: str, data: str | bytes) -> None:
        raw = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        self.digest.update(f"{tag} {len(raw)} ".encode())
        self.digest.update(raw)

    def _sequence(self, tag: str, items: Any) -> None:
        self._write(tag, str(len(items)))
        for item in items:
            self.add(item)

    def _object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._sequence("list", value)
        elif kind in (dict, types.MappingProxyType):
            self._sequence("dict", value.items())
        elif kind in (set, frozenset):
            self._sequence("set", sorted(map(fingerprint, value)))
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._sequence("array", [str(value.dtype), value.shape, value.tobytes()])
        elif isinstance(value, re.Pattern):
            self._sequence("pattern", [value.pattern, value.flags])
        elif isinstance(value, enum.Enum):
            self._sequence("member", [kind.__qualname__, value.name, value.value])
        elif isinstance(value, logging.Logger):
            self._write("logger", "")
        elif isinstance(value, types.CodeType):
            code = [
                value.co_code,
                value.co_exceptiontable,
                value.co_consts,
                value.co_names,
                value.co_varnames,
            ]
            self._sequence("code", [*code, value.co_argcount, value.co_kwonlyargcount, value.co_flags])
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._method(value)
        elif isinstance(value, types.ModuleType):
            self._module(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, property):
            self._sequence("property", [value.fget, value.fset])
        elif isinstance(value, functools.cached_property):
            self.add(value.func)
        elif isinstance(value, staticmethod | classmethod) or kind is type(_environment):
            self._sequence(kind.__name__, [value.__wrapped__])
        elif isinstance(value, _NATIVE):
            self._native(value)
        elif hasattr(kind, "fingerprint_parts"):
            self._described(value, ["__call__"])
        else:
            self._instance(value)

    def _function(self, function: types.FunctionType) -> None:
        try:
            closure = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:
            raise Opaque(f"{function.__qualname__}, which uses a variable that is not set yet") from None
        # `functools.wraps` rewrites `__module__`, but the globals say where the code really is.
        home = function.__globals__.get("__name__", "")
        if _is_pure(home, function.__name__):
            self._sequence("library function", [home, function.__code__.co_qualname, closure])
            return
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), closure]
        self._sequence("function", parts)
        instructions = list(_instructions(function.__code__))
        for at, instruction in enumerate(instructions):
            name, operation = instruction.argval, instruction.opname
            if operation in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                self.add(function.__globals__[name])
            elif operation == "IMPORT_NAME":
                # An import that has not run yet can't be followed without running it.
                is_relative = instructions[at - 2].argval != 0
                if is_relative or not _is_pure(name):
                    raise Opaque(f"the import of {name or 'a module'} in {function.__qualname__}")
            elif instruction.opcode in dis.hasname and name in _IMPURE_NAMES:
                raise Opaque(f"`{name}` in {function.__qualname__}")

    def _method(self, method: types.MethodType) -> None:
        self.add(method.__func__)
        if hasattr(type(method.__self__), "fingerprint_parts"):
            self._described(method.__self__, _names(method.__func__))
        else:
            self.add(method.__self__)

    def _described(self, instance: Any, names: list[str]) -> None:
        """An object that says what of its state matters. Of its class, the code that `names` lead to."""
        classes = [cls for cls in type(instance).__mro__ if cls is not object]
        sources = [(cls.__qualname__, _source(cls)) for cls in classes]
        self._sequence("described", [instance.fingerprint_parts(), sources])
        for name in names:
            for member in [vars(cls)[name] for cls in classes if name in vars(cls)]:
                self.add(member)
                names += [other for other in _names(member) if other not in names]

    def _module(self, module: types.ModuleType) -> None:
        if _is_pure(module.__name__):
            self._write("library", module.__name__)
        else:
            members = {name: item for name, item in vars(module).items() if not name.startswith("__")}
            self._sequence("module", [members])

    def _class(self, cls: type) -> None:
        if _is_pure(cls.__module__, cls.__name__):
            self._write("library class", f"{cls.__module__}.{cls.__qualname__}")
        elif not cls.__flags__ & (1 << 9):  # Py_TPFLAGS_HEAPTYPE: without it, a class is compiled.
            raise Opaque(f"{cls.__module__}.{cls.__qualname__}")
        else:
            members = {name: item for name, item in vars(cls).items() if not _BOOKKEEPING.fullmatch(name)}
            self._sequence("class", [cls.__qualname__, cls.__bases__, members])

    def _native(self, value: Any) -> None:
        name = value.__name__
        owner = getattr(value, "__self__", getattr(value, "__objclass__", None))
        home = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
        if not (_is_pure(home, name) if home else owner is not None):
            raise Opaque(f"{home}.{name}")
        self._sequence("native", [home, name, None if isinstance(owner, types.ModuleType) else owner])

    def _instance(self, value: Any) -> None:
        self.add(type(value))
        try:
            recipe = value.__reduce_ex__(4)
        except Exception as error:  # Each class refuses in its own way.
            raise Opaque(f"an object of the class {type(value).__qualname__}") from error
        if isinstance(recipe, str):
            self._sequence("named", [recipe, getattr(value, "__wrapped__", None)])
        else:
            # `__getstate__` may leave out attributes that still decide what the object computes.
            parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
            self._sequence("instance", [*parts, getattr(value, "__dict__", None)])


def _is_pure(module: str, name: str = "") -> bool:
    """True if this module's code needs no reading and False if it does. Raises if reading can't tell."""
    parts = module.split(".")
    package = parts[0].lstrip("_")
    if package in _PURE_PACKAGES and name not in _IMPURE_NAMES and not _IMPURE_NAMES.intersection(parts):
        return True
    if package in _PURE_PACKAGES or parts[0] in sys.stdlib_module_names or package in _LIBRARIES:
        raise Opaque(f"{module}.{name}".rstrip("."))
    return False


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _names(member: Any) -> list[str]:
    """The attributes that a method or property may read, by name or through `getattr`."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    code = getattr(inspect.unwrap(function), "__code__", None)
    found = [i.argval for i in _instructions(code) if isinstance(i.argval, str)] if code else []
    return list(dict.fromkeys(found))


def _source(cls: type) -> bytes | None:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    try:
        return Path(path).read_bytes() if path else None
    except OSError:
        return None
