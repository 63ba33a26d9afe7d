"""Registry entries named in a config, with their options: `dedupe` or `{name: dedupe, column: text}`."""

import inspect
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from crosstune.config.schema import call_with_options
from crosstune.errors import UserError, did_you_mean
from crosstune.registry import Registry
from crosstune.registry.discovery import import_named


def component_name(category: str, spec: Any) -> str | None:
    """The registered name in a config entry, or None if the entry is an object."""
    if isinstance(spec, Mapping):
        if "name" not in spec:
            raise UserError(f"The {category} {dict(spec)} needs a `name`.")
        return str(spec["name"])
    return spec if isinstance(spec, str) else None


def build_component(
    category: str, spec: Any, backend: str | None = None, *, offered: Mapping[str, Any] | None = None
) -> Any:
    """The callable that `spec` names.

    A registered class is built with the entry's options. A registered function is used as it is, and so
    is a callable given in place of a name. A class also gets those of `offered` that it has a parameter for.
    """
    if (name := component_name(category, spec)) is None:
        if not callable(spec):
            raise UserError(f"A {category} is a name or a mapping with `name` and options, not {spec!r}.")
        return spec
    given = {key: value for key, value in spec.items() if key != "name"} if isinstance(spec, Mapping) else {}
    target = Registry.get_or_raise(category, name, backend=backend)
    if inspect.isclass(target):
        wanted = {k: v for k, v in (offered or {}).items() if k in inspect.signature(target).parameters}
        return call_with_options(target, {**wanted, **given}, f"{category} {name!r}")
    if given:
        raise UserError(f"The {category} {name!r} takes no options, but got {', '.join(given)}.")
    return target


def import_object(name: str) -> Any:
    """What `file.py:attribute` or `module:attribute` names."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UserError(f"{name!r} must be written as `file.py:name` or `module:name`.")
    if source.endswith(".py") and not Path(source := str(Path(source).expanduser())).is_file():
        raise UserError(f"The file {source} does not exist.")
    try:
        module = import_named(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"{source} failed to load: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UserError(f"{source} has no {attribute!r}.{did_you_mean(attribute, vars(module))}") from None
