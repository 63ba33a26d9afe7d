"""Converts a recipe of Axolotl's, and writes out its defaults where ours are others."""

import re
from typing import Any, Literal

from crosstune_recipes import shared
from crosstune_recipes.axolotl import tables
from crosstune_recipes.axolotl.data import convert_data
from crosstune_recipes.axolotl.objectives import convert_objective
from crosstune_recipes.conversion import Conversion, Keys

_TEXT_MODEL = re.compile(r"\^?(model\.language_model|lm_head|embed_tokens)(\.\*)?")


def convert(keys: Keys, result: Conversion) -> None:
    convert_objective(keys, result)
    _model(keys, result)
    convert_data(keys, result)
    _adapter(keys, result)
    _freezing(keys, result)
    _steps(keys, result)
    _devices(keys, result)
    _output(keys, result)
    _loggers(keys, result)
    for plugin in keys.names("plugins"):
        if plugin.rpartition(".")[2] in tables.HARMLESS_PLUGINS:
            result.dropped.setdefault("It changes only speed or reports", []).append(
                plugin.rpartition(".")[2]
            )
        else:
            result.problems.append(f"The plugin {plugin} runs only in Axolotl.")
    keys.require("peft_init_lora_weights", True, why="LoRA starts as PEFT's does by default.")
    keys.lack({**tables.LACKING, **shared.TRAINER_LACKING})
    keys.note(tables.DIFFERENT)
    keys.drop({**tables.DROPPED, **shared.TRAINER_DROPPED})


def _model(keys: Keys, result: Conversion) -> None:
    shared.model(keys, "base_model")
    keys.require("base_model_config", keys.peek("base_model"), why="The config is the model's own.")
    overrides = keys.get("model_config", dict[str, Any]) or keys.get(
        "overrides_of_model_config", dict[str, Any]
    )
    result.put(
        model_overrides=overrides,
        from_scratch=keys.get("reinit_weights", bool) or None,
        tokenizer=keys.get("tokenizer_config", str),
    )
    special = keys.get("special_tokens", dict[str, str | list[str]], {})
    tokens = keys.get("tokens", list[str] | dict[str, str])
    if isinstance(tokens, dict):  # As older recipes give `special_tokens`.
        special, tokens = tokens | special, None
    result.put(special_tokens=special or None, added_tokens=tokens)


def _adapter(keys: Keys, result: Conversion) -> None:
    kind = keys.get("adapter", Literal["lora", "qlora"])
    if keys.get("load_in_4bit", bool):
        result.put(load_in_4bit=True)
        result.differs(shared.NO_DOUBLE_QUANT)
    if kind is None:
        return
    if folder := keys.get("lora_model_dir", str):  # The adapter has its own settings, and names its base.
        result.put(model=folder)
        return
    if keys.peek("lora_r") is None:
        keys.refuse("adapter", "It needs `lora_r`.")
    keys.copy(lora_r=int, lora_alpha=int | float)
    result.put(
        lora_dropout=keys.get("lora_dropout", float) or None,
        use_rslora=keys.get("peft_use_rslora", bool) or None,
        modules_to_save=keys.names("lora_modules_to_save") or None,
        lora_token_rows=keys.get("peft_trainable_token_indices", list[int]),
    )
    modules, parameters = (
        keys.get("lora_target_modules", list[str] | str, []),
        keys.names("lora_target_parameters"),
    )
    modules = [modules] if isinstance(modules, str) else modules
    if keys.get("lora_target_linear", bool) or modules == ["all-linear"]:
        shared.lora_targets(result, None)
        if {"embed_tokens", "lm_head"} & set(modules):
            keys.refuse(
                "lora_target_modules", "Beside all linear layers, use `lora_modules_to_save` for these."
            )
    elif modules or parameters:
        shared.lora_targets(result, modules)
    else:
        result.differs(
            "With no target modules, LoRA adapts every linear layer, not PEFT's few for the family."
        )
    result.put(lora_target_parameters=parameters or None)


def _freezing(keys: Keys, result: Conversion) -> None:
    unfrozen, has_adapter = keys.names("unfrozen_parameters"), keys.peek("adapter") is not None
    parts = {found and found[1] for found in map(_TEXT_MODEL.fullmatch, unfrozen)}
    is_text_model = parts - {"embed_tokens"} == {"model.language_model", "lm_head"}
    if unfrozen and not is_text_model:
        keys.refuse("unfrozen_parameters", shared.NO_FREEZING)
    elif unfrozen and has_adapter:
        result.differs("`unfrozen_parameters` is taken to freeze the image tower. Only the adapter trains.")
    if keys.get("freeze_mm_modules", bool) or is_text_model:
        result.put(freeze_projector=True)
    elif keys.peek("processor_type") and has_adapter:
        result.differs(
            "LoRA leaves the image tower alone, whatever the targets. `freeze_vision: false` adapts it."
        )
    elif keys.peek("processor_type"):
        result.put(freeze_vision=False)


