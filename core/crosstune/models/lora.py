"""Decides a run's LoRA from its config, its tokenizer and the adapter it may be continuing."""

import logging
import re
from collections.abc import Collection
from typing import Any

import attrs
import numpy as np

from crosstune.config.schema import own_value, yielded_keys
from crosstune.errors import UserError
from crosstune.models.adapter import Adapter, Lora, holds_vocabulary
from crosstune.models.differences import covering_loaded_model, covering_stored_matrices
from crosstune.models.options import LoraOptions
from crosstune.models.patterns import checked_numbers
from crosstune.models.spec import ModelSpec

logger = logging.getLogger(__name__)


def lora_keys(lora: Lora) -> dict[str, Any]:
    """The config keys that ask for `lora`."""

    def listed(patterns: tuple[str, ...] | str) -> tuple[str, ...]:
        # Parentheses keep a regular expression from being read back as a name.
        return (
            patterns
            if isinstance(patterns, tuple)
            else (patterns if _is_regex(patterns) else f"({patterns})",)
        )

    return {
        "lora_r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "lora_target_modules": None if lora.targets in (None, "all-linear") else listed(lora.targets or ()),
        "lora_target_parameters": lora.parameters,
        "lora_exclude_modules": listed(lora.excluded),
        "use_rslora": lora.rslora,
        "lora_rank_pattern": dict(lora.rank_pattern) or None,
        "lora_alpha_pattern": dict(lora.alpha_pattern) or None,
        "use_dora": lora.dora,
        "init_lora_weights": "gaussian" if lora.gaussian else "default",
        "modules_to_save": lora.saved,
        "lora_token_rows": lora.token_ids,
    }


def peft_config_keys(lora: Lora, config_class: type) -> dict[str, Any]:
    """`lora_keys`, without those that a plugin's config has taken for its own."""
    keys = lora_keys(lora)
    for key, default in yielded_keys(config_class).items():
        if keys.pop(key, default) != default:
            raise UserError(f"The PEFT config needs `{key}`, to which this trainer gives its own meaning.")
    return keys


def plan_lora(options: LoraOptions, spec: ModelSpec, new_ids: Collection[int]) -> Lora | None:
    """The run's LoRA, with all that its base model lacks. `new_ids` are tokens that `spec` has never seen."""
    lora = choose_lora(options, spec.lora and covering_stored_matrices(spec.lora, spec), new_ids)
    return covering_loaded_model(lora, spec) if lora and spec.native is not None else lora


def choose_lora(options: LoraOptions, continued: Lora | None, new_ids: Collection[int]) -> Lora | None:
    fields = attrs.fields(LoraOptions)
    given = {f.name: value for f in fields if (value := own_value(options, f.name)) not in (f.default, {})}
    parameters = given.get("lora_target_parameters", ())
    if continued is not None:
        held = lora_keys(continued)
        for key, value in given.items():
            same = (
                sorted(value) == sorted(held[key] or ()) if isinstance(value, tuple) else value == held[key]
            )
            if key not in ("lora_dropout", "init_lora_weights") and not same:
                raise UserError(
                    f"`model` is an adapter with {key} {held[key]}, but the config says {value}. Remove "
                    f"`{key}` to continue it, or merge it with `crosstune export` and train a new one on the "
                    "result."
                )
        trains_vocabulary = any(holds_vocabulary(name) and continued.saves(name) for name in continued.whole)
        if set(new_ids) - set(continued.token_ids) and not trains_vocabulary:
            raise UserError("Tokens can't be added to an adapter. Merge it with `crosstune export` first.")
        return attrs.evolve(continued, dropout=given.get("lora_dropout", continued.dropout))
    if options.lora_r is None:
        if given:
            raise UserError(f"`{next(iter(given))}` is set, but LoRA is off. Set `lora_r` too, or remove it.")
        return None
    only_parameters = bool(parameters) and options.lora_target_modules == ()
    return Lora(
        rank=options.lora_r,
        alpha=options.lora_alpha or 2 * options.lora_r,
        dropout=options.lora_dropout or 0.0,
        rslora=options.use_rslora,
        targets=() if only_parameters else _patterns(options.lora_target_modules or ()) or None,
        parameters=parameters,
        excluded=_patterns(options.lora_exclude_modules),
        saved=options.modules_to_save,
        token_ids=tuple(sorted({*options.lora_token_rows, *new_ids})),
        dora=given.get("use_dora", False),
        gaussian=given.get("init_lora_weights") == "gaussian",
        rank_pattern=checked_numbers("lora_rank_pattern", given.get("lora_rank_pattern"), int),
        alpha_pattern=checked_numbers("lora_alpha_pattern", given.get("lora_alpha_pattern"), float),
    )


def warn_of_untrained_stops(
    spec: ModelSpec, adapter: Adapter, stops: dict[int, str], eos_ids: Collection[int]
) -> None:
    """A frozen row that pretraining never reached can't be predicted, so the model would never stop."""
    modules = adapter.modules
    if modules.output_layer is None or modules.output_layer in (*adapter.saved, *adapter.targets):
        return
    holder = f"{modules.embedding if modules.tied else modules.output_layer}.weight"
    stored = None if spec.native is not None else spec.stored_name(holder, modules.base_prefix)
    for token_id, token in stops.items():
        if token_id in adapter.lora.token_ids:
            continue
        if token_id not in eos_ids or (stored and _looks_untrained(spec.stored[stored], token_id)):
            logger.warning(
                "Turns end with %s, which the base model may never have been trained to produce, and LoRA "
                "leaves its row frozen. If replies don't stop, add `lora_token_rows: [%d]`.",
                *(token, token_id),
            )


def _looks_untrained(table: Any, row: int) -> bool:
    """Untrained rows stay near zero, or stay at the mean they were given."""
    others = table[:: max(1, len(table) // 1024)].astype(np.float32)
    centre, own = others.mean(axis=0), table[row].astype(np.float32)
    typical = np.median(np.linalg.norm(others - centre, axis=1))
    return bool(min(np.linalg.norm(own), np.linalg.norm(own - centre)) < 0.1 * typical)


def _is_regex(pattern: str) -> bool:
    return bool(re.search(r"[*+?()\[\]|\\^$]", pattern))


def _patterns(given: tuple[str, ...]) -> tuple[str, ...] | str:
    if len(given) == 1 and _is_regex(given[0]):
        try:
            return re.compile(given[0]).pattern
        except re.error as error:
            raise UserError(f"The LoRA pattern {given[0]!r} is not a regular expression: {error}.") from error
    return tuple(name.strip() for each in given for name in each.split(","))
