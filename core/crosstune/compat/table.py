"""Every key of the other projects that isn't one of ours. docs/migrating.md is generated from this.

A key that a trainer's config class declares itself is never looked up here.
"""

from crosstune.compat.rules import Ignored, Refused, Renamed, Rewritten, Rule, each

_LOADING = Ignored("data is tokenised once, cached and prefetched")
_PADDING = Ignored("samples run end to end, unpadded, and never see each other")
_MEMORY = Ignored("`micro_batch_tokens` and `gradient_checkpointing` bound memory")
_KERNELS = Ignored("each backend chooses its own kernels")
_DEVICES = Ignored("`devices`, `sharding` and `mesh` lay out the run")
_LOGGING = Ignored("metrics.jsonl gets the same fields every `logging_steps`")
_SCORING = Ignored("evaluation scores every row once, every `eval_steps` and at the end")
_SAVING = Ignored("checkpoints are whole safetensors folders, written every `save_steps` and on a signal")
_COMMAND = Ignored("the command decides what is done")
_COLUMNS = Ignored("the trainer reads the columns it needs, and lists the rest")
_DEPENDENT = Ignored("it only tunes a feature that is off")
_SAMPLING = Ignored("`sample_prompts` get greedy replies at each evaluation")
_ON_CPU = Ignored("to stay on the CPU, set CUDA_VISIBLE_DEVICES= or JAX_PLATFORMS=cpu")
_OPTIMIZER = Refused("Use `adam_beta1`, `adam_beta2`, `adam_epsilon` and `lr_scales`, or a plugin's `optim`.")
_FSDP = "For several GPUs, set `devices` and, to shard the model, `sharding: fsdp`."

TRANSFORMERS: dict[str, Rule] = {
    "activation_checkpointing": Renamed("gradient_checkpointing"),
    **each("bf16 fp16", Rewritten("`precision`: the one that is true; otherwise `bf16: false` is fp32")),
    "data_seed": Renamed("seed"),
    "resume_from_checkpoint": Renamed("resume"),
    "train_sampling_strategy": Renamed(
        "shuffle", {"random": True, "group_by_length": True, "sequential": False}
    ),
    **each("eval_strategy evaluation_strategy", Rewritten("`eval_steps`: a number, `epoch` or unset")),
    "save_strategy": Rewritten("`save_steps`: a number, `epoch` or 0; `best` saves at each evaluation"),
    "warmup_ratio": Rewritten("`warmup_steps`, unless that is above 0"),
    "lr_scheduler_kwargs": Rewritten("the options of `lr_scheduler_type`"),
    "fsdp": Rewritten("`sharding: fsdp`"),
    "parallelism_config": Rewritten("its `cp_size` is `context_parallel`; the rest gets a notice"),
    "logging_dir": Rewritten("the `folder` of the tensorboard logger"),
    **each(
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_in_order "
        "dataloader_prefetch_factor dataloader_multiprocessing_context",
        _LOADING,
    ),
    **each("group_by_length length_column_name", _PADDING),
    **each(
        "activation_checkpointing_kwargs gradient_checkpointing_kwargs auto_find_batch_size use_cache "
        "torch_empty_cache_steps",
        _MEMORY,
    ),
    **each(
        "tf32 torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config full_determinism",
        _KERNELS,
    ),
    **each(
        "accelerator_config fsdp_config local_rank ddp_backend "
        "ddp_static_graph ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers",
        _DEVICES,
    ),
    **each(
        "logging_strategy logging_first_step logging_nan_inf_filter log_on_each_node log_level debug project "
        "log_level_replica disable_tqdm include_num_input_tokens_seen include_tokens_per_second "
        "skip_memory_metrics trackio_space_id trackio_bucket_id trackio_static_space_id",
        _LOGGING,
    ),
    **each(
        "per_device_eval_batch_size eval_delay eval_on_start eval_accumulation_steps eval_do_concat_batches "
        "eval_use_gather_object batch_eval_metrics include_for_metrics prediction_loss_only bf16_full_eval "
        "fp16_full_eval",
        _SCORING,
    ),
    **each(
        "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint "
        "restore_callback_states_from_checkpoint",
        _SAVING,
    ),
    **each("do_train do_eval do_predict", _COMMAND),
    **each("remove_unused_columns label_names", _COLUMNS),
    **each("use_cpu no_cuda", _ON_CPU),
    **each("hub_strategy hub_always_push", Ignored("`push_to_hub` uploads once, at the end")),
    "hub_token": Ignored("the token comes from HF_TOKEN or `hf auth login`"),
    "average_tokens_across_devices": Ignored("the loss is always the mean over the whole step"),
    **each("optim_args optim_target_modules", _OPTIMIZER),
    "label_smoothing_factor": Refused(),
    "neftune_noise_alpha": Refused("It belongs to `trainer: neftune`, of the plugin crosstune-extras."),
    "deepspeed": Refused(_FSDP),
    "dataloader_drop_last": Refused("An epoch's last step is short, and no row is dropped."),
    "ignore_data_skip": Refused("A resumed run always continues where its data stopped, at no cost."),
    "hub_revision": Refused("The output is pushed to the main branch.", ("main",)),
}

