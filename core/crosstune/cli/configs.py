"""The config that a command is given: a file and flags, for a whole run or for a model that is trained."""

import shlex
from collections.abc import Sequence
from typing import Any

from crosstune import api
from crosstune.backend.choice import choose_backend
from crosstune.cli.flags import parse_flags
from crosstune.cli.help import exit_with_help, keys_text
from crosstune.compat.hints import INSTALL_CONVERT, recipe_tool
from crosstune.config.files import read_config, refuse_python_only
from crosstune.errors import UserError
from crosstune.registry import Registry
from crosstune.run import as_trained
from crosstune.run.options import TrainerConfig

MODEL_KEYS = ("model", "backend", "precision", "trust_remote_code", "tokenizer", "chat_template", "seed")
IMAGE_KEYS = ("max_image_pixels", "allow_image_urls")

_KEYS = "CONFIG is a YAML, TOML or JSON file with the same keys. Flags beat it; --debug adds tracebacks."
_KEYS += "\nThe keys of TRL, transformers and EasyDeL work too."


def run_values(arguments: Sequence[str], command: str, about: str) -> dict[str, Any]:
    """The config's values with the flags'. `--help` lists the keys of the chosen trainer, and exits."""
    file, flags = parse_flags(arguments)
    wants_help = flags.pop("help", False)
    values = api.merged(file, flags)
    if file and (tool := recipe_tool(values)):
        install = "" if Registry.exists("command", "convert") else f"\n{INSTALL_CONVERT}"
        raise UserError(
            f"{file} is a recipe for {tool}, whose keys and defaults differ from crosstune's. Convert it: "
            f"crosstune convert {shlex.quote(file)} > converted.yaml{install}"
        )
    if wants_help:
        keys = keys_text(api.trainer_class(values, needs_backend=False).config_class)
        exit_with_help(f"{command} [CONFIG] [--key value ...]", f"{about}\n{_KEYS}", keys)
    return values


def in_several_processes(config: TrainerConfig, arguments: Sequence[str]) -> int | None:
    """The exit status of the processes that `devices` needs, or None if this one is to do the work."""
    if config.devices is None:
        return None
    status: int | None = Registry.create("backend", choose_backend(config.backend)).launch(config, arguments)
    return status


def trained_model_values(file: str | None, flags: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """The flags, over the keys of a config that still apply to its output, over the model's own `keys`."""
    values: dict[str, Any] = {}
    if file:
        config = api.merged(read_config(file), flags)
        values = {
            key: config[key] for key in ("backend", "plugins", "trust_remote_code", *keys) if key in config
        }
        refuse_python_only(values)
        values["model"] = flags.get("output_dir") or as_trained.output_of(file, config)
    values = api.merged(values, flags)
    as_trained.check_finished(values.get("model"))
    recorded = as_trained.recorded_settings(values.get("model"))
    if "dataset" in values:
        as_trained.warn_of_code_left_out(values, recorded)
    return as_trained.with_recorded(values, recorded, keys, values.get("dataset"))
