"""Gathers datasets, each with its own way of being read, into the keys of one run."""

from typing import Any

import attrs

from crosstune_recipes.conversion import Conversion

_USUAL_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
_USUAL_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


@attrs.define
class Source:
    entries: list[dict[str, Any]]
    """Of `dataset`."""
    reads: str = ""
    """The column by which its rows are known. A transform sees the rows of every source that has it."""
    transform: Any = None
    template: str | None = None
    """The tool's name for its chat template, if it names one of its own."""
    is_chat: bool = False

    def rename(self, **columns: str | None) -> None:
        """Our name -> the file's."""
        if renamed := {ours: theirs for ours, theirs in columns.items() if theirs not in (None, ours)}:
            self.entries = [entry | {"columns": entry.get("columns", {}) | renamed} for entry in self.entries]

    def map_messages(
        self, columns: list[str], keys: dict[str, str], roles: dict[str, str], drop_system: bool = False
    ) -> None:
        """Both mappings go from the file's names to ours. The usual names need no transform."""
        options = {
            "keys": {
                theirs: ours for theirs, ours in keys.items() if _USUAL_KEYS.get(theirs, theirs) != ours
            },
            "roles": {
                theirs: ours for theirs, ours in roles.items() if _USUAL_ROLES.get(theirs, theirs) != ours
            },
            "drop_system": drop_system,
        }
        self.reads = columns[0]
        if needed := {name: value for name, value in options.items() if value}:
            self.transform = {"name": "map_messages", "columns": columns, **needed}


def put_sources(result: Conversion, training: list[Source], evaluation: list[Source]) -> None:
    result.put(dataset=_listed(training), eval_dataset=_listed(evaluation))
    transforms: dict[str, Any] = {}
    for source in training + evaluation:
        if transforms.setdefault(source.reads, source.transform) != source.transform:
            result.problems.append(
                f"Two datasets read the column `{source.reads}` in different ways, and a transform applies "
                "to all datasets. Give them the same format."
            )
    result.put(transforms=list(filter(None, transforms.values())) or None)


def entry(path: str, **details: Any) -> dict[str, Any]:
    return {"path": path} | {key: value for key, value in details.items() if value is not None}


def _listed(sources: list[Source]) -> Any:
    entries = [each for source in sources for each in source.entries]
    if len(entries) == 1 and len(entries[0]) == 1:
        return entries[0]["path"]
    return entries or None
