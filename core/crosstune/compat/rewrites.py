"""Foreign keys whose meaning depends on other keys. Each function reads theirs and writes ours."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from crosstune.compat.data import datasets
from crosstune.compat.rules import is_off
from crosstune.compat.spellings import JAX_PLATFORMS, is_a_plugins_optimizer, respelled
from crosstune.compat.table import EASYDEL, TRL_SCRIPT_KEYS
from crosstune.compat.translation import Translation
from crosstune.config.values import convert
from crosstune.errors import UserError

PEFT_DEFAULTS = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_LORA_KEYS = [*PEFT_DEFAULTS, "lora_target_modules", "lora_target_parameters", "modules_to_save"]
_LORA_KEYS += ["use_rslora", "use_dora", "init_lora_weights", "lora_rank_pattern", "lora_alpha_pattern"]
_Dtype = Literal["auto", "float32", "bfloat16", "float16"]
_HALF_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}


def _cadence(draft: Translation) -> None:
    ours = draft.ours
    for key in ("eval_strategy", "evaluation_strategy"):
        strategy = _strategy(draft, key, Literal["no", "steps", "epoch"])
        if strategy == "steps" and ours.get("eval_steps") is None:
            theirs = 10 if any(map(draft.get, TRL_SCRIPT_KEYS)) else 500
            ours["eval_steps"] = ours.get("logging_steps", theirs)
        elif strategy in ("no", "epoch"):
            _overrule(draft, "eval_steps", None if strategy == "no" else "epoch", f"{key}: {strategy}")
    strategy = _strategy(draft, "save_strategy", Literal["no", "steps", "epoch", "best"])
    if strategy in ("no", "epoch"):
        _overrule(draft, "save_steps", 0 if strategy == "no" else "epoch", f"save_strategy: {strategy}")
    elif strategy == "best":
        ours["save_steps"] = ours.get("eval_steps") or 500
        draft.notices.append("`save_strategy: best` saves at every evaluation. The best is never deleted.")


def _strategy(draft: Translation, key: str, kind: Any) -> Any:
    # YAML 1.1 reads `no` as false, and a config that went through it may be written so.
    return "no" if str(draft.get(key)).lower() == "false" else draft.get(key, kind)


def _overrule(draft: Translation, key: str, value: Any, cause: str) -> None:
    if draft.ours.get(key) not in (None, value):
        draft.notices.append(f"`{key}` has no effect with `{cause}`, as in transformers.")
    draft.ours[key] = value


def _lora(draft: Translation) -> None:
    given = [key for key in _LORA_KEYS if not is_off(draft.ours.get(key))]
    if wanted := draft.get("use_peft", bool):
        draft.ours |= {key: value for key, value in PEFT_DEFAULTS.items() if draft.ours.get(key) is None}
    elif wanted is not None:
        draft.ours = {key: value for key, value in draft.ours.items() if key not in _LORA_KEYS}
        if given:
            names = ", ".join(f"`{key}`" for key in given)
            draft.notices.append(f"With `use_peft: false` all weights are trained. Not used: {names}.")
    elif given and any(map(draft.get, TRL_SCRIPT_KEYS)):
        raise UserError(
            f"`{given[0]}` is set but `use_peft` isn't. TRL would train all weights, and here `lora_r` turns "
            "LoRA on. Say which you mean: `use_peft: true` or `use_peft: false`."
        )


def _schedule(draft: Translation) -> None:
    ours = draft.ours
    if (ratio := draft.get("warmup_ratio", float)) is not None:
        if not 0 <= ratio < 1:
            raise UserError(f"`warmup_ratio` must be at least 0 and below 1, not {ratio}.")
        if is_off(ours.get("warmup_steps")):
            ours["warmup_steps"] = ratio
        elif ratio:
            draft.notices.append("`warmup_ratio` has no effect beside `warmup_steps`, as in transformers.")
    name = ours.get("lr_scheduler_type", "linear")
    settings = dict(draft.get("lr_scheduler_kwargs", Mapping[str, Any]) or {})
    if (end := draft.get("learning_rate_end", float)) and name in ("linear", "cosine"):
        name, settings["min_lr"] = f"{name}_with_min_lr", end
    elif end:
        draft.notices.append(f"`learning_rate_end` has no effect on the schedule {name}.")
    if "min_lr" in settings and str(name).endswith("_with_min_lr"):
        if not (peak := convert("learning_rate", ours.get("learning_rate"), float | None)):
            raise UserError("A schedule's final rate is kept as a share of `learning_rate`. Set that too.")
        settings["min_lr_rate"] = convert("min_lr", settings.pop("min_lr"), float) / peak
    if settings:
        ours["lr_scheduler_type"] = (dict(name) if isinstance(name, Mapping) else {"name": name}) | settings


def _optimizer(draft: Translation) -> None:
    if (name := draft.get("optimizer", str)) is None:
        return
    if name in ("adafactor", "muon") and not is_a_plugins_optimizer(name):
        raise UserError(
            f"EasyDeL's `optimizer: {name}` takes steps of another size than ours at the same rate. To use "
            f"ours, write `optim: {name}`, and choose `learning_rate` anew."
        )
    draft.put("optim", respelled("optim", name), "optimizer")


def _precision(draft: Translation) -> None:
    bf16, fp16 = draft.get("bf16", bool), draft.get("fp16", bool)
    if fp16:
        draft.put("precision", "fp16", "fp16")
    is_fp16 = draft.ours.get("precision") == "fp16"
    if is_fp16 and fp16 is False:
        raise UserError("`precision: fp16` and `fp16: false` are the same setting. Keep one.")
    if bf16 or (bf16 is False and not is_fp16):
        draft.put("precision", "bf16" if bf16 else "fp32", "bf16")
    for key in ("dtype", "torch_dtype"):
        if draft.get(key) is None:
            continue
        if half := _HALF_PRECISIONS.get(convert(key, str(draft.get(key)).removeprefix("torch."), _Dtype)):
            precision = draft.ours.setdefault("precision", half)
            draft.notices.append(f"`{key}`: the arithmetic is {precision}, and trainable weights stay fp32.")


def _tokenizer(draft: Translation) -> None:
    for role in ("eos_token", "pad_token"):
        if token := draft.get(role, str):
            given = draft.ours.get("special_tokens") or {}
            roles = convert("special_tokens", given, dict[str, str | tuple[str, ...]])
            if {roles.get(role, token), roles.get(role.removesuffix("_token"), token)} != {token}:
                raise UserError(f"`{role}` and `special_tokens` name different tokens. Keep one.")
            draft.ours["special_tokens"] = roles | {role: token}
    if path := draft.get("chat_template_path", str):
        if not Path(path).expanduser().is_file():
            raise UserError(
                f"`chat_template_path: {path}` is not a file. To take the template and the tokens of another "
                f"model with the same vocabulary, set `tokenizer: {path}`."
            )
        draft.put("chat_template", path, "chat_template_path")


def _sharding(draft: Translation) -> None:
    if not is_off(draft.get("fsdp")):
        draft.put("sharding", "none" if "no_shard" in str(draft.get("fsdp")).lower() else "fsdp", "fsdp")
    if (sizes := draft.get("parallelism_config")) is not None:
        size = sizes.get("cp_size") if isinstance(sizes, Mapping) else getattr(sizes, "cp_size", None)
        if size not in (None, 1):
            draft.put("context_parallel", size, "parallelism_config")
        draft.notices.append(
            "Of `parallelism_config`, only a `cp_size` given in place is read. `devices`, `sharding` and "
            "`mesh` lay out the run."
        )


def _loggers(draft: Translation) -> None:
    loggers = convert("report_to", draft.ours.get("report_to", ()), list[Any])
    if draft.get("use_wandb", bool) and "wandb" not in loggers:
        loggers.append("wandb")
    for key, name, option in (("logging_dir", "tensorboard", "folder"), ("wandb_entity", "wandb", "entity")):
        if draft.get(key) and name in loggers:
            loggers[loggers.index(name)] = {"name": name, option: draft.get(key, str)}
        elif draft.get(key):
            draft.notices.append(f"`{key}` has no effect without `report_to: {name}`.")
    if loggers:
        draft.ours["report_to"] = loggers


def _easydel(draft: Translation) -> None:
    if (size := draft.get("total_batch_size", int)) is not None:
        if draft.ours.get("per_device_train_batch_size") is not None:
            raise UserError(
                "`total_batch_size` and `per_device_train_batch_size` both size a step. Keep one."
            )
        rounds = draft.ours.pop("gradient_accumulation_steps", None)
        rounds = 1 if rounds is None else convert("gradient_accumulation_steps", rounds, int)
        draft.put("batch_size", size * rounds, "total_batch_size")
    if (platform := draft.ours.get("backend")) in JAX_PLATFORMS and any(k in EASYDEL for k in draft.theirs):
        draft.ours["backend"] = "jax"
        draft.notices.append(f"`backend: {platform}` is jax here. JAX_PLATFORMS chooses its platform.")
    folder, name = draft.get("save_directory", str), draft.get("model_name", str)
    if folder:
        draft.put("output_dir", f"{folder.rstrip('/')}/{name}" if name else folder, "save_directory")
    elif name:
        draft.notices.append(
            "`model_name` only names a folder in `save_directory`. `model` is what is trained."
        )
    if (on_inputs := draft.get("train_on_inputs", bool)) is not None:
        for key in ("assistant_only_loss", "completion_only_loss"):
            draft.ours.setdefault(key, not on_inputs)


def _environment(draft: Translation) -> None:
    if variables := draft.get("env", dict[str, Any]):
        os.environ.update({name: str(value) for name, value in variables.items()})
        draft.notices.append(f"`env` has set {', '.join(variables)}.")


REWRITES = [_cadence, datasets, _lora, _schedule, _optimizer, _precision, _tokenizer, _sharding, _loggers]
REWRITES += [_easydel, _environment]
