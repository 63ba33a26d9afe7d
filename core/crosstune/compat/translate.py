"""Turns a config written for transformers, TRL or EasyDeL into ours, and says what that changed."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import attrs

from crosstune.compat.defaults import differing
from crosstune.compat.hints import INSTEAD
from crosstune.compat.rewrites import REWRITES
from crosstune.compat.rules import ForeignKeys, Ignored, Refused, Renamed, Rewritten, Rule, Tool, is_off
from crosstune.compat.spellings import NULL_IS_UNSET, plain_value, respelled
from crosstune.compat.table import EASYDEL, RULES
from crosstune.compat.translation import Translation
from crosstune.config.mistakes import Mistakes
from crosstune.config.schema import Options, yielded_keys
from crosstune.config.typos import refuse_unknown
from crosstune.config.values import convert
from crosstune.console import show_messages
from crosstune.errors import UserError, did_you_mean

logger = logging.getLogger(__name__)

_LOADING_KEYS = {"revision": "model_revision"} | {
    key: key
    for key in ("dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "use_cache", "device_map")
}


class AcceptsForeignKeys(Options):
    """A base of the config of a whole run, which other tools' keys describe too."""

    foreign_keys: ClassVar[ForeignKeys] = ForeignKeys()

    @classmethod
    def _translated(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        taken = yielded_keys(cls)  # What a plugin means by these is its own affair.
        shared = {key: value for key, value in given.items() if key not in taken}
        translated = translate(shared, attrs.fields_dict(cls), cls.foreign_keys)
        return translated | {key: value for key, value in given.items() if key in taken}


def translate(given: Mapping[str, Any], own_keys: Collection[str], own: ForeignKeys) -> dict[str, Any]:
    """`given` under our keys.

    Only foreign keys cause notices, and none is left in the result, so copying a config never repeats them.
    """
    rules = {key: rule for key, rule in {**RULES, **own.rules}.items() if key not in own_keys}
    draft, values = Translation({}, {}), _flattened(given, own_keys, rules)
    # A misspelt key is never steered to one that has no effect here, or is refused.
    mapped = [key for key, rule in rules.items() if isinstance(rule, Renamed | Rewritten)]
    unknown = [key for key in values if key not in own_keys and key not in rules]
    draft.theirs.update({key: plain_value(value) for key, value in values.items() if key in rules})
    mistakes = Mistakes()
    with mistakes.noting():
        refuse_unknown(unknown, [*own_keys, *mapped], INSTEAD)
    with mistakes.noting():
        _refuse(draft.theirs, rules)
    mistakes.refuse()
    for key, value in values.items():
        if key not in rules and (value is not None or key not in NULL_IS_UNSET):
            draft.ours[key] = respelled(key, value)
    if not draft.theirs:
        return draft.ours

    _rename(draft, rules)
    for rewrite in REWRITES:
        rewrite(draft)
    tool: Tool = "easydel" if any(key in EASYDEL for key in draft.theirs) else "trl"
    if tool == "trl":
        _drop_unused_warmup(draft)
        draft.notices += own.notices(draft.ours)
    show_messages()
    for notice in [*draft.notices, *_unused(draft.theirs, rules), *differing(draft.ours, tool, own)]:
        logger.info("%s", notice)
    return draft.ours


def _flattened(
    given: Mapping[str, Any], own_keys: Collection[str], rules: Mapping[str, Rule]
) -> dict[str, Any]:
    """`given` with `--no_packing` as `packing: false`, and the content of `model_init_kwargs` as keys."""
    values = dict(given)
    known = {*own_keys, *rules}
    for key, value in given.items():
        if value is True and key not in known and key.removeprefix("no_") in known:
            values[key.removeprefix("no_")] = not values.pop(key)
    if "model_init_kwargs" not in own_keys:
        for key, value in convert("model_init_kwargs", given.get("model_init_kwargs") or {}, dict).items():
            if key not in _LOADING_KEYS:
                raise UserError(
                    f"`model_init_kwargs` has `{key}`, which isn't supported. Fields of the model's config "
                    "go in `model_overrides`, and `load_in_4bit` quantises."
                )
            values[_LOADING_KEYS[key]] = value
    return values


def _refuse(theirs: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    """Raise one error for all the refused keys, so that a config can be ported in one go."""
    lines = [
        f"`{key}: {value}` would change the training, and isn't supported. {rule.way_out or 'Remove it.'}"
        for key, value in theirs.items()
        if isinstance(rule := rules[key], Refused) and not rule.allows(value)
    ]
    if lines:
        raise UserError("\n".join(lines))


def _rename(draft: Translation, rules: Mapping[str, Rule]) -> None:
    for key, value in draft.theirs.items():
        if not isinstance(rule := rules[key], Renamed) or (value is None and key != "clip_grad"):
            continue
        if rule.values is not None:
            value = convert(key, value, type(next(iter(rule.values))))
            if value not in rule.values:
                choices = list(map(str, rule.values))
                hint = did_you_mean(value, choices)
                raise UserError(f"`{key}` must be one of {', '.join(choices)}, not {value!r}.{hint}")
            value = rule.values[value]
        draft.put(rule.to, respelled(rule.to, value), key)


def _drop_unused_warmup(draft: Translation) -> None:
    if draft.ours.get("lr_scheduler_type") == "constant" and not is_off(draft.ours.get("warmup_steps")):
        draft.ours["warmup_steps"] = 0
        draft.notices.append(
            "As in transformers, the schedule `constant` has no warm-up. `constant_with_warmup` has."
        )


def _unused(theirs: Mapping[str, Any], rules: Mapping[str, Rule]) -> list[str]:
    """A line for each reason. A key that is null was never set, and isn't mentioned."""
    keys: dict[str, list[str]] = {}
    for key, value in theirs.items():
        if value is not None and not isinstance(rule := rules[key], Renamed | Rewritten):
            why = rule.why if isinstance(rule, Ignored) else "that is the only behaviour"
            keys.setdefault(why, []).append(f"`{key}`")
    return [
        f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect here: {why}."
        for why, names in keys.items()
    ]
