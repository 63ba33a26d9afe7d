"""Converts a recipe of Axolotl's, and writes out its defaults where ours are others."""

from typing import Any, Literal

from crosstune_recipes import optimizers, shared
from crosstune_recipes.axolotl import tables, weights
from crosstune_recipes.axolotl.data import convert_data
from crosstune_recipes.axolotl.objectives import convert_objective
from crosstune_recipes.conversion import Conversion, Keys


def convert(keys: Keys, result: Conversion) -> None:
    convert_objective(keys, result)
    _model(keys, result)
    convert_data(keys, result)
    weights.adapter(keys, result)
    weights.freezing(keys, result)
    shared.revision(keys, "revision_of_model", "base_model")
    _steps(keys, result)
    _devices(keys, result)
    _output(keys, result)
    _loggers(keys, result)
    for plugin in keys.names("plugins"):
        if (name := plugin.rpartition(".")[2]) in tables.HARMLESS_PLUGINS:
            result.drop(name, "It changes only speed or reports")
        else:
            result.problems.append(f"The plugin {plugin} runs only in Axolotl.")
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
    _schedule(keys, result)
    optimizers.optimizer(keys, "optimizer")
    weights.rates(keys, result)
    shared.neftune(keys)


def _schedule(keys: Keys, result: Conversion) -> None:
    warmup = keys.get("warmup_steps", int | float, keys.get("warmup_ratio", float))
    if warmup is None:
        warmup = 0.03
        result.differs("The default warm-up is 3% of the run. Axolotl also caps it at 100 steps.")
    optimizers.schedule(keys, "lr_scheduler", "cosine", warmup)
    if result.config["lr_scheduler_type"] != "cosine":
        keys.drop({"lr_quadratic_warmup cosine_min_lr_ratio": "It is for the cosine schedule"})
    elif keys.get("lr_quadratic_warmup", bool):
        keys.drop({"cosine_min_lr_ratio": "Axolotl doesn't use it with a quadratic warm-up"})
        if warmup >= 1:
            keys.refuse("lr_quadratic_warmup", "Give its length as `warmup_ratio`, and not in steps.")
        else:
            result.config.pop("warmup_steps", None)
            result.put(lr_scheduler_type={"name": "cosine_after_square", "warmup": warmup})
    elif floor := keys.get("cosine_min_lr_ratio", float):
        result.put(lr_scheduler_type={"name": "cosine_with_min_lr", "min_lr_rate": floor})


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
    shared.resume(keys)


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
