"""Lays flags over a config file, whichever spelling each uses."""

from collections.abc import Mapping
from typing import Any

from crosstune.compat.rules import Renamed, is_off
from crosstune.compat.table import RULES, TRL_SCRIPT_KEYS

_SETTINGS = {key: rule.to for key, rule in RULES.items() if isinstance(rule, Renamed)} | {
    "bf16": "precision",
    "chat_template_path": "chat_template",
    "dataset_name": "dataset",
    "datasets": "dataset",
    "evaluation_strategy": "eval_strategy",
    "fsdp": "sharding",
    "optimizer": "optim",
    "per_device_train_batch_size": "batch_size",
    "save_directory": "output_dir",
    "test_split_size": "eval_dataset",
    "torch_dtype": "dtype",
    "total_batch_size": "batch_size",
    "warmup_ratio": "warmup_steps",
}
"""Keys that give the same setting have the same value here."""

_PARTS = {
    "batch_size": ("gradient_accumulation_steps",),
    "dataset": ("dataset_config", "dataset_train_split", "dataset_test_split"),
    "lr_scheduler_type": ("lr_scheduler_kwargs",),
    "output_dir": ("model_name",),
    "precision": ("fp16", "dtype", "torch_dtype"),
    "report_to": ("use_wandb",),
}
"""Keys that give only part of a setting. Our key replaces them, but they don't replace it."""

_STRATEGIES = {
    "eval_strategy": "eval_steps",
    "evaluation_strategy": "eval_steps",
    "save_strategy": "save_steps",
}


def overlaid(file: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags`, and the keys of `file` that no flag gives in any spelling."""
    given = {_setting(key) for key in flags}
    parts = {part for key in flags for part in _PARTS.get(key, ())}
    if not is_off(flags.get("fp16")):
        given.add("precision")
    if not is_off(flags.get("bf16")):
        parts.add("fp16")
    kept = {key: value for key, value in file.items() if _setting(key) not in given and key not in parts}
    kept |= {key: "steps" for key, steps in _STRATEGIES.items() if key in kept and steps in flags}
    if flags.get("lora_r") is not None and any(key in file for key in (*TRL_SCRIPT_KEYS, "use_peft")):
        kept["use_peft"] = True
    return kept | dict(flags)


def _setting(key: str) -> str:
    key = key.removeprefix("no_")
    return _SETTINGS.get(key, key)
