"""`rl` and `reward_model`, as a trainer and its keys. Axolotl's defaults for them are TRL's."""

import os
from typing import Any, Literal

from crosstune_recipes import shared
from crosstune_recipes.conversion import Conversion, Keys

_TRAINERS = {"ipo": "dpo", "gdpo": "grpo"} | {name: name for name in ("dpo", "orpo", "simpo", "kto", "grpo")}
_GRPO_KEYS = (
    "max_completion_length num_generations generation_batch_size num_iterations reward_weights temperature "
    "top_p top_k min_p repetition_penalty epsilon epsilon_high loss_type scale_rewards "
    "importance_sampling_level mask_truncated_completions multi_objective_aggregation "
    "use_bias_correction_kl log_completions chat_template_kwargs"
)


def convert_objective(keys: Keys, result: Conversion) -> None:
    method = keys.get("rl", str)
    if keys.get("reward_model", bool):
        result.put(trainer="reward")
        keys.copy(center_rewards_coefficient=float)
    if method is None:
        return
    if method not in _TRAINERS:
        keys.refuse("rl", f"The methods that convert are {', '.join(sorted(_TRAINERS))}.")
        return
    trl = keys.section("trl")
    beta = trl.get("beta", float, keys.get("rl_beta", float, keys.get("orpo_alpha", float)))
    result.put(trainer=_TRAINERS[method], beta=beta)
    if method in ("dpo", "ipo"):
        losses = keys.names("dpo_loss_type") or ["ipo" if method == "ipo" else "sigmoid"]
        result.put(
            loss_type=losses if len(losses) > 1 else losses[0],
            loss_weights=keys.get("dpo_loss_weights", list[float]),
            label_smoothing=keys.get("dpo_label_smoothing", float),
        )
    elif method == "simpo":
        result.put(beta=0.1 if beta is None else beta, simpo_gamma=keys.get("simpo_gamma", float))
        if keys.get("cpo_alpha", float, 1.0):
            keys.refuse("cpo_alpha", "Unless it is 0, Axolotl adds a likelihood term to SimPO. Set it to 0.")
    elif method == "kto":
        result.put(
            **{key: keys.get(f"kto_{key}", float) for key in ("desirable_weight", "undesirable_weight")}
        )
    elif method in ("grpo", "gdpo"):
        result.put(multi_objective_aggregation="normalize_then_sum" if method == "gdpo" else None)
        _grpo(trl, result)


def python_name(dotted: str) -> str:
    """`module.name` as crosstune finds it: unlike Axolotl, it doesn't import from the working folder."""
    module, _, name = dotted.rpartition(".")
    file = module.replace(".", "/") + ".py"
    return f"{file}:{name}" if os.path.exists(file) or "." not in module else f"{module}:{name}"


def _grpo(trl: Keys, result: Conversion) -> None:
    rewards = [
        name if "/" in name or "." not in name else python_name(name) for name in trl.names("reward_funcs")
    ]
    if not rewards:
        trl.refuse("reward_funcs", "GRPO needs a reward.")
    result.put(reward_funcs=rewards)
    trl.copy(**dict.fromkeys(_GRPO_KEYS.split(), Any))
    if trl.get("use_vllm", bool) and trl.get("vllm_mode", Literal["server", "colocate"]) != "colocate":
        result.differs("Replies come from crosstune's own sampler. For a vLLM server, set `sampler: vllm`.")
    trl.lack(
        {
            "sync_ref_model off_policy_mask_threshold replay_buffer_size "
            "reroll_*": "GRPO here has nothing like it.",
            "generation_kwargs "
            "vllm_guided_decoding_regex": "Sampling takes only the keys of `trainer: grpo`.",
            "rollout_func": "Port it to crosstune's `rollout_func`, which samples with `trainer.learner`.",
        }
    )
    trl.drop(
        {
            "vllm_* async_prefetch prefetch_depth use_data_producer streaming_* reward_num_workers "
            "skip_zero_advantage_batches": "Replies are sampled from the current weights, in this process",
            "use_liger_loss": shared.KERNELS,
            "num_completions_to_print": shared.LOGGING,
            "ref_model_* replay_recompute_logps": shared.TUNES,
        }
    )