TRL: dict[str, Rule] = {
    "model_name_or_path": Renamed("model"),
    "max_seq_length": Renamed("max_length"),
    "dataset_streaming": Renamed("streaming"),
    "lora_modules_to_save": Renamed("modules_to_save"),
    "rank_pattern": Renamed("lora_rank_pattern"),
    "alpha_pattern": Renamed("lora_alpha_pattern"),
    "num_processes": Renamed("devices"),
    "truncation_mode": Renamed("truncation_side", {"keep_start": "right", "keep_end": "left"}),
    **each("dataset_name dataset_config dataset_train_split", Rewritten("`dataset: {path, name, split}`")),
    "dataset_test_split": Rewritten("the split of `eval_dataset`, when `eval_strategy` asks for one"),
    "datasets": Rewritten("`dataset`, as a list; an entry's `columns` and `fraction` are refused"),
    "test_split_size": Rewritten("`eval_dataset`, as a fraction"),
    "use_peft": Rewritten("LoRA, with TRL's `lora_r: 16`, `lora_alpha: 32` and `lora_dropout: 0.05`"),
    **each("eos_token pad_token", Rewritten("`special_tokens`")),
    "chat_template_path": Rewritten("`chat_template`, if it is a file; a tokenizer's name is refused"),
    **each(
        "dtype torch_dtype",
        Rewritten("`precision: bf16` for bfloat16 and `fp16` for float16, unless it is set"),
    ),
    "model_init_kwargs": Rewritten("its `dtype`, `revision` and the like are read as keys"),
    "env": Rewritten("environment variables, set before the backend starts"),
    **each("dataset_num_proc dataset_batch_size num_of_sequences chars_per_token", _LOADING),
    **each("padding_free pad_to_multiple_of", _PADDING),
    **each("activation_offloading low_cpu_mem_usage", _MEMORY),
    **each("attn_implementation use_liger use_liger_loss", _KERNELS),
    **each("ignore_bias_buffers device_map bnb_4bit_quant_storage", _DEVICES),
    "shuffle_dataset": Ignored("`shuffle` draws a new order each epoch, before packing"),
    "lora_task_type": Ignored("the trainer decides the task"),
    **each(
        "precompute_ref_log_probs precompute_ref_batch_size",
        Ignored("the reference is scored once beforehand, or with LoRA is the base model"),
    ),
    **each("f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps", _DEPENDENT),
    **each("beta label_smoothing", Refused("It belongs to `trainer: dpo`.", (None,))),
    "loss_type": Refused(
        "Set `trainer: dpo`, or `trainer: dft` of crosstune-extras.", ("nll", "chunked_nll")
    ),
    "reward_funcs": Refused("It belongs to `trainer: grpo`. To only score replies, use `eval_reward_funcs`."),
    "loss_weights": Refused("It belongs to `trainer: dpo`.", (None,)),
    "f_divergence_type": Refused("", ("reverse_kl",)),
    **each("ld_alpha rpo_alpha", Refused("", (None,))),
    **each("use_weighting sync_ref_model reference_free", Refused()),
    **each("max_prompt_length max_completion_length", Refused("`max_length` bounds the two together.")),
    "model_revision": Refused("Download that revision, and give its folder as `model`.", ("main",)),
    "dataset_kwargs": Refused("Tokenised rows are detected; see `add_special_tokens` and `append_eos`."),
    "load_in_8bit": Refused("Use `load_in_4bit`."),
    "bnb_4bit_quant_type": Refused("`load_in_4bit` uses nf4.", ("nf4",)),
    "use_bnb_nested_quant": Ignored("`load_in_4bit` has one format"),
    "accelerate_config": Refused(_FSDP, ("single_gpu",)),
}

