"""Compares a run with the checkpoint that it resumes: what may differ, what may on request, and what not."""

import logging
from collections.abc import Mapping
from typing import Any

import attrs

from crosstune.config.files import plain, same_setting
from crosstune.config.schema import own_value
from crosstune.config.secrets import shareable
from crosstune.errors import UserError
from crosstune.run.options import CHANGEABLE
from crosstune.run.plan import Plan
from crosstune.storage.checkpoint import Checkpoint, Manifest

logger = logging.getLogger(__name__)

CORRECTIONS = {
    2: (
        "turns marked `loss`, `train` or `training: false` are no longer learned",
        "a collator no longer adds targets to a chat that has a turn marked so, or with `weight: 0`",
        "`tool_call` messages join the assistant's turn before them",
        "a call's `args`, a `refusal`, a question's `history`, and values beside a null or empty twin "
        "(such as `context` beside `input`) are no longer lost",
        "Anthropic's, Bedrock's and Gemini's tools, system prompts and tool results are converted",
        "reasoning that a template strips from the last turn is learned",
        "targets stop short of a generation prompt that a template always writes",
        "a pair's prompt includes its `query`, `problem`, `context` and `history`",
        "`classify` keeps `token_type_ids`, and takes a stream's labels from its first rows",
        "a folder's files are no longer hidden by a split word in a name, and a run's own files are not data",
        "a row's images are read, or else refused",
        "`on_bad_row: skip` now leaves out rows with unread weights, masks or context, and keeps forms that "
        "it used to refuse",
    ),
}
"""What each version of the data pipeline reads differently from the one before it."""
DATA_VERSION = max(CORRECTIONS)

_COMPARED_OTHERWISE = ("max_steps", "num_train_epochs", "tokenizer", "chat_template", "on_bad_row")
"""The first two are compared by the number of steps, and the others by fingerprints of the data."""
_IN_ORDER = ("lr_scales", "lora_rank_pattern", "lora_alpha_pattern")
"""Mappings whose order decides which pattern wins."""
_INPUTS = {
    "data": "the training data is not the same (its rows, their order or how they are tokenised)",
    "tokenizer": "the tokenizer or its chat template is not the same",
    "model": "the weights of `model` are not the same",
}


@attrs.frozen
class Change:
    """A setting that differs from `step` on. Checkpoints store these fields."""

    step: int
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        if self.key == "data":
            return f"from step {self.step}, the data is read as corrected"
        return f"from step {self.step}, {self.key} is {self.now} and not {self.was}"


def accepted_changes(
    plan: Plan, settings: Mapping[str, Any], fingerprints: Mapping[str, str], checkpoint: Checkpoint
) -> list[Change]:
    """How the run differs from the checkpoint's. A difference that wasn't asked for is an error."""
    manifest, total = checkpoint.manifest, plan.total_steps or 0
    allowed = set(own_value(plan.config, "allow_changes"))
    was, now = _later_defaults(plan) | shareable(manifest.config), shareable(settings)
    changes = [
        Change(manifest.step + 1, field.name, was[field.name], now[field.name])
        for field in attrs.fields(type(plan.config))
        if field.metadata.get("alters_run", True) and field.name not in _COMPARED_OTHERWISE
        if field.name in was and not _is_same(field.name, was[field.name], now[field.name])
    ]
    differences = {each.key: f"`{each.key}` was {each.was!r} and is now {each.now!r}" for each in changes}
    differences |= {key: text for key, text in _INPUTS.items() if _input_differs(key, fingerprints, manifest)}
    corrections = _corrections(manifest)
    changeable = {*CHANGEABLE} - (set() if corrections else {"data"})
    # Other data, or another batch size, gives another length without the user having chosen one.
    if total < manifest.total_steps and set(differences) <= changeable - {"data"}:
        lengths = f"{manifest.total_steps} steps and now {total}"
        differences["length"] = f"`max_steps` or the epochs made it {lengths}; unasked, it may only grow"
    if refused := [key for key in differences if key not in allowed & changeable]:
        raise _different_run(checkpoint, differences, refused, changeable, corrections)
    if total < manifest.step:
        raise UserError(f"{checkpoint.url} has taken {manifest.step} steps, so the run can't end at {total}.")

    logger.info("Resuming from %s.", checkpoint.url)
    for change in changes:
        logger.info("As asked: %s.", change)
    if corrections and "data" in allowed and ("data" in differences or plan.config.streaming):
        logger.warning("As asked, the run goes on with its data as it is read now. %s", _since(corrections))
        changes.append(Change(manifest.step + 1, "data", manifest.data_version, DATA_VERSION))
    elif fingerprints["data"] != manifest.fingerprints.get("data", fingerprints["data"]):
        logger.info("The stream's files have changed. The run goes on if the rows read so far have not.")
    if total != manifest.total_steps:
        logger.info(
            "The run %s from %d to %d steps, so the remaining learning rates are re-planned.",
            *("grows" if total > manifest.total_steps else "shrinks", manifest.total_steps, total),
        )
        changes.append(Change(manifest.step + 1, "length", manifest.total_steps, total))
    return changes


def _is_same(key: str, was: Any, now: Any) -> bool:
    is_ordered = key in _IN_ORDER and isinstance(was, dict) and isinstance(now, dict)
    return same_setting(was, now) and not (is_ordered and list(was) != list(now))


def _later_defaults(plan: Plan) -> dict[str, Any]:
    """Of keys that an older checkpoint lacks, and so ran without. Its tensors wouldn't show that."""
    own = (field for field in attrs.fields(type(plan.config)) if field.metadata.get("yields"))
    return {field.name: plain(field.default) for field in own if field.name in ("freeze", "lr_scales")}


def correction_hint(manifest: Manifest) -> str:
    """A line for an error about changed data, if a correction to crosstune may be the cause."""
    corrections = _corrections(manifest)
    return f"\n{_since(corrections)} `--allow-changes data` goes on with that." if corrections else ""


def _corrections(manifest: Manifest) -> list[str]:
    later = (texts for version, texts in CORRECTIONS.items() if version > manifest.data_version)
    return [text for texts in later for text in texts]


def _input_differs(key: str, fingerprints: Mapping[str, str], manifest: Manifest) -> bool:
    # In its first epoch a stream may change past the rows that have been read, as when a bad line is mended.
    if key == "data" and "stream" in manifest.fingerprints and not manifest.data_position["epoch"]:
        key = "stream"
    return fingerprints.get(key) != manifest.fingerprints.get(key, fingerprints.get(key))


def _different_run(
    checkpoint: Checkpoint,
    differences: Mapping[str, str],
    refused: list[str],
    changeable: set[str],
    corrections: list[str],
) -> UserError:
    lines = [f"{checkpoint.url} is of a different run: {'; '.join(differences[key] for key in refused)}."]
    if "data" in refused and corrections:
        lines.append(_since(corrections))
    ask = f"add `--allow-changes {' '.join(differences)}` to go on with the difference, "
    lines.append(
        f"Resume with that run's own settings, {ask if set(refused) <= changeable else ''}or start a new run "
        f"from its weights with `--model {checkpoint.url}` and another `--output-dir`."
    )
    return UserError("\n".join(lines))


def _since(corrections: list[str]) -> str:
    return f"Since the checkpoint was written, crosstune has been corrected: {'; '.join(corrections)}."
