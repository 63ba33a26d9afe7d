"""Axolotl's keys that have no counterpart: those that don't matter, make a difference, or can't be done."""

from crosstune_recipes import optimizers, shared

DROPPED = {
    "attn_implementation *_attention flash_* flex_attn_* sdpa_varlen fused_attn_kernel "
    "gemma4_hybrid_attn_impl liger_* *cut_cross_entropy chunked_cross_entropy* lora_*_kernel use_*kernels "
    "use_s*moe dsv4_* experts_implementation tiled_mlp* llama4_linearized_experts dpo_use_liger_kernel "
    "deepcompile": shared.KERNELS,
    "activation_offloading layer_offloading selective_checkpointing gc_*steps gpu_memory_limit max_memory "
    "lora_on_cpu experimental_skip_move_to_device qlora_sharded_model_loading": shared.MEMORY,
    "dataset_prepared_path dataset_num_proc dataset_processes dataset_keep_in_memory skip_prepare_dataset "
    "push_dataset_to_hub *_multipack_buffer_size total_num_tokens": shared.LOADING,
    "pad_to_sequence_len sample_packing_* multipack_real_batches batch_flattening dpo_padding_free "
    "resize_token_embeddings_to_32x": shared.PADDING,
    "ddp world_size device use_ray resources_per_worker dp_*_size expert_parallel_* heads_k_stride "
    "ring_attn_func vllm": shared.DEVICES,
    "include_tkps profiler_* loss_watchdog_* generate_samples num_generation_samples "
    "generation_*": shared.LOGGING,
    "eval_batch_size eval_sample_packing eval_sequence_len eval_table_size eval_max_new_tokens do_*_eval "
    "eval_causal_lm_metrics bench_*": shared.EVALUATION,
    "save_first_step dynamic_checkpoint tokenizer_save_jinja_files": shared.SAVING,
    "wandb_* mlflow_* hf_mlflow_* use_comet comet_* use_otel_metrics otel_* gradio_*": shared.LOGGERS,
    "model_type tokenizer_type processor_type cls_model_config tokenizer_use_fast tokenizer_legacy "
    "num_labels lora_fan_in_fan_out is_*_derived_model": "It follows from the model's files",
    "eot_tokens": "The token that ends a turn is found from the template, and learned",
    "hf_use_auth_token": shared.TOKEN,
    "precompute_ref_log_probs": "The reference is scored once beforehand, or with LoRA is the base model",
    "merge_lora merge_method": "`crosstune export` merges an adapter",
    "lisa_step_interval lisa_layers_attribute relora_* eaft_* loraplus_lr_embedding dion_* qgalore_* "
    "jagged_restart_*_steps gptq_* torchdistx_path fp8_* peft_layers_pattern": shared.TUNES,
    "lora_r lora_alpha lora_dropout lora_target_modules lora_target_linear lora_target_parameters "
    "lora_model_dir lora_modules_to_save peft_use_rslora peft_use_dora peft_init_lora_weights "
    "lora_*_pattern": "No new adapter is made",
    "strict adam_eps eta_min full_finetune torch_dtype base_model_ignore_patterns "
    "max_packed_sequence_len": "Axolotl doesn't use it either",
}

DIFFERENT = {
    "load_in_8bit": shared.NO_8BIT,
    "fp8": shared.NO_FP8,
    "quantize_moe_experts": "experts that share one tensor stay unquantised, and take more memory.",
    "model_quantization_config*": "a quantised checkpoint is dequantised when it is loaded.",
    "bnb_config_kwargs": "`load_in_4bit` has one format, NF4.",
    "tokenizer_use_mistral_common": "the tokenizer and the template are transformers', not mistral-common's.",
    "image_size image_resize_algorithm": "the model's own processor sizes images. See `max_image_pixels`.",
}

LACKING = {
    "qat quantization use_onebitllms nvfp4_merge_aware*": "There is no quantisation-aware training.",
    "llmcompressor": "There is no training that keeps a model sparse.",
    "gptq": shared.NO_QUANTISED,
    "lisa_n_layers": "The layers that train are the same in every step. `freeze` chooses them.",
    "peft_layers_to_transform": shared.SOME_LAYERS,
    "peft relora relora_steps peft_layer_replication": shared.ONLY_LORA,
    "adam_beta3 adam_epsilon2": optimizers.OPTIMIZERS,
    "cosine_constant_lr_ratio jagged_restart_steps lr_div_factor": (
        "The schedules are constant, linear and cosine. A plugin can add one."
    ),
    "use_eaft diffusion ebft process_reward_model kd_* dpo_use_weighting trainer_cls": shared.NO_LOSS,
    "min_sample_len": "Rows aren't filtered by their length in tokens.",
    "added_tokens_overrides fix_untrained_tokens shrink_embeddings": "The vocabulary can only be added to.",
    "default_system_message": "Put the system prompt in the data, or in `chat_template`.",
    "use_pose s2_attention scaling_softmax role_boundaries "
    "processor_kwargs": "crosstune has nothing like it.",
}

HARMLESS_PLUGINS = {"CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "ExpertParallelPlugin"}
HARMLESS_PLUGINS |= {"SwanLabPlugin", "LMEvalPlugin"}
"""These change speed or reports only."""
