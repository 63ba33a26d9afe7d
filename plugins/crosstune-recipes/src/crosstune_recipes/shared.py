"""What the tools have in common, mostly by way of transformers' Trainer."""

import os
import re
import shlex
from typing import Any, Literal

from crosstune_recipes.conversion import Conversion, Keys
from crosstune_recipes.optimizers import OPTIMIZERS

KERNELS = "Each backend chooses its own kernels"
MEMORY = "`micro_batch_tokens` and `gradient_checkpointing: auto` bound memory"
LOADING = "Data is tokenised once, cached and prefetched"
PADDING = "Samples run end to end, unpadded, and never see each other"
DEVICES = "`devices`, `sharding` and `mesh` lay out the run"
LOGGING = "metrics.jsonl gets the same fields in every run"
EVALUATION = "An evaluation gives the loss over every row"
SAVING = "Checkpoints are whole safetensors folders"
LOGGERS = "The loggers are tensorboard, wandb and mlflow, with fewer options"
TUNES = "It only tunes a feature that isn't used"
TOKEN = "The hub's token comes from HF_TOKEN or `hf auth login`"

ONLY_LORA = "The adapters are LoRA, rank-stabilised LoRA and DoRA, with PEFT's default or gaussian start."
SOME_LAYERS = "Remove it, and choose the layers with a regular expression in `lora_target_modules`."
NO_LOSS = "There is no such loss. A plugin's trainer can add one."
NO_QUANTISED = "GPTQ, AWQ and AQLM weights can't be loaded. Use the original model, with `load_in_4bit`."
NO_8BIT = "there are no 8-bit base weights, so they stay unquantised. `load_in_4bit` saves memory."
SEAM = (
    "A prompt and its reply are tokenised as one text, and not apart. With some tokenizers, the white space "
    "where they meet becomes other tokens."
)
NO_FP8 = "there is no fp8 arithmetic, so `precision` decides it."
NO_DOUBLE_QUANT = "The scales of 4-bit weights aren't quantised again, so they take a little more memory."

TRAINER_DROPPED = {
    "dataloader_num_workers dataloader_p* remove_unused_columns": LOADING,
    "group_by_length pad_to_multiple_of": PADDING,
    "gradient_checkpointing gradient_checkpointing_kwargs auto_find_batch_size low_cpu_mem_usage "
    "torch_empty_cache_steps": MEMORY,
    "tf32 torch_compile* full_determinism": KERNELS,
    "ddp_b* ddp_find_unused_parameters local_rank device_map accelerator_config ray_* fsdp_*": DEVICES,
    "debug include_*tokens_* logging_dir logging_first_step logging_strategy log_level disable_tqdm": LOGGING,
    "per_device_eval_batch_size eval_on_start eval_accumulation_steps": EVALUATION,
    "save_only_model save_safetensors hub_strategy": SAVING,
    "use_swanlab swanlab_* use_trackio trackio_*": LOGGERS,
}
TRAINER_LACKING = {
    "optim_args optim_target_modules": OPTIMIZERS,
    "label_smoothing_factor": NO_LOSS,
    "dataloader_drop_last": "An epoch's last step is short, and no row is dropped.",
    "hub_revision": "The output is pushed to the main branch.",
}


def model(keys: Keys, key: str) -> None:
    name = keys.get(key, str, "")
    keys.result.put(model=name, trust_remote_code=keys.get("trust_remote_code", bool) or None)
    if not name:
        keys.refuse(key, "It must name the model.")
    elif re.search(r"\b(gptq|awq|aqlm)\b", name, re.IGNORECASE):
        keys.refuse(key, f"By its name, this model is quantised. {NO_QUANTISED}")


def revision(keys: Keys, key: str, model_key: str) -> None:
    """Runs once the model is known. A config names no revision, so it names a folder that holds this one."""
    result, name, commit = keys.result, keys.peek(model_key), keys.get(key, str, "main")
    if commit == "main" or os.path.exists(str(name)):
        return
    if result.config["model"] != name:
        keys.refuse(key, "Download that revision, and name its folder in the adapter's config.")
        return
    folder = "./" + re.sub(r"[^\w.-]", "-", f"{name.rpartition('/')[2]}-{commit}")
    result.put(model=folder)
    result.commands.append(shlex.join(["hf", "download", name, "--revision", commit, "--local-dir", folder]))


