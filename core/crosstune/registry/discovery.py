"""Finds plugins. The built-ins and the backends arrive the same way as anyone else's package."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Container, Iterable
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

import attrs
import pluggy

from crosstune.errors import UserError
from crosstune.registry import hooks
from crosstune.registry.entries import Entry, table

OWN_DISTRIBUTION = "crosstune"
SHORTHAND_GROUPS = {f"crosstune.{c}s": c for c in ("trainer", "transform", "packer", "collator", "backend")}
COMMAND_GROUP = "crosstune.commands"
"""Its entry points are modules, as those of the group `crosstune` are, or else `name = "module:function"`."""


@attrs.frozen
class Failure:
    """A plugin that could not be loaded. None of its registrations are kept."""

    distribution: str
    plugin: str
    error: str

    def __str__(self) -> str:
        return f"{self.distribution} ({self.plugin}) failed to load: {self.error}"


@attrs.define(eq=False)
class Plugins:
    """The plugins of this process."""

    registry: type
    """What their `register` hooks are given."""
    installed: dict[ModuleType, str] = attrs.field(factory=dict)
    """The module of each installed plugin, with its distribution."""
    failures: list[Failure] = attrs.field(factory=list)
    _seen: set[tuple[str, EntryPoint]] = attrs.field(factory=set)
    _named: set[ModuleType] = attrs.field(factory=set)

    def discover(self, *, only: Container[str] | None = None) -> None:
        """Load the installed plugins that have not been loaded yet: all, or `only` these distributions'."""
        unwanted = left_out()
        for distribution, point in _entry_points():
            is_wanted = distribution not in unwanted and (only is None or distribution in only)
            if not is_wanted or (distribution, point) in self._seen:
                continue
            self._seen.add((distribution, point))
            try:
                self._load_entry_point(distribution, point)
            except (Exception, SystemExit) as error:
                self.failures.append(Failure(distribution, point.value, f"{type(error).__name__}: {error}"))

    def load_named(self, names: Iterable[str]) -> list[ModuleType]:
        """Load the files and modules of the config key `plugins`. One that fails is an error."""
        self.discover()
        modules = []
        for name in names:
            if name.endswith(".py") and not Path(name).is_file():
                raise UserError(f"The plugin file {name} does not exist. Check `plugins`.")
            try:
                module = self._load(name, partial(import_named, name))
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}"
                raise UserError(f"The plugin {name} failed to load: {cause}") from error
            self._named.add(module)
            modules.append(module)
        return modules

    def why_missing(self) -> list[str]:
        """Where a name that isn't registered may be."""
        self.discover()
        hints = [f"It may be in a broken plugin: {failure}" for failure in self.failures]
        if unwanted := left_out():
            hints.append(f"CROSSTUNE_PLUGINS leaves out {', '.join(unwanted)}.")
        return hints

    def _load_entry_point(self, distribution: str, point: EntryPoint) -> None:
        if entry := _shorthand(point):
            with table.loading(distribution):
                table.add(entry)
            return
        self.installed[self._load(distribution, point.load)] = distribution
        # The decorators of a package that the user imported first ran before its distribution was known.
        package = point.module.partition(".")[0]
        for key, entry in table.entries.items():
            if entry.distribution is None and re.split("[.:]", entry.reference)[0] == package:
                table.entries[key] = attrs.evolve(entry, distribution=distribution)

    def _load(self, distribution: str, importer: Callable[[], ModuleType]) -> ModuleType:
        with table.loading(distribution):
            module = importer()
            if module not in self.installed and module not in self._named:
                manager = pluggy.PluginManager("crosstune")
                manager.add_hookspecs(hooks)
                manager.register(module)
                manager.check_pending()
                manager.hook.register(registry=self.registry)
        return module


def import_named(name: str) -> ModuleType:
    """Import a `.py` file, or a module."""
    return _import_file(Path(name)) if name.endswith(".py") else _import(name)


def with_commands() -> set[str]:
    """The distributions that add commands to the `crosstune` program."""
    return {OWN_DISTRIBUTION, *(name for name, point in _entry_points() if point.group == COMMAND_GROUP)}


def left_out() -> list[str]:
    """The distributions with plugins that `CROSSTUNE_PLUGINS`, if it is set, doesn't list."""
    if (allowed := os.environ.get("CROSSTUNE_PLUGINS")) is None:
        return []
    chosen = {OWN_DISTRIBUTION, *map(_normalise, allowed.split(","))}
    return sorted({name for name, _ in _entry_points() if _normalise(name) not in chosen})


def _shorthand(point: EntryPoint) -> Entry | None:
    """The entry of an entry point that names one object, and so needs no import yet."""
    if category := SHORTHAND_GROUPS.get(point.group):
        name, _, backend = point.name.partition(".")
        return Entry(category, name, backend or None, point.value)
    if point.group == COMMAND_GROUP and point.attr:
        summary = point.dist.metadata.json.get("summary", "") if point.dist else ""
        return Entry("command", point.name, None, point.value, {"help": summary})
    return None


@cache
def _entry_points() -> list[tuple[str, EntryPoint]]:
    everything, groups = entry_points(), ("crosstune", *SHORTHAND_GROUPS, COMMAND_GROUP)
    points = [point for group in groups for point in everything.select(group=group)]
    named = [(point.dist.name if point.dist else point.module, point) for point in points]
    return sorted(named, key=lambda pair: (pair[0] != OWN_DISTRIBUTION, pair[0]))


def _import(name: str) -> ModuleType:
    """Import a module, from the working directory too, as `python -m` would."""
    sys.path.append(here := str(Path.cwd()))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(here)


def _import_file(path: Path) -> ModuleType:
    """Import a file once, or the installed module that is a copy of it."""
    path, source = path.resolve(), path.read_bytes()
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and file.endswith(os.sep + path.name) and _holds(file, source):
            return module
    name = path.parent.name if path.stem == "__init__" else path.stem
    if name in sys.modules:
        taken = sys.modules[name].__spec__
    else:
        taken = importlib.util.find_spec(name) if name.isidentifier() else None
    if taken and taken.origin and _holds(taken.origin, source):
        return importlib.import_module(name)
    if taken or name in sys.modules or not name.isidentifier():
        name = "crosstune_plugin" + re.sub(r"\W", "_", str(path.with_suffix("")))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _holds(file: str, source: bytes) -> bool:
    return Path(file).is_file() and Path(file).read_bytes() == source


def _normalise(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution.strip()).lower()
