"""Writes a conversion as a config with comments."""

import io
import sys
import textwrap
from typing import Any

from ruamel.yaml import YAML, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from crosstune_recipes.conversion import Conversion

_WIDTH = 110
_FIRST = ("trainer", "model", "dataset", "eval_dataset", "transforms")


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> ScalarNode:
        """Double quotes keep text with line breaks on one line."""
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def as_yaml(result: Conversion, source: str) -> str:
    lines = _comment(f"Converted from {source}, a recipe for {result.tool}.")
    lines += _list("LEFT OUT, so this config learns something else than the recipe:", result.problems)
    lines += [f"# Run this first: {_printable(command)}" for command in result.commands]
    lines += _list(f"Where this differs from {result.tool}:", result.differences)
    lines.append("")
    for key in dict.fromkeys([*(key for key in _FIRST if key in result.config), *result.config]):
        value = result.config[key]
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            lines += [f"{key}:", *(f"  - {_one_line(item)}" for item in value)]
        else:
            lines.append(f"{key}: {_one_line(value)}")
    dropped = [f"{why}: {', '.join(dict.fromkeys(keys))}" for why, keys in result.dropped.items()]
    lines += ["", *_list("Dropped, with no effect on what is learned:", dropped)]
    return "\n".join(lines).rstrip() + "\n"


def _one_line(value: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({"_": value}, stream := io.StringIO())
    return stream.getvalue().removeprefix("{_: ").removesuffix("}\n")


def _list(title: str, items: list[str]) -> list[str]:
    return [f"# {title}", *(line for item in items for line in _comment(item, "- "))] if items else []


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _comment(text: str, bullet: str = "") -> list[str]:
    first, later = f"# {bullet}", "# " + " " * len(bullet)
    return textwrap.wrap(
        _printable(text), _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
