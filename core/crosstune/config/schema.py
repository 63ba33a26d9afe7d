"""Config classes: frozen attrs records that check their keys and values however they are built."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_type_hints

import attrs

from crosstune.config.mistakes import Mistakes
from crosstune.config.typos import did_you_mean_key, refuse_unknown
from crosstune.config.values import convert
from crosstune.errors import UserError

T = TypeVar("T")


@attrs.frozen
class _Range:
    """A validator that needs no instance, so it can run although other keys are wrong."""

    at_least: float | None
    above: float | None
    below: float | None

    def __call__(self, _: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        if not isinstance(value, int | float):
            return
        if self.at_least is not None and value < self.at_least:
            raise UserError(f"`{field.name}` must be at least {self.at_least}, not {value}.")
        if self.above is not None and value <= self.above:
            raise UserError(f"`{field.name}` must be above {self.above}, not {value}.")
        if self.below is not None and value >= self.below:
            raise UserError(f"`{field.name}` must be below {self.below}, not {value}.")


def option(
    *,
    default: Any,
    help: str,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    alters_run: bool = True,
    yields: bool = False,
) -> Any:
    """Declare a config key, with its line in `--help` and the range of a number.

    A key with `alters_run=False` cannot change what is learned, so it may differ when a run resumes.
    `yields` marks a key that crosstune added after a release, so a plugin may have it too: see `own_value`.
    """
    metadata = {"help": help, "alters_run": alters_run, "yields": yields}
    return attrs.field(default=default, validator=_Range(at_least, above, below), metadata=metadata)


class _Checked(type):
    """Checks keywords before `__init__`, which attrs writes anew for every subclass."""

    def __call__(cls: Any, *output_dir: Any, **given: Any) -> Any:
        if output_dir:  # As in `TrainingArguments("out")`.
            if len(output_dir) > 1 or "output_dir" in given:
                raise TypeError(f"{cls.__name__} takes keywords, and only `output_dir` by position.")
            given["output_dir"] = output_dir[0]
        return type.__call__(cls, **_checked(cls, given))


def _checked(cls: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` under the class's keys and in their types, or one error for all that is wrong with it."""
    fields, types, mistakes = attrs.fields_dict(cls), key_types(cls), Mistakes()
    translated = None
    with mistakes.noting():
        translated = cls._translated(given)
    if translated is None:  # The class's own keys can still be checked.
        with mistakes.noting():
            translated = cls._translated({key: value for key, value in given.items() if key in fields})
    values = dict(translated or {})
    with mistakes.noting():
        refuse_unknown([key for key in values if key not in fields], fields)
    for key, field in fields.items():
        if key in values:
            with mistakes.noting():
                values[key] = convert(key, values[key], types[key])
                if isinstance(field.validator, _Range):
                    field.validator(None, field, values[key])
        elif field.default is attrs.NOTHING and key not in given:
            mistakes.add(f"The config key `{key}` is required.")
    mistakes.refuse()
    return values


class Options(metaclass=_Checked):
    """The base of every group of config keys. A trainer's config class inherits all its groups."""

    __attrs_attrs__: ClassVar[Any]

    @classmethod
    def _translated(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`given` under this class's own keys, for a subclass that accepts others too."""
        return given


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option,))
def options(cls: type[T]) -> type[T]:
    """Make a subclass of `Options` a frozen, keyword-only attrs class that can be mixed with others."""
    return attrs.frozen(kw_only=True, slots=False)(cls)


def changed(config: T, /, **changes: Any) -> T:
    """`attrs.evolve`, which type checkers allow only on classes that attrs decorated directly."""
    return attrs.evolve(config, **changes)  # type: ignore[misc]


def own_value(config: Any, key: str) -> Any:
    """crosstune's value of a key that `yields`: its default, if a plugin's config has taken the name."""
    return yielded_keys(type(config)).get(key, getattr(config, key))


def yielded_keys(cls: type) -> dict[str, Any]:
    """The keys of crosstune's that this config class declares again as its own, with crosstune's defaults."""
    final = attrs.fields_dict(cls)
    return {
        field.name: field.default
        for group in filter(attrs.has, cls.__mro__)
        for field in attrs.fields(group)
        if field.metadata.get("yields") and not final[field.name].metadata.get("yields")
    }


def key_types(cls: type) -> dict[str, Any]:
    """The type of each key of a config class."""
    hints = get_type_hints(cls)
    return {field.name: hints.get(field.name, Any) for field in attrs.fields(cls)}


def call_with_options(factory: Callable[..., T], given: Mapping[str, Any], what: str) -> T:
    """Build a component from its `{name: ..., option: value}` entry, checking options like config keys."""
    parameters = inspect.signature(factory, eval_str=True).parameters
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    values, mistakes = dict(given), Mistakes()
    for key, value in given.items():
        if key in named and named[key].annotation is not inspect.Parameter.empty:
            with mistakes.noting():
                values[key] = convert(f"{what}: {key}", value, named[key].annotation)
        elif key not in named and not takes_any:
            hint = did_you_mean_key(key, named) or f" It takes: {', '.join(named) or 'no options'}."
            mistakes.add(f"The {what} has no option {key!r}.{hint}")
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in values:
            mistakes.add(f"The {what} needs the option `{key}`.")
    mistakes.refuse()
    return factory(**values)
