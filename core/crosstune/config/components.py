"""Registry entries named in a config, with their options: `dedupe` or `{name: dedupe, column: text}`."""

import inspect
from collections.abc import Mapping
from typing import Any

from crosstune.config.schema import call_with_options
from crosstune.errors import UserError
from crosstune.registry import Registry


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
