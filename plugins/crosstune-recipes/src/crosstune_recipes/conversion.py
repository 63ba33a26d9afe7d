"""A recipe on its way to a config. Each key is converted, dropped for a reason, or reported."""

import reprlib
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import attrs
from pydantic import ConfigDict, TypeAdapter, ValidationError

Table = Mapping[str, str]
"""Keys, with spaces between them and `*` for any text -> what to say of them."""

_LAX = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2


@attrs.define
class Conversion:
    tool: str
    config: dict[str, Any] = attrs.field(factory=dict)
    dropped: dict[str, list[str]] = attrs.field(factory=dict)
    """A reason -> the keys that it leaves with no bearing on what is learned."""
    differences: list[str] = attrs.field(factory=list)
    """Where the config trains the same weights on the same objective, but not to the same numbers."""
    problems: list[str] = attrs.field(factory=list)
    """Mistakes in the recipe, and whatever would change what is learned and has no equivalent."""
    commands: list[str] = attrs.field(factory=list)
    """To run before training."""
    sections: "list[Keys]" = attrs.field(factory=list)

    def put(self, **values: Any) -> None:
        """None leaves a key to its default."""
        self.config |= {key: value for key, value in values.items() if value is not None}

    def drop(self, key: str, why: str) -> None:
        self.dropped.setdefault(why, []).append(key)

    def differs(self, difference: str) -> None:
        if difference not in self.differences:
            self.differences.append(difference)

    def report_unread(self) -> None:
        for section in self.sections:
            section.report_unread()


class Keys:
    """A mapping of a recipe, which notes what is read. A null counts as absent."""

    def __init__(self, values: Mapping[Any, Any], result: Conversion, prefix: str = "") -> None:
        self.result, self._prefix = result, prefix
        self._values = {str(key): value for key, value in values.items()}
        self._unread = dict.fromkeys(self._values)
        result.sections.append(self)

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value as a `kind`. One that isn't is reported, and gives the default."""
        if (value := self.peek(key)) is None:
            return default
        self._unread.pop(key, None)
        try:
            return TypeAdapter(kind, config=_LAX).validate_python(value)
        except ValidationError as error:
            self.refuse(key, f"{error.errors()[0]['msg']}.")
            return default

    def names(self, key: str) -> list[str]:
        """A list, or text with commas."""
        value = self.get(key, list[str] | str, [])
        return value if isinstance(value, list) else [name.strip() for name in value.split(",") if name]

    def section(self, key: str) -> "Keys":
        return Keys(self.get(key, dict[Any, Any], {}), self.result, f"{self._prefix}{key}.")

    def copy(self, **kinds: Any) -> None:
        """Keys that have the same name and meaning here."""
        self.result.put(**{key: self.get(key, kind) for key, kind in kinds.items()})

    def drop(self, table: Table) -> None:
        for key, why in self._take(table):
            self.result.drop(self._prefix + key, why)

    def note(self, table: Table) -> None:
        """Keys that make a difference, if they are on."""
        for key, difference in self._take_if_on(table):
            self.result.differs(f"{self.quote(key)}: {difference}")

    def lack(self, table: Table) -> None:
        """Keys that have no equivalent, if they are on."""
        for key, why in self._take_if_on(table):
            self.refuse(key, why)

    def require(self, key: str, *allowed: Any, why: str) -> None:
        """A key that has an equivalent only at one of these values."""
        if self.peek(key) in (None, *allowed):
            self.drop({key: "That is what crosstune does"})
        else:
            self.refuse(key, why)

    def refuse(self, key: str, why: str) -> None:
        self._unread.pop(key, None)
        if (problem := f"{self.quote(key)}: {why}") not in self.result.problems:
            self.result.problems.append(problem)

    def quote(self, key: str) -> str:
        value = self.peek(key)
        if value is None or isinstance(value, dict | list):
            return f"`{self._prefix}{key}`"
        shown = str(value).lower() if isinstance(value, bool) else _BRIEF.repr(value).strip("'")
        return f"`{self._prefix}{key}: {shown}`"

    def report_unread(self) -> None:
        for key in self._unread:
            if self.peek(key) is None:
                self.result.drop(self._prefix + key, "Empty")
            else:  # Its value isn't shown, since it may be a password.
                self.result.problems.append(
                    f"`{self._prefix}{key}` is no key that the converter knows in such a recipe, so it may "
                    "change what is learned."
                )

    def _take(self, table: Table) -> Iterator[tuple[str, str]]:
        for patterns, text in table.items():
            for key in list(self._unread):
                if self.peek(key) is not None and any(fnmatchcase(key, each) for each in patterns.split()):
                    del self._unread[key]
                    yield key, text

    def _take_if_on(self, table: Table) -> Iterator[tuple[str, str]]:
        for key, text in self._take(table):
            if self.peek(key):
                yield key, text
            else:
                self.result.drop(self._prefix + key, "Off")
