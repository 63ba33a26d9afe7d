"""What to write in place of a key that isn't accepted: Axolotl's, LLaMA-Factory's, and the usual guesses."""

from collections.abc import Collection

_INSTEAD = {
    "base_model model_path": "`model`",
    "adapter_name_or_path lora_model_dir": "`model`, which may be an adapter",
    "tokenizer_config tokenizer_name": "`tokenizer`",
    "overrides_of_model_config rope_scaling": "`model_overrides`",
    "train_from_scratch": "`from_scratch`",
    "stage rl": "`trainer`",
    "template": "`chat_template`, as Jinja text or a file; without it, the tokenizer's own is used",
    "chat_template_jinja": "`chat_template`",
    "enable_thinking": "`chat_template_kwargs`",
    "bos_token unk_token": "`special_tokens`",
    "tokens add_tokens additional_special_tokens": "`added_tokens`",
    "train_dataset dataset_dir": "`dataset`, with the path of each file",
    "max_samples max_train_samples": "`dataset`, as {path: ..., max_rows: N}",
    "test_datasets": "`eval_dataset`",
    "val_set_size val_size": "`eval_dataset`, as the fraction to hold out",
    "sequence_len cutoff_len max_len max_seq_len": "`max_length`",
    "excess_length_strategy": "`overlong`",
    "train_on_prompt": "`train_on_inputs`",
    "sample_packing neat_packing": "`packing`",
    "eval_sample_packing": "`eval_packing`",
    "disable_shuffling": "`shuffle`, with the opposite value",
    "micro_batch_size": "`per_device_train_batch_size`",
    "epochs num_epochs": "`num_train_epochs`",
    "lr": "`learning_rate`",
    "lr_scheduler": "`lr_scheduler_type`",
    "cosine_min_lr_ratio": "`lr_scheduler_type`, as {name: cosine_with_min_lr, min_lr_rate: X}",
    "adapter finetuning_type": "`lora_r`, which turns LoRA on; without it, all weights are trained",
    "lora_rank": "`lora_r`",
    "lora_target lora_target_linear": "`lora_target_modules`, or leave it out for all linear layers",
    "additional_target": "`modules_to_save`",
    "peft_use_rslora": "`use_rslora`",
    "peft_use_dora": "`use_dora`",
    "use_mora": "plain LoRA, as there is no MoRA",
    "peft_init_lora_weights": "`init_lora_weights`",
    "loraplus_lr_ratio": "`lr_scales`, as {lora_B: RATIO}",
    "embedding_lr embedding_lr_scale lr_groups": "`lr_scales`, as {embed_tokens: FACTOR}",
    "use_muon": "`optim: muon`",
    "unfrozen_parameters freeze_trainable_layers": '`freeze`, as [".", "!PATTERN"] to train only that',
    "peft_trainable_token_indices": "`lora_token_rows`",
    "quantization_bit": "`load_in_4bit`, for 4 bits",
    "bfloat16 float32 pure_bf16": "`precision`",
    "device": "`devices`, which is how many to use; CUDA_VISIBLE_DEVICES says which",
    "disable_gradient_checkpointing": "`gradient_checkpointing`, with the opposite value",
    "evals_per_epoch": "`eval_steps`: a number of steps, or epoch",
    "saves_per_epoch": "`save_steps`: a number of steps, or epoch",
    "early_stopping_steps": "`early_stopping_patience`",
    "auto_resume_from_checkpoints": "`resume`",
    "use_tensorboard use_mlflow wandb_project wandb_mode": "`report_to`",
}

INSTEAD = {key: ours for keys, ours in _INSTEAD.items() for key in keys.split()}

INSTALL_CONVERT = "It comes with a plugin: pip install ./plugins/crosstune-recipes"

_RECIPE_KEYS = {
    "Axolotl": {"base_model", "sequence_len", "sample_packing", "val_set_size", "adapter", "datasets"},
    "LLaMA-Factory": {"stage", "finetuning_type", "template", "cutoff_len", "dataset_dir", "model_class"},
}


def recipe_tool(keys: Collection[str]) -> str | None:
    """The tool whose recipe this is, if `crosstune convert` reads it.

    One such key may be a slip, and a trainer that the config names may have any of them as its own.
    """
    found = (tool for tool, theirs in _RECIPE_KEYS.items() if len(theirs.intersection(keys)) > 1)
    return None if "trainer" in keys else next(found, None)
