"""Reads and adjusts a model's transformers config."""

import copy
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crosstune.errors import UserError, did_you_mean
from crosstune.models.options import ModelOptions
from crosstune.models.overrides import overridden

_HEAD_DROPOUTS = ("classifier", "classif_", "summary", "qa_")
_LEARNED_POSITIONS = ("n_positions", "max_position_embeddings")
_NO_LIMIT = 2**20


def read_model_config(file: Path, source: str, options: ModelOptions) -> Any:
    """The config in `file`, with `model_type` and `model_overrides` applied."""
    from transformers import CONFIG_MAPPING, AutoConfig

    try:
        fields = json.loads(file.read_bytes(), object_hook=_untagged)
    except FileNotFoundError:
        raise UserError(f"{source} has no config.json, so it is not a model. Check `model`.") from None
    except ValueError as error:
        raise UserError(f"{file} is not a model's config in JSON: {error}") from error
    if not isinstance(fields, dict):
        raise UserError(f"{file} is not a model's config: it must hold one JSON object.")
    family = fields.pop("model_type", None)
    if options.model_type and family not in (None, options.model_type):
        raise UserError(
            f"`model_type` is {options.model_type}, but {file} says {family}. Remove `model_type`."
        )
    if not (family := family or options.model_type):
        raise UserError(f"{file} doesn't name its family. Set `model_type`, such as `model_type: gpt2`.")

    if "AutoConfig" in fields.get("auto_map", {}) and options.trust_remote_code:
        config_class = type(AutoConfig.from_pretrained(source, trust_remote_code=True))
    elif family in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[family]
    else:
        way_out = " It brings its own code: read it, then set `trust_remote_code: true`." * (
            "auto_map" in fields
        )
        hint = way_out or did_you_mean(family, CONFIG_MAPPING.keys())
        raise UserError(f"transformers doesn't know the model type {family!r}.{hint}")
    overrides = options.model_overrides
    try:
        config = config_class.from_dict(overridden(fields, overrides, config_class) if overrides else fields)
    except UserError:
        raise
    except Exception as error:
        changed = f", with `model_overrides` {overrides}" if overrides else ""
        raise UserError(f"{file} is not a valid {family} config{changed}: {error}") from error
    config.name_or_path = source
    return config


def _untagged(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def without_dropout(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part, name in _dropouts(config):
        setattr(part, name, 0.0)
    return config


def has_dropout(config: Any) -> bool:
    """Whether the model's body, as opposed to a head, draws anything at random in training."""
    return any(not name.startswith(_HEAD_DROPOUTS) for _, name in _dropouts(config))


def _dropouts(config: Any) -> Iterator[tuple[Any, str]]:
    for name, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            yield from _dropouts(value)
        elif (
            isinstance(value, float)
            and value
            and any(w in name for w in ("dropout", "pdrop", "layerdrop", "jitter"))
        ):
            yield config, name


def position_limit(config: Any) -> tuple[int, bool]:
    """The longest sequence the model was made for, and whether a longer one is impossible."""
    text = config.get_text_config()
    for name in (*_LEARNED_POSITIONS, "max_seq_len", "seq_length"):
        if isinstance(limit := getattr(text, name, None), int) and limit > 0:
            rotary = bool(getattr(text, "rope_parameters", None))
            return limit - position_offset(text), not rotary and name in _LEARNED_POSITIONS
    return _NO_LIMIT, False


def position_offset(config: Any) -> int:
    """RoBERTa and its kin count positions from just past the pad id."""
    counts_past_pad = "roberta" in config.model_type or config.model_type in (
        "camembert",
        "mpnet",
        "data2vec-text",
    )
    return config.pad_token_id + 1 if counts_past_pad else 0


def auto_tables() -> Any:
    """transformers' tables of which family has which head. With no torch, `from ... import` gives a dummy."""
    return importlib.import_module("transformers.models.auto.modeling_auto")