EASYDEL: dict[str, Rule] = {
    "max_sequence_length": Renamed("max_length"),
    "max_training_steps": Renamed("max_steps"),
    "evaluation_steps": Renamed("eval_steps"),
    "log_steps": Renamed("logging_steps"),
    "optimizer": Rewritten("`optim`; `adafactor` and `muon` are errors, as ours size steps otherwise"),
    "scheduler": Renamed("lr_scheduler_type"),
    "clip_grad": Renamed("max_grad_norm"),
    "resume_if_possible": Renamed("resume"),
    "shuffle_train_dataset": Renamed("shuffle"),
    "shuffle_seed_train": Renamed("seed"),
    "generation_prompts": Renamed("sample_prompts"),
    "generation_max_new_tokens": Renamed("sample_max_new_tokens"),
    "wandb_name": Renamed("run_name"),
    "total_batch_size": Rewritten("`batch_size`, once multiplied by `gradient_accumulation_steps`"),
    **each("save_directory model_name", Rewritten("`output_dir`: `save_directory/model_name`")),
    "learning_rate_end": Rewritten("the `min_lr_rate` of the linear or cosine schedule"),
    "train_on_inputs": Rewritten("the opposite of `assistant_only_loss` and `completion_only_loss`"),
    **each("use_wandb wandb_entity", Rewritten("`report_to: wandb`, and its `entity`")),
    **each(
        "use_grain grain_shard_index grain_shard_count use_data_collator offload_dataset offload_device_type "
        "offload_device_index",
        _LOADING,
    ),
    **each("low_mem_usage lmhead_chunksize", _MEMORY),
    "performance_mode": _KERNELS,
    **each("auto_shard_states step_partition_spec jax_distributed_config process_zero_is_admin", _DEVICES),
    **each(
        "report_steps report_metrics log_all_workers log_grad_norms progress_bar_type track_memory verbose "
        "metrics_to_show_in_rich_pbar watchers weight_distribution_pattern weight_distribution_log_steps "
        "trainer_prefix model_parameters",
        _LOGGING,
    ),
    **each(
        "eval_batch_size max_evaluation_steps per_epoch_evaluation_steps benchmarks benchmark_interval",
        _SCORING,
    ),
    **each(
        "do_last_save save_optimizer_state save_interval_minutes save_tpu_preemption_checkpoints "
        "remove_ckpt_after_load",
        _SAVING,
    ),
    **each(
        "merge_lora_before_save merge_lora_before_tpu_preemption_save",
        Ignored("the output is the adapter, which `crosstune export` merges"),
    ),
    **each("init_tx is_fine_tuning", _COMMAND),
    **each(
        "generation_top_p generation_top_k generation_presence_penalty generation_frequency_penalty "
        "generation_repetition_penalty generation_temperature generation_do_sample generation_interval "
        "generation_num_return_sequences generation_shard_inputs generation_use_train_prompts "
        "generation_seed generation_num_prompts generation_dataset_prompt_field generation_extra_kwargs "
        "generation_config_overrides generation_preview_print generation_log_to_wandb "
        "log_training_generations_to_wandb use_esurge_generation esurge_use_tqdm esurge_hbm_utilization "
        "esurge_max_num_seqs esurge_max_num_seq_buckets esurge_min_input_pad esurge_page_size "
        "esurge_silent_mode esurge_runner_verbose esurge_max_num_batched_tokens esurge_enable_prefix_caching "
        "esurge_data_parallelism_axis",
        _SAMPLING,
    ),
    **each("quantization_group_size quantization_bits sparse_module_type force_step_start_point", _DEPENDENT),
    **each("extra_optimizer_kwargs tx_mu_dtype", _OPTIMIZER),
    "custom_scheduler": Refused("Register it as a `scheduler`, and name it in `lr_scheduler_type`."),
    "loss_config": Refused("A trainer's `loss` method defines the loss."),
    "frozen_parameters": Refused("Use `freeze`, whose patterns are searched in transformers' names."),
    "ids_to_pop_from_dataset": Refused("`columns` and `dataset_text_field` choose what is read."),
    "step_start_point": Refused("`resume` continues from a checkpoint."),
    **each("per_epoch_training_steps training_time_limit", Refused("`max_steps` bounds a run.")),
    **each(
        "aux_loss_enabled quantization_mode tensor_straight_through straight_through_emulator pruning_module "
        "sparsify_module state_apply_fn_kwarguments_to_model",
        Refused(),
    ),
}

RULES = TRANSFORMERS | TRL | EASYDEL

TRL_SCRIPT_KEYS = ("model_name_or_path", "dataset_name", "datasets")
"""These mark a config as written for `trl sft` or `trl dpo`."""
