"""Using what a run wrote: where its model is, and how that model's rows and prompts were read.

A model's folder may come from anyone, so nothing that runs code (`plugins`, `trust_remote_code`,
`eval_reward_funcs`) is taken from it.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import attrs

from crosstune.compat.layers import overlaid
from crosstune.config.components import component_name
from crosstune.config.files import PYTHON_ONLY, read_config
from crosstune.config.schema import changed, yielded_keys
from crosstune.data.formats.rows import fold
from crosstune.data.sources.entries import parse_evaluation_sets
from crosstune.data.sources.options import SourceOptions
from crosstune.data.sources.source import open_sources
from crosstune.data.tokens.tokenizer import TokenizerOptions
from crosstune.errors import UserError
from crosstune.models.options import LoraOptions
from crosstune.registry import Registry
from crosstune.run.options import TrainerConfig
from crosstune.run.plan import takes_features
from crosstune.storage.checkpoint import MANIFEST
from crosstune.storage.ownership import RUN_FILE, holds_a_run, is_weights
from crosstune.storage.store import open_store

logger = logging.getLogger(__name__)

PROMPT_KEYS = ("chat_template_kwargs", "add_special_tokens")
TEXT_KEYS = (*PROMPT_KEYS, "max_length", "truncation_side", "columns", "dataset_text_field", "text_unit")
TARGET_KEYS = (*TEXT_KEYS, "overlong", "assistant_only_loss", "completion_only_loss", "append_eos")
SFT_KEYS = (*TARGET_KEYS, "split_turns", "collator", "packing", "eval_packing", "packing_strategy")

_BUILDING_KEYS = ["from_scratch", "model_type", "model_overrides", "freeze"]
_BUILDING_KEYS += [*attrs.fields_dict(TokenizerOptions), *attrs.fields_dict(LoraOptions)]
_ROWS_FOR_COLUMNS = 32


def output_of(file: str | Path, values: Mapping[str, Any]) -> str:
    """The folder of the model that the config `file` trains. A run's own `run.yaml` moves with it."""
    path = Path(file)
    if path.name == RUN_FILE and "://" not in str(file) and holds_a_run(open_store(str(path.parent))):
        return str(path.parent)
    return str(values.get("output_dir", "trainer_output")).removeprefix("file://")


def check_finished(model: Any) -> None:
    """Refuse the folder of a run that has not written its model."""
    if not _is_folder(model) or not holds_a_run(store := open_store(str(model))):
        return
    if not any(map(is_weights, store.names())):
        raise UserError(
            f"The run in {model} has not written its model. Finish it with `--resume`, or name one of its "
            "checkpoints, or its base, with `--model`."
        )


def recorded_settings(model: Any) -> dict[str, Any]:
    """The config of the run that wrote `model`, an output or a checkpoint. Empty for any other model."""
    if not _is_folder(model):
        return {}
    store = open_store(str(model))
    if (manifest := store.read(MANIFEST)) is None:
        return read_config(Path(model, RUN_FILE).expanduser()) if holds_a_run(store) else {}
    try:
        return dict(json.loads(manifest)["config"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{model} is damaged: {MANIFEST} can't be read. Use another checkpoint.") from error


def with_recorded(
    values: Mapping[str, Any], recorded: Mapping[str, Any], keys: Iterable[str], data: Any = None
) -> dict[str, Any]:
    """`values`, over the run's own settings of those `keys` that apply to `data`."""
    defaults = attrs.fields_dict(TrainerConfig)
    found = {**recorded, "columns": _all_columns(recorded)}
    found = {
        key: found[key] for key in keys if found.get(key, defaults[key].default) != defaults[key].default
    }
    if not takes_features(found.get("collator"), None):  # Any other collator only pads.
        found.pop("collator", None)
    found = {key: value for key, value in overlaid(found, values).items() if key not in values}

    if lost := [key for key, value in found.items() if not _can_be_rebuilt(key, value)]:
        logger.warning(
            "The run's %s can't be rebuilt here. Give it again, to read as in training.", _names(lost)
        )
    found = _for_columns({key: value for key, value in found.items() if key not in lost}, data)
    if found:
        logger.info("As in training: %s.", ", ".join(f"`{key}: {value}`" for key, value in found.items()))
    return found | dict(values)


def warn_of_code_left_out(values: Mapping[str, Any], recorded: Mapping[str, Any]) -> None:
    keys = ("transforms", "formatting_func", "data_collator")
    if left_out := [key for key in keys if recorded.get(key) and key not in values]:
        logger.warning("The model was trained with %s, but these rows are read without.", _names(left_out))


def tell_of_rewards_left_out(values: Mapping[str, Any], recorded: Mapping[str, Any]) -> None:
    if recorded.get("eval_reward_funcs") and "eval_reward_funcs" not in values:
        logger.info("The run had `eval_reward_funcs`. Give that again to score replies too.")


def already_built(config: TrainerConfig, keep: Iterable[str]) -> TrainerConfig:
    """`config` without the keys that make a model from its base, since an output has all that in it."""
    fields = attrs.fields_dict(type(config))
    keys = set(_BUILDING_KEYS).difference(keep, yielded_keys(type(config)))
    return changed(config, **{key: fields[key].default for key in keys})


def _is_folder(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir()


def _all_columns(recorded: Mapping[str, Any]) -> dict[str, str] | None:
    """The run's `columns`, with those of the entries of its `dataset`."""
    dataset, columns = recorded.get("dataset"), dict(recorded.get("columns") or {})
    for entry in dataset if isinstance(dataset, list) else [dataset]:
        if isinstance(entry, Mapping):
            columns |= entry.get("columns") or {}
    return columns or None


def _can_be_rebuilt(key: str, value: Any) -> bool:
    if PYTHON_ONLY in str(value):
        return False
    return key != "packing_strategy" or Registry.exists("packer", str(component_name("packer", value)))


def _for_columns(found: dict[str, Any], data: Any) -> dict[str, Any]:
    """`found` without the names of columns that `data` lacks: it may well use the usual names."""
    if not found.keys() & {"columns", "dataset_text_field"}:
        return found
    if not (entries := [entry for each in parse_evaluation_sets(data).values() for entry in each]):
        return found
    sources = open_sources(entries, SourceOptions(on_bad_row="skip"), "eval_dataset", evaluation=True)
    heads = [islice(source.rows(), _ROWS_FOR_COLUMNS) for source in sources]
    present = set.intersection(*({fold(name) for row in head for name in row.data} for head in heads))
    columns = {name: own for name, own in found.get("columns", {}).items() if fold(own) in present}
    field = found.get("dataset_text_field", "")
    usable = {
        "columns": columns,
        "dataset_text_field": field if field in columns or fold(field) in present else None,
    }
    return {key: usable.get(key, value) for key, value in found.items() if usable.get(key, True)}


def _names(keys: Iterable[str]) -> str:
    return " and ".join(f"`{key}`" for key in keys)
