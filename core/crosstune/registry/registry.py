"""Trainers, transforms, packers, collators, backends, kernels and commands, found by name."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from crosstune.console import show_messages
from crosstune.errors import RegistryError, did_you_mean
from crosstune.registry.discovery import OWN_DISTRIBUTION, Plugins
from crosstune.registry.entries import Entry, table

logger = logging.getLogger(__name__)

T = TypeVar("T")
Names = str | Iterable[str] | None
Metadata = Mapping[str, Any] | None


class Registry:
    """Entries keyed by category, name and backend.

    A lookup for a backend prefers that backend's entry and falls back to the neutral one. Categories are
    free strings. An entry that `yields` is used only where nobody else has registered its name.
    """

    @classmethod
    def register(
        cls,
        category: str,
        names: Names = None,
        metadata: Metadata = None,
        overwrite: bool = False,
        *,
        backend: str | None = None,
        yields: bool = False,
    ) -> Callable[[T], T]:
        """A decorator that registers its object under `names`, or under its own name in lower case."""
        return lambda impl: cls.do_register(
            category, impl, names, metadata, overwrite, backend=backend, yields=yields
        )

    register_as = register

    @classmethod
    def do_register(
        cls,
        category: str,
        impl: T,
        names: Names = None,
        metadata: Metadata = None,
        overwrite: bool = False,
        *,
        backend: str | None = None,
        yields: bool = False,
    ) -> T:
        """Register an object, or a `"module:attr"` reference that is imported on first use."""
        # Other plugins wait for the first lookup: one of them may be the module now being imported.
        plugins.discover(only=[OWN_DISTRIBUTION])
        if names is None:
            own_name = impl.rpartition(":")[2] if isinstance(impl, str) else getattr(impl, "__name__", "")
            names = own_name.lower()
        for name in [names] if isinstance(names, str) else names:
            if not name:
                raise RegistryError(f"{impl!r} has no name of its own. Pass `names`.")
            details = dict(metadata or {})
            table.add(Entry(category, name, backend, impl, details, overwrites=overwrite, yields=yields))
        return impl

    @classmethod
    def unregister(cls, category: str, name: str, *, backend: str | None = None) -> None:
        """Remove exactly this entry."""
        plugins.discover()
        for yields in (False, True):
            if table.entries.pop((category, name, backend, yields), None):
                return
        raise _unknown(category, name, backend)

    @classmethod
    def get(cls, category: str, name: str, default: Any = None, *, backend: str | None = None) -> Any:
        """The registered object, or `default` if there is none. A broken entry raises."""
        entry = find(category, name, backend)
        return default if entry is None else use(entry)

    @classmethod
    def get_or_raise(cls, category: str, name: str, *, backend: str | None = None) -> Any:
        """The registered object, or a `RegistryError` that lists what there is."""
        if (entry := find(category, name, backend)) is None:
            raise _unknown(category, name, backend)
        return use(entry)

    @classmethod
    def create(
        cls, category: str, name: str, /, *args: Any, backend: str | None = None, **kwargs: Any
    ) -> Any:
        """Call the registered object with these arguments."""
        return cls.get_or_raise(category, name, backend=backend)(*args, **kwargs)

    @classmethod
    def exists(cls, category: str, name: str, *, backend: str | None = None) -> bool:
        return find(category, name, backend) is not None

    @classmethod
    def get_metadata(cls, category: str, name: str, *, backend: str | None = None) -> dict[str, Any] | None:
        entry = find(category, name, backend)
        return None if entry is None else dict(entry.metadata)

    @classmethod
    def list_categories(cls) -> list[str]:
        return sorted({entry.category for entry in all_entries()})

    @classmethod
    def list_implementations(cls, category: str, *, backend: str | None = None) -> list[str]:
        """The names in a category: those that `backend` can use, or all of them."""
        entries = [entry for entry in all_entries() if entry.category == category]
        return sorted({e.name for e in entries if backend is None or e.backend in (None, backend)})


plugins = Plugins(Registry)


def all_entries() -> list[Entry]:
    """Every entry that a lookup can give."""
    plugins.discover()
    usable = [e for e in table.entries.values() if table.find(e.category, e.name, e.backend) is e]
    return sorted(usable, key=lambda e: (e.category, e.name, e.backend or ""))


def find(category: str, name: str, backend: str | None) -> Entry | None:
    plugins.discover()
    return table.find(category, name, backend)


def use(entry: Entry) -> Any:
    """The entry's object. The first time, a notice says if its name also stands for something else."""
    if (notice := _other_meaning(entry)) and notice not in table.notices:
        table.notices.add(notice)
        show_messages()
        logger.info("%s", notice)
    return entry.load()


def _other_meaning(entry: Entry) -> str | None:
    subject = f"The {entry.category} {entry.name!r} is that of"
    for other in table.named(entry.category, entry.name):
        if entry.yields and not other.yields and other.backend:
            return f"{subject} {entry.distribution} here, but that of {other.origin} on {other.backend}."
        if other.yields and (other, entry) in table.yielded():
            return f"{subject} {entry.origin}, so the one in {other.distribution} is not used."
    return None


_IN_PLUGINS = {("trainer", "tag"): "crosstune-tag", ("predictor", "tags"): "crosstune-tag"}


def _unknown(category: str, name: str, backend: str | None) -> RegistryError:
    if others := [e.backend for e in all_entries() if e.key[:2] == (category, name) and e.backend]:
        return RegistryError(
            f"The {category} {name!r} is registered only for the backend {' and '.join(others)}. "
            f"Use `--backend {others[0]}`."
        )
    known = Registry.list_implementations(category, backend=backend)
    message = f"Unknown {category} {name!r}.{did_you_mean(name, known)} Known: {', '.join(known) or 'none'}."
    if plugin := _IN_PLUGINS.get((category, name)):
        message = f"The {category} {name!r} comes with a plugin: pip install ./plugins/{plugin}"
    return RegistryError("\n".join([message, *plugins.why_missing()]))
