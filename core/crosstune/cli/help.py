"""`--help` for config keys, made from the config classes themselves."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

import attrs

from crosstune.cli.flags import parse_flags
from crosstune.config.schema import key_types
from crosstune.config.values import members

_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    "train": f"{_MODEL} --dataset chats.jsonl --lora-r 16",
    "evaluate": "--model trainer_output --dataset test.jsonl",
    "inspect": f"{_MODEL} --dataset chats.jsonl --rows 5",
    "plan": "config.yaml --devices 8",
    "verify": f"{_MODEL} --dataset chats.jsonl",
    "generate": '--model trainer_output --prompt "Name three rivers."',
    "chat": '--model trainer_output --system "Answer briefly."',
    "predict": "--model trainer_output --dataset tickets.csv",
    "export": "trainer_output/checkpoint-500 --output-dir merged",
    "report": "runs/full runs/lora --output comparison.html",
    "plugins": "--check",
    "new-plugin": "focal",
    "doctor": "",
}

_FIRST_GROUPS = ["Run", "Model", "Data", "Tokens and targets", "Tokenizer", "Batches", "Optimiser", "LoRA"]
_FIRST_GROUPS += [
    "Logging, evaluation and checkpoints",
    "Backend and devices",
    "Layout: speed and memory only",
]
_COLUMN = 34

Field = Any
"""An `attrs.Attribute`."""


def key_groups(config_class: type) -> list[tuple[str, list[Field]]]:
    """Each group's title and keys, in reading order. A trainer's own groups come after those of all."""
    order = {title: place for place, title in enumerate(_FIRST_GROUPS)}
    return sorted(_declared(config_class), key=lambda group: order.get(group[0], len(order)))


def _declared(config_class: type) -> Iterator[tuple[str, list[Field]]]:
    """A key stands in the group that first declared it, with its final default."""
    final = attrs.fields_dict(config_class).copy()
    for group in reversed(config_class.__mro__):
        own = [
            final.pop(f.name) for f in (attrs.fields(group) if attrs.has(group) else ()) if f.name in final
        ]
        if own:
            yield (vars(group).get("__doc__") or group.__name__).strip().partition("\n")[0].rstrip("."), own


def default_text(field: Field) -> str:
    value = field.default
    if value is attrs.NOTHING:
        return "required"
    if value is None or value == () or not isinstance(value, str | int | float):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def choices(kind: Any) -> list[str]:
    """The values of a type that has only a few. A plain boolean is given bare, so it lists none."""
    kinds = [each for each in members(kind) if each is not type(None)]
    if kinds == [bool] or not all(each is bool or get_origin(each) is Literal for each in kinds):
        return []
    return [str(value) for each in kinds for value in get_args(each) or ("true", "false")]


def parse_arguments(
    arguments: Sequence[str], usage: str, about: str, keys: str = "", literal: Sequence[str] = ()
) -> tuple[str | None, dict[str, Any]]:
    """A command's leading file and its flags. `--help` prints the other arguments, and exits."""
    file, flags = parse_flags(arguments, literal)
    if flags.pop("help", False):
        exit_with_help(usage, about, keys)
    return file, flags


def exit_with_help(usage: str, about: str, keys: str = "") -> NoReturn:
    name = usage.partition(" ")[0]
    example = f"crosstune {name} {EXAMPLES[name]}".rstrip()
    print(f"Usage: crosstune {usage}\n\n{about}\n\nExample:\n  {example}{keys}")
    sys.exit(0)


def keys_text(config_class: type, only: tuple[str, ...] = ()) -> str:
    """The flags of a config class, or `only` those keys', under their groups' titles."""
    types, lines = key_types(config_class), []
    for title, fields in key_groups(config_class):
        if shown := [field for field in fields if not only or field.name in only]:
            lines += ["", f"{title}:"]
            lines += [line for field in shown for line in _key_lines(field, types[field.name])]
    return "".join(f"\n{line}" for line in lines)


def _key_lines(field: Field, kind: Any) -> list[str]:
    default, values = default_text(field), ",".join(choices(kind))
    flag = f"  --{field.name.replace('_', '-')}" + (f" {{{values}}}" if values else "")
    width = max(min(shutil.get_terminal_size().columns, 120) - _COLUMN, 20)
    text = textwrap.wrap(field.metadata.get("help", "") + (f" [{default}]" if default else ""), width)
    if len(flag) > _COLUMN - 2 or not text:
        text.insert(0, "")
    return [(flag.ljust(_COLUMN) + text[0]).rstrip(), *(" " * _COLUMN + line for line in text[1:])]
