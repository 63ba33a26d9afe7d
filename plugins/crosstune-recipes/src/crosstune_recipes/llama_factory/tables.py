"""LLaMA-Factory's keys with no counterpart: those that don't matter, make a difference, or can't be done."""

from crosstune_recipes import optimizers, shared

DROPPED = {
    "flash_attn enable_liger_kernel use_unsloth use_v1_kernels *_fusion moe_grouped_gemm upcast_* "
    "use_kv_cache use_fast_tokenizer": shared.KERNELS,
    "disable_gradient_checkpointing use_unsloth_gc use_reentrant_gc recompute_* "
    "offload_folder": shared.MEMORY,
    "overwrite_cache preprocessing_* tokenized_path cache_dir buffer_size "
    "data_shared_file_system": shared.LOADING,
    "use_mca use_megatron_bridge use_distributed_optimizer overlap_* sequence_parallel "
    "expert_model_parallel_size moe_token_dispatcher_type master_* quantization_device_map": shared.DEVICES,
    "plot_loss print_param_status *profiler* profile_modules": shared.LOGGING,
    "do_eval do_predict predict_with_generate compute_accuracy eval_num_beams "
    "eval_on_each_dataset": shared.EVALUATION,
    "export_*": "`crosstune export` writes a merged model",
    "infer_* vllm_* sglang_*": "It is for serving",
    "*_hub_token hub_token": shared.TOKEN,
    "resize_vocab": "The embeddings always follow the tokenizer",
    "video_* audio_sampling_rate use_audio_in_video": "Rows with video or sound are errors",
    "galore_* apollo_* badam_* pissa_iter pissa_convert oft_* module_dropout freeze_trainable_* "
    "freeze_extra_modules asft_alpha eaft_alpha ppo_* reward_model* kt_* fp8_* loraplus_lr_embedding "
    "pref_beta pref_loss pref_ftx simpo_gamma kto_*_weight dpo_label_smoothing quantization_method "
    "quantization_type double_quantization interleave_probs": shared.TUNES,
    "lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora use_dora "
    "create_new_adapter": "No new LoRA adapter is made",
}

DIFFERENT = {
    "fp8": shared.NO_FP8,
    "use_kt": "KTransformers isn't used, so the whole model must fit on the devices.",
    "image_min_pixels": "small images are scaled as the model's own processor scales them.",
    "tool_format": "tool calls are written as the chat template writes them.",
    "preserve_thinking": "the template decides whether earlier turns keep reasoning. See `split_turns`.",
}

LACKING = {
    "use_galore use_apollo use_badam use_adam_mini": optimizers.OPTIMIZERS,
    "pissa_init kt_use_lora_experts": shared.ONLY_LORA,
    "use_llama_pro": shared.SOME_LAYERS,
    "freeze_language_model": "Remove it, and name the text model's tensors in `freeze`.",
    "use_dft_loss use_asft_loss use_eaft_loss pref_bco_weight": shared.NO_LOSS,
    "mixture_of_depths shift_attn": "The model's layers are run as they are.",
    "rope_scaling": "Give the model's own RoPE settings in `model_overrides`.",
    "ref_model*": "The reference is the model as it is loaded.",
    "mask_history": "Every assistant turn is learned, unless the data gives it `train: false`.",
    "default_system": "Put the system prompt in the data, or in `chat_template`.",
    "new_special_tokens_config": "Tokens can't start from descriptions. List them in `add_special_tokens`.",
    "split_special_tokens image_do_pan_and_scan crop_to_patches "
    "adapter_folder": "crosstune has nothing like it.",
    "use_packed_sequences": "Set `neat_packing` in its place.",
}
