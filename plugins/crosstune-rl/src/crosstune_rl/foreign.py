"""The keys of TRL's and EasyDeL's RL configs that aren't ours, and the defaults that differ."""

from crosstune.compat import Difference, ForeignKeys, Ignored, Refused, Renamed

_RULES: dict[str, Renamed | Ignored | Refused] = {
    "num_return_sequences": Renamed("num_generations"),
    "reward_model_name_or_path": Renamed("reward_funcs"),
    "shuffle_dataset": Renamed("shuffle"),
    "vllm_importance_sampling_cap": Renamed("vllm_importance_sampling_clip_max"),
    "cache_implementation use_transformers_paged use_transformers_continuous_batching "
    "transformers_continuous_batching_config ds3_gather_for_generation": Ignored(
        "the built-in sampler batches continuously, within `sampling_memory_gb`"
    ),
    "vllm_model_impl vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length "
    "vllm_tensor_parallel_size vllm_group_port": Ignored("a vLLM server has its own command line"),
    "log_multimodal num_completions_to_print log_unique_prompts log_completions_hub_repo": Ignored(
        "`log_completions` writes every reply to completions.jsonl"
    ),
    "ref_logps_chunk_size completion_chunk_size logprob_vocab_chunk_size": Ignored(
        "`micro_batch_tokens` bounds memory"
    ),
    "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg entropy_coef_min entropy_coef_max "
    "entropy_coef_delta entropy_target": Ignored("it only tunes a feature that is off"),
    "entropy_coef use_adaptive_entropy max_loss_completion_tokens": Refused(),
    "off_policy_mask_threshold": Refused("", (None,)),
    "top_entropy_quantile": Refused("", (1, 1.0)),
    "cast_lm_head_to_fp32": Refused("Use `precision: fp32`."),
    "skip_apply_chat_template": Refused("A `prompt` that is a string gets no template."),
    "generation_kwargs vllm_structured_outputs_regex presence_penalty frequency_penalty": Refused(
        "Sampling takes `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`."
    ),
}
_SHARED = [
    Difference("max_length", "the model's limit", "that of the prompt and the reply together"),
    Difference("overlong", "a prompt that leaves too little room is an error", "it is kept, or cut"),
]
_EASYDEL = [
    Difference("beta", "0 in grpo", "0.04"),
    Difference("num_generations", "8 in grpo", "4"),
    Difference("max_completion_length", "512", "256"),
    Difference("learning_rate", "1e-6", "the same", lambda _: False),
    Difference("batch_size", "8 replies", "32 prompts", lambda values: "total_batch_size" not in values),
]

FOREIGN_KEYS = ForeignKeys(
    rules={key: rule for keys, rule in _RULES.items() for key in keys.split()},
    defaults={"trl": _SHARED, "easydel": _SHARED + _EASYDEL},
)