def length(keys: Keys, key: str, epochs: float) -> None:
    epochs, steps = keys.get(key, float, epochs), keys.get("max_steps", int, 0)
    if steps > 0:
        keys.result.put(max_steps=steps)
        if keys.peek(key) is not None:
            keys.result.drop(key, "`max_steps` gives the length")
    else:
        keys.result.put(num_train_epochs=epochs)


def batch(result: Conversion, per_device: int, accumulation: int) -> None:
    result.put(per_device_train_batch_size=per_device)
    result.put(gradient_accumulation_steps=None if accumulation == 1 else accumulation)
    result.differs(
        f"{result.tool} uses every GPU, and on torch crosstune uses one. For a step of the same size, "
        f"set `devices` to their number, or set `batch_size` to {per_device * accumulation} times that in "
        "place of the sizes per device."
    )


def held_out(keys: Keys, key: str) -> None:
    if (share := keys.get(key, float, 0)) >= 1:
        keys.refuse(key, "Rows are held out by their share, not by their number. Give a share, such as 0.05.")
    elif share > 0:
        keys.result.put(eval_dataset=share)


def cadence(keys: Keys, *, eval_steps: Any, save_steps: Any) -> None:
    """The arguments are what the tool does when the recipe gives no steps."""
    result, strategies = keys.result, Literal["no", False, "steps", "epoch", "best"]
    evaluating = keys.get("eval_strategy", strategies, keys.get("evaluation_strategy", strategies))
    eval_steps = keys.get("eval_steps", int | float, "epoch" if evaluating == "epoch" else eval_steps)
    if "eval_dataset" in result.config and evaluating not in ("no", False):
        result.put(eval_steps=eval_steps or None)
    by_strategy = {"no": 0, False: 0, "epoch": "epoch", "best": result.config.get("eval_steps")}
    save_steps = keys.get("save_steps", int | float, save_steps)
    result.put(save_steps=by_strategy.get(keys.get("save_strategy", strategies), save_steps))
    keys.copy(logging_steps=int | float, save_total_limit=int, ddp_timeout=int)
    keys.copy(load_best_model_at_end=bool, metric_for_best_model=str, greater_is_better=bool)


def early_stopping(keys: Keys, key: str) -> None:
    if patience := keys.get(key, int):
        if "eval_steps" in keys.result.config:
            keys.result.put(early_stopping_patience=patience)
        else:
            keys.refuse(key, "It compares evaluations, and the recipe has none.")


def resume(keys: Keys) -> None:
    why = "Its checkpoints can't be resumed. To start from one's weights, give it as the model."
    keys.lack({"resume_from_checkpoint": why})


def sharding(keys: Keys, wanted: bool) -> None:
    keys.note(
        {"deepspeed": "the file isn't read. `sharding` takes ZeRO's place; any optimiser in it is lost."}
    )
    if wanted:
        keys.result.put(sharding="fsdp")


def parallelism(keys: Keys, context: str, *others: str) -> None:
    if (size := keys.get(context, int, 1)) > 1:
        keys.result.put(context_parallel=size)
    for key in others:
        if keys.get(key, int, 1) > 1:
            keys.result.differs(
                f"{keys.quote(key)} is dropped. Devices that shared a batch there each take their own here, "
                "so give the size of a step as `batch_size`."
            )


def neftune(keys: Keys) -> None:
    if alpha := keys.get("neftune_noise_alpha", float):
        if "trainer" in keys.result.config:
            keys.refuse("neftune_noise_alpha", "NEFTune is only for supervised runs on chats or prompts.")
        else:
            keys.result.put(trainer="neftune", neftune_noise_alpha=alpha)


def lora_targets(result: Conversion, names: list[str] | None) -> None:
    """None stands for every linear layer."""
    if names is None:
        result.differs("If the model is a mixture of experts, LoRA adapts its experts and not its routers.")
    result.put(lora_target_modules=names)