def _steps(keys: Keys, result: Conversion) -> None:
    per_device, accumulation = (
        keys.get("micro_batch_size", int, 1),
        keys.get("gradient_accumulation_steps", int),
    )
    whole = keys.get("batch_size", int, per_device)  # On each device too, whatever its name suggests.
    if accumulation is None and whole != per_device:
        result.differs(
            "`batch_size` is reached by accumulation, which Axolotl may leave at its default of 1."
        )
    shared.batch(result, per_device, accumulation or whole // max(per_device, 1))
    shared.length(keys, "num_epochs", 1.0)
    if keys.peek("learning_rate") is None:
        keys.refuse("learning_rate", "Axolotl needs it, so it has no default to carry over.")
    keys.copy(learning_rate=float)
    warmup = keys.get("warmup_steps", int | float, keys.get("warmup_ratio", float))
    if warmup is None:
        result.differs("The default warm-up is 3% of the run. Axolotl also caps it at 100 steps.")
    shared.schedule(keys, "lr_scheduler", "cosine", 0.03 if warmup is None else warmup)
    floor = keys.get("cosine_min_lr_ratio", float)
    if floor and result.config["lr_scheduler_type"] == "cosine":
        result.put(lr_scheduler_type={"name": "cosine_with_min_lr", "min_lr_rate": floor})
    shared.optimizer(keys, "optimizer")
    shared.neftune(keys)


def _devices(keys: Keys, result: Conversion) -> None:
    bf16 = keys.get("bf16", Literal["auto", "full"] | bool, "auto")
    bfloat16, fp16, float16, float32 = (keys.get(k, bool) for k in ("bfloat16", "fp16", "float16", "float32"))
    if bfloat16 or bf16 in (True, "full"):
        result.put(precision="bf16")
    elif fp16 or (float16 and not bf16):
        result.put(precision="fp16")
    elif float32 or not bf16:
        result.put(precision="fp32")
    shared.sharding(
        keys, bool(keys.get("fsdp", Any) or keys.peek("fsdp_config") or keys.peek("dp_shard_size"))
    )
    context = "sequence_parallel_degree" if keys.peek("sequence_parallel_degree") else "context_parallel_size"
    shared.parallelism(keys, context, "tensor_parallel_size")


def _output(keys: Keys, result: Conversion) -> None:
    result.put(output_dir=keys.get("output_dir", str, "model-out"), save_total_limit=4)
    if repository := keys.get("hub_model_id", str):
        result.put(push_to_hub=True, hub_model_id=repository)

    def per_epoch(key: str) -> Any:
        """As a share of the run, which is how Axolotl takes it too."""
        times, epochs = keys.get(key, int), keys.get("num_epochs", float, 1.0)
        if not times:
            return None
        return "epoch" if times == 1 or times * epochs <= 1 else 1 / (times * epochs)

    shared.cadence(
        keys, eval_steps=per_epoch("evals_per_epoch"), save_steps=per_epoch("saves_per_epoch") or "epoch"
    )
    shared.early_stopping(keys, "early_stopping_patience")
    if "early_stopping_patience" in result.config:
        result.put(load_best_model_at_end=True)
    result.put(resume=keys.get("auto_resume_from_checkpoints", bool) or None)
    shared.resume(keys, "resume_from_checkpoint")


def _loggers(keys: Keys, result: Conversion) -> None:
    def logger(name: str, **theirs: str) -> Any:
        options = {option: value for option, key in theirs.items() if (value := keys.get(key, str))}
        return {"name": name, **options} if options else name

    loggers = ["tensorboard"] if keys.get("use_tensorboard", bool) else []
    if (keys.get("use_wandb", bool) or keys.peek("wandb_project")) and keys.peek("wandb_mode") != "disabled":
        loggers.append(logger("wandb", project="wandb_project", entity="wandb_entity", mode="wandb_mode"))
        result.put(run_name=keys.get("wandb_name", str))
    if keys.get("use_mlflow", bool) or keys.peek("mlflow_experiment_name"):
        loggers.append(
            logger("mlflow", tracking_uri="mlflow_tracking_uri", experiment="mlflow_experiment_name")
        )
        result.put(run_name=keys.get("mlflow_run_name", str))
    result.put(report_to=loggers or None)
