"""Rewrites the generated parts of config.md, migrating.md and rl.md: `python docs/generate.py`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from crosstune import Registry, SFTConfig, TrainerConfig
from crosstune.cli.help import choices, default_text, key_groups
from crosstune.compat import defaults, table
from crosstune.compat.rules import Ignored, Refused, Renamed, Rule, Tool
from crosstune.compat.spellings import SPELLINGS
from crosstune.config.schema import key_types
from crosstune.config.values import describe

DOCS = Path(__file__).parent
_PART = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerated(page: str) -> str:
    """`page` with what lies between each pair of markers made anew."""
    parts = {
        "keys": _keys(TrainerConfig),
        "classify": _trainer_keys("classify"),
        "grpo": _trainer_keys("grpo", heading="###"),
        "rloo": _trainer_keys("rloo", beside="grpo", heading="###"),
        "transformers": _rules(table.TRANSFORMERS),
        "trl": _rules(table.TRL),
        "easydel": _rules(table.EASYDEL),
        "values": _spellings(),
        "trl-defaults": _defaults("trl"),
        "easydel-defaults": _defaults("easydel"),
    }
    return _PART.sub(lambda match: f"{match[1]}\n" + "\n".join([*parts[match[2]], match[3]]), page)


def _trainer_keys(name: str, beside: str = "sft", heading: str = "##") -> Iterator[str]:
    """The keys that the trainer `beside` lacks, or has another default for."""
    own, known = (Registry.get_or_raise("trainer", each).config_class for each in (name, beside))
    yield from _keys(own, {field.name: field.default for field in attrs.fields(known)}, heading)


def _keys(config_class: type, known: Mapping[str, Any] = {}, heading: str = "##") -> Iterator[str]:
    types = key_types(config_class)
    for title, fields in key_groups(config_class):
        rows = [
            [f"`{f.name}`", _type(types[f.name]), _code(default_text(f)), f.metadata["help"]]
            for f in fields
            if f.name not in known or known[f.name] != f.default
        ]
        if rows:
            yield from [f"{heading} {title}", "", *_table(["Key", "Takes", "Default", "Meaning"], rows)]


def _type(kind: Any) -> str:
    if values := choices(kind):
        return ", ".join(values)
    text = describe(kind).replace("one of ", "").replace("a whole number or a number", "a number")
    return "" if kind in (Any, object) else text


def _rules(rules: dict[str, Rule]) -> Iterator[str]:
    keys: dict[str, list[str]] = {}
    for key, rule in rules.items():
        keys.setdefault(_outcome(rule), []).append(_code(key))
    yield from _table(["Key", "Here"], [[", ".join(names), outcome] for outcome, names in keys.items()])


def _outcome(rule: Rule) -> str:
    if isinstance(rule, Renamed):
        values = ", ".join(f"{theirs} is {ours}".lower() for theirs, ours in (rule.values or {}).items())
        return f"`{rule.to}`" + (f": {values}" if values else "")
    if isinstance(rule, Ignored):
        return f"A notice: {rule.why}"
    if isinstance(rule, Refused):
        allowed = " or ".join("null" if each is None else str(each) for each in rule.harmless) or "off"
        return f"**An error** unless {allowed}. {rule.way_out}".strip()
    return rule.meaning


def _spellings() -> Iterator[str]:
    rows = [
        [_code(key), ", ".join(_code(t.replace("None", "null")) for t, o in pairs.items() if o == ours), ours]
        for key, pairs in SPELLINGS.items()
        for ours in dict.fromkeys(pairs.values())
    ]
    rows = [[key, theirs, "not set" if ours in (None, ()) else f"`{ours}`"] for key, theirs, ours in rows]
    yield from _table(["Key", "Their value", "Here"], rows)


def _defaults(tool: Tool) -> Iterator[str]:
    differences = [*SFTConfig.foreign_keys.defaults[tool], *defaults.SHARED_DEFAULTS[tool]]
    yield from _table(["Key", "Here", "There"], [[_code(d.key), d.here, d.there] for d in differences])


def _code(text: str) -> str:
    return text and f"`{text}`"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in [headings, *rows]]
    return [f"| {lines[0]} |", "|---" * len(headings) + "|", *(f"| {line} |" for line in lines[1:]), ""]


if __name__ == "__main__":
    for path in (DOCS / "config.md", DOCS / "migrating.md", DOCS / "rl.md"):
        path.write_text(regenerated(path.read_text("utf-8")), "utf-8")
