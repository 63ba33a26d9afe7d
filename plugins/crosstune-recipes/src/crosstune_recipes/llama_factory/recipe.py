"""Converts a recipe of LLaMA-Factory's, and writes out its defaults where ours are others."""

from typing import Any, Literal

from crosstune import UserError
from crosstune_recipes import optimizers, shared
from crosstune_recipes.conversion import Conversion, Keys
from crosstune_recipes.llama_factory import tables
from crosstune_recipes.llama_factory.data import convert_data
from crosstune_recipes.llama_factory.freezing import train_some_layers

_TRAINERS = {"sft": None, "pt": "lm", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_LOGGERS = ("tensorboard", "wandb", "mlflow")


def convert(keys: Keys, result: Conversion) -> None:
    if not keys.get("do_train", bool):
        raise UserError(
            "This recipe trains nothing, since it lacks `do_train: true`. For what else LLaMA-Factory does, "
            "see `crosstune chat`, `generate`, `evaluate` and `export`."
        )
    _objective(keys, result)
    _model(keys, result)
    convert_data(keys, result)
    _adapter(keys, result)
    shared.revision(keys, "model_revision", "model_name_or_path")
    _quantisation(keys, result)
    _steps(keys, result)
    _devices(keys, result)
    _output(keys, result)
    keys.require("ignore_pad_token_for_loss", True, why="Padding is never learned.")
    keys.lack({**tables.LACKING, **shared.TRAINER_LACKING})
    keys.note(tables.DIFFERENT)
    keys.drop({**tables.DROPPED, **shared.TRAINER_DROPPED})


def pair_loss(keys: Keys, result: Conversion) -> None:
    loss = keys.get("pref_loss", Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"], "sigmoid")
    result.put(trainer=loss if loss in ("orpo", "simpo") else "dpo", beta=keys.get("pref_beta", float, 0.1))
    if loss == "simpo":
        keys.copy(simpo_gamma=float)
    elif loss != "orpo":
        result.put(loss_type=loss, label_smoothing=keys.get("dpo_label_smoothing", float) or None)
        keys.copy(ld_alpha=float)
    if weight := keys.get("pref_ftx", float):
        if result.config["trainer"] == "dpo":
            result.put(loss_type=[loss, "sft"], loss_weights=[1.0, weight])
        else:
            keys.refuse("pref_ftx", "Only DPO takes a likelihood term.")


def _objective(keys: Keys, result: Conversion) -> None:
    stage = keys.get("stage", str, "sft")
    if stage not in _TRAINERS:
        keys.refuse(
            "stage", f"The stages that convert are {', '.join(_TRAINERS)}. For RL, see `trainer: grpo`."
        )
    result.put(trainer=_TRAINERS.get(stage))
    if stage == "sft" and keys.get("use_dft_loss", bool):
        result.put(trainer="dft")
    elif stage == "dpo":
        pair_loss(keys, result)
    elif stage == "rm":
        result.put(disable_dropout=False)
    elif stage == "kto":
        result.put(
            beta=keys.get("pref_beta", float, 0.1),
            desirable_weight=keys.get("kto_chosen_weight", float),
            undesirable_weight=keys.get("kto_rejected_weight", float),
        )
        keys.lack({"pref_ftx": "Only DPO takes a likelihood term."})


def _model(keys: Keys, result: Conversion) -> None:
    shared.model(keys, "model_name_or_path")
    special = keys.names("add_special_tokens")
    result.put(
        from_scratch=keys.get("train_from_scratch", bool) or None,
        router_aux_loss_coef=keys.get("moe_aux_loss_coef", float),
        added_tokens=keys.names("add_tokens") or None,
        special_tokens={"additional_special_tokens": special} if special else None,
    )


def _adapter(keys: Keys, result: Conversion) -> None:
    kind, adapters = keys.get("finetuning_type", str, "lora"), keys.names("adapter_name_or_path")
    if kind == "freeze":
        train_some_layers(keys, spread=keys.get("use_llama_pro", bool, False))
        if result.config.get("freeze_projector") is False:
            keys.refuse("freeze_multi_modal_projector", "Remove it, and exempt the projector in `freeze`.")
    elif kind not in ("lora", "full"):
        keys.refuse("finetuning_type", shared.ONLY_LORA)
    elif len(adapters) > 1 or (adapters and keys.get("create_new_adapter", bool)):
        keys.refuse(
            "adapter_name_or_path", "Merge with `crosstune export` first, and give the result as the model."
        )
    elif adapters:  # It has its own settings, and names its base.
        result.put(model=adapters[0])
    elif kind == "lora":
        rank, targets = keys.get("lora_rank", int, 8), keys.names("lora_target")
        result.put(
            lora_r=rank,
            lora_alpha=keys.get("lora_alpha", int, 2 * rank),
            lora_dropout=keys.get("lora_dropout", float) or None,
            use_rslora=keys.get("use_rslora", bool) or None,
            use_dora=keys.get("use_dora", bool) or None,
            modules_to_save=keys.names("additional_target") or None,
        )
        shared.lora_targets(result, None if targets in ([], ["all"]) else targets)


def _quantisation(keys: Keys, result: Conversion) -> None:
    if (bits := keys.get("quantization_bit", int)) is None:
        return
    keys.require("quantization_method", "bnb", "bitsandbytes", why="`load_in_4bit` uses bitsandbytes.")
    if bits == 4:
        result.put(load_in_4bit=True)
        keys.require("quantization_type", "nf4", why="`load_in_4bit` uses NF4.")
        if keys.get("double_quantization", bool, True):
            result.differs(shared.NO_DOUBLE_QUANT)
    elif bits == 8:
        keys.result.differs(f"{keys.quote('quantization_bit')}: {shared.NO_8BIT}")
    else:
        keys.refuse("quantization_bit", "Base weights have 4 bits, or are unquantised.")


def _steps(keys: Keys, result: Conversion) -> None:
    per_device = keys.get("per_device_train_batch_size", int, 8)
    shared.batch(result, per_device, keys.get("gradient_accumulation_steps", int, 1))
    shared.length(keys, "num_train_epochs", 3.0)
    result.put(learning_rate=keys.get("learning_rate", float, 5e-5))
    steps, ratio = keys.get("warmup_steps", int | float), keys.get("warmup_ratio", float)
    optimizers.schedule(keys, "lr_scheduler_type", "linear", steps or ratio)
    optimizers.optimizer(keys, "optim")
    if optimizers.lora_plus(keys):
        keys.drop({"use_muon": "LLaMA-Factory doesn't use it with LoRA+"})
    elif keys.get("use_muon", bool):
        optimizers.muon(result)
    shared.neftune(keys)


def _devices(keys: Keys, result: Conversion) -> None:
    bf16, pure_bf16, fp16 = (keys.get(key, bool) for key in ("bf16", "pure_bf16", "fp16"))
    result.put(precision="bf16" if bf16 or pure_bf16 else "fp16" if fp16 else "fp32")
    if pure_bf16:
        result.differs(
            "`pure_bf16`: trained weights and the optimiser's state stay fp32, and take more memory."
        )
    keys.require("mixed_precision", "bf16_mixed", why="Say it with `bf16` or `fp16`.")
    shared.sharding(keys, bool(keys.get("fsdp", Any)))
    shared.parallelism(
        keys, "context_parallel_size", "tensor_model_parallel_size", "pipeline_model_parallel_size"
    )


def _output(keys: Keys, result: Conversion) -> None:
    keys.copy(output_dir=str, overwrite_output_dir=bool, run_name=str)
    keys.copy(push_to_hub=bool, hub_model_id=str, hub_private_repo=bool)
    shared.cadence(keys, eval_steps=None, save_steps=None)
    shared.early_stopping(keys, "early_stopping_steps")
    shared.resume(keys)
    loggers = keys.names("report_to")
    result.put(report_to=[name for name in loggers if name in _LOGGERS] or None)
    for name in loggers:
        if name not in (*_LOGGERS, "none"):
            result.drop(f"report_to: {name}", shared.LOGGERS)
