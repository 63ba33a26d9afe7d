"""`--help` for config keys, made from the config classes themselves."""

import shutil
import textwrap
from collections.abc import Iterator
from typing import Any

import attrs


def key_groups(config_class: type) -> Iterator[tuple[str, list["attrs.Attribute[Any]"]]]:
    """Each group's title and keys. A key stands in the group that first declared it, with its final default."""
    final = attrs.fields_dict(config_class)
    for group in reversed(config_class.__mro__):
        own = [
            final.pop(f.name) for f in (attrs.fields(group) if attrs.has(group) else ()) if f.name in final
        ]
        if own:
            yield (vars(group).get("__doc__") or group.__name__).strip().partition("\n")[0].rstrip("."), own


def default_text(field: "attrs.Attribute[Any]") -> str:
    value = field.default
    if value is attrs.NOTHING:
        return "required"
    if value is None or value == () or not isinstance(value, str | int | float):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def help_text(usage: str, about: str, *config_classes: type, only: tuple[str, ...] = ()) -> str:
    width = min(shutil.get_terminal_size().columns, 120)
    lines = [f"Usage: crosstune {usage}", "", about]
    for title, fields in (group for each in config_classes for group in key_groups(each)):
        if shown := [field for field in fields if not only or field.name in only]:
            lines += ["", f"{title}:"]
        for field in shown:
            default = default_text(field)
            text = field.metadata.get("help", "") + (f" [{default}]" if default else "")
            flag = f"  --{field.name.replace('_', '-')}".ljust(33) + " "
            lines += textwrap.wrap(text.strip(), width, initial_indent=flag, subsequent_indent=" " * 34) or [
                flag
            ]
    return "\n".join(lines)
