"""Converts a recipe for LLaMA-Factory's second trainer (`USE_V1=1`), which has its own keys and defaults."""

from pathlib import Path
from typing import Any, Literal

from crosstune import UserError
from crosstune_recipes import optimizers, shared
from crosstune_recipes.conversion import Conversion, Keys
from crosstune_recipes.files import read_mapping
from crosstune_recipes.llama_factory.freezing import train_some_layers
from crosstune_recipes.llama_factory.recipe import pair_loss
from crosstune_recipes.sources import Source, entry, put_sources

_DROPPED = {
    "kernel_config flash_attn full_determinism": shared.KERNELS,
    "enable_activation_checkpointing init_config": shared.MEMORY,
    "batching_workers": shared.LOADING,
    "dp_size mp_*_size cp_mode": shared.DEVICES,
    "save_ckpt_as_hf": shared.SAVING,
    "sample_backend max_new_tokens": "It is for serving",
    "pref_beta pref_loss pref_ftx simpo_gamma dpo_label_smoothing": shared.TUNES,
}


def convert(keys: Keys, result: Conversion) -> None:
    shared.model(keys, "model")
    keys.require("model_class", "llm", why="Only recipes for causal language models convert.")
    put_sources(result, _sources(keys, "train_dataset"), _sources(keys, "eval_dataset"))
    result.put(max_length=keys.get("cutoff_len", int, 2048), overlong="truncate")
    result.put(chat_template=keys.get("custom_chat_template", str))
    _adapter(keys.section("peft_config"), result)
    _steps(keys, result)
    _devices(keys, result)
    keys.copy(output_dir=str, logging_steps=int, save_steps=int, save_total_limit=int)
    result.put(save_steps="epoch" if keys.get("save_epochs", float) else None)
    shared.resume(keys)
    keys.lack({"lr_scheduler_config": "Remove it, and set `lr_scheduler_type` in the converted config."})
    keys.drop(_DROPPED)


def _sources(keys: Keys, key: str) -> list[Source]:
    """The key names a YAML file that describes datasets, or else data in LLaMA-Factory's own format."""
    if (path := keys.get(key, str)) is None:
        return []
    try:
        described = read_mapping(Path(path)) if path.endswith(".yaml") else {key: {"path": path}}
    except UserError as error:
        keys.refuse(key, f"{error} Paths start at the working folder.")
        return []
    datasets = Keys(described, keys.result, f"{path}: ")
    return [_source(datasets.section(str(name)), keys) for name in described]


def _source(keys: Keys, recipe: Keys) -> Source:
    result, converter = keys.result, keys.get("converter", Literal["alpaca", "sharegpt", "pair"])
    if converter == "alpaca":
        result.differs("A blank line joins an instruction and its input. In LLaMA-Factory, nothing does.")
    elif converter == "pair":
        pair_loss(recipe, result)
    else:
        result.differs(
            "A chat is one sample. LLaMA-Factory makes one of each reply, so its epochs are longer."
        )
    if (size := keys.get("size", int)) is not None:
        result.differs(f"{keys.quote('size')} takes the first rows, not a random draw with repeats.")
    split = keys.get("split", str, "train")
    keys.drop({"source": "A path says whether it is local"})
    result.put(streaming=keys.get("streaming", bool) or None)
    details = {
        "split": None if split == "train" else split,
        "max_rows": size,
        "weight": keys.get("weight", float),
    }
    source = Source([entry(keys.get("path", str, ""), **details)])
    if converter is None:
        source.reads, source.transform = "messages", "typed_parts"
        _images(recipe, result)
    return source


def _images(keys: Keys, result: Conversion) -> None:
    """For rows that may have some."""
    result.put(image_folder=".")
    if keys.peek("peft_config") is None:
        result.put(freeze_vision=False)
    else:
        result.differs("If the model has an image tower, it is left alone. See `freeze_vision`.")


def _adapter(keys: Keys, result: Conversion) -> None:
    if (kind := keys.get("name", str)) == "lora":
        result.put(
            lora_r=keys.get("r", int, 8),
            lora_alpha=keys.get("lora_alpha", int, 16),
            lora_dropout=keys.get("lora_dropout", float, 0.05),
            use_rslora=keys.get("use_rslora", bool) or None,
            use_dora=keys.get("use_dora", bool) or None,
            modules_to_save=keys.names("modules_to_save") or None,
        )
        targets = keys.names("target_modules")
        shared.lora_targets(result, None if targets in ([], ["all"]) else targets)
        keys.lack({"adapter_name_or_path": "Give the adapter as the model."})
    elif kind == "freeze":
        train_some_layers(keys)
        keys.drop({"cast_trainable_params_to_fp32": "Trained weights are always fp32"})
    elif kind is not None:
        keys.refuse("name", shared.ONLY_LORA)
        keys.drop({"*": shared.TUNES})


def _steps(keys: Keys, result: Conversion) -> None:
    per_device, whole = keys.get("micro_batch_size", int, 1), keys.get("global_batch_size", int)
    if whole is None:
        shared.batch(result, per_device, 1)
    result.put(batch_size=whole)
    strategies = Literal["normal", "padding_free", "dynamic_batching", "dynamic_padding_free"]
    if keys.get("batching_strategy", strategies, "normal").startswith("dynamic"):
        result.put(packing=True)
        result.differs(
            "Dynamic batches become packed rows: a step has the same budget of tokens, but other samples."
        )
    shared.length(keys, "num_train_epochs", 3.0)
    # Its AdamW has torch's default decay.
    result.put(
        learning_rate=keys.get("learning_rate", float, 1e-4), lr_scheduler_type="constant", weight_decay=0.01
    )
    result.differs("Biases and norms never decay. In LLaMA-Factory they do.")
    keys.copy(max_grad_norm=float, seed=int)
    if keys.peek("optim_config"):
        _muon(keys.section("optim_config"), result)


def _muon(keys: Keys, result: Conversion) -> None:
    if keys.get("name", str) != "muon":
        keys.refuse("name", optimizers.OPTIMIZERS)
    elif "lora_r" in result.config:
        keys.refuse("name", "LLaMA-Factory gives an adapter AdamW in any case. Remove `optim_config`.")
    beta1, beta2 = keys.get("adamw_betas", tuple[float, float], (0.9, 0.95))
    result.put(weight_decay=keys.get("wd", float, 0.1), adam_beta1=beta1, adam_beta2=beta2)
    result.put(adam_epsilon=keys.get("adamw_eps", float))
    for key, ours in {"momentum": 0.95, "nesterov": True, "ns_steps": 5}.items():
        keys.require(key, ours, why="Muon has Nesterov's momentum of 0.95, and five iterations.")
    keys.drop({"lr": "LLaMA-Factory replaces it with `learning_rate`"})
    optimizers.muon(result)


def _devices(keys: Keys, result: Conversion) -> None:
    result.put(
        precision="bf16" if keys.get("bf16", bool, True) else "fp32",
        ddp_timeout=keys.get("dist_timeout", int),
    )
    quantisation = keys.section("quant_config")
    quantisation.require("name", "bnb", "auto", why="`load_in_4bit` uses bitsandbytes.")
    if (bits := quantisation.get("quantization_bit", Literal[4, 8])) == 8:
        result.differs(f"{quantisation.quote('quantization_bit')}: {shared.NO_8BIT}")
    result.put(load_in_4bit=True if bits == 4 else None)
    shared.sharding(keys, bool(keys.get("dist_config", dict[str, Any])))
    shared.parallelism(keys, "cp_size")
