"""The loss of GRPO and its variants, for each reply. An example's `scale` holds the variant's divisor."""

from typing import Any

from crosstune import Outputs


def policy_loss(outputs: Outputs, xp: Any, config: Any, *, fresh: bool, corrects: bool) -> Any:
    """`fresh`: the weights that sampled are those being trained. `corrects`: another program sampled."""
    # RLOO has one ratio for a whole reply, and its KL is in the reward already.
    kind = config.variant
    logprobs, advantage = outputs.logprobs, outputs.spread(outputs["advantage"])
    old = outputs.stop_gradient(logprobs) if fresh else outputs["old"]
    ratio = token_ratio = xp.exp(logprobs - old)
    if kind == "rloo" or config.importance_sampling_level == "sequence":
        ratio = xp.exp(outputs.spread((outputs.sum if kind == "rloo" else outputs.mean)(logprobs - old)))

    high = config.epsilon_high
    if kind == "cispo":
        cap = 5.0 if high is None else high
        losses = -outputs.stop_gradient(xp.clip(ratio, max=cap)) * advantage * logprobs
        clipped = (ratio > cap) & (advantage > 0)
    elif kind == "sapo":
        heat = xp.where(advantage > 0, config.sapo_temperature_pos, config.sapo_temperature_neg)
        losses, clipped = -advantage * 4 / heat / (1 + xp.exp(heat * (1 - ratio))), xp.zeros_like(ratio)
    else:
        least, most = 1 - config.epsilon, 1 + (config.epsilon if high is None else high)
        clipped = ((ratio < least) & (advantage < 0)) | ((ratio > most) & (advantage > 0))
        capped = xp.clip(ratio, max=config.delta) if getattr(config, "delta", None) else ratio
        losses = -xp.minimum(capped * advantage, xp.clip(ratio, least, most) * advantage)

    gap = xp.where(xp.isnan(outputs["sampled"]), 0.0, old - outputs["sampled"])
    metrics = {"entropy": outputs.entropies, "clip_ratio": clipped, "sampling/logprob_gap": xp.abs(gap)}
    if corrects:
        weights, metrics["sampling/out_of_bounds"] = _correction(gap, outputs, xp, config)
        losses = losses * weights
    if config.beta and kind != "rloo":
        drift = outputs.reference_logprobs - logprobs
        metrics["kl"] = (xp.expm1(drift) - drift) * (token_ratio if config.use_bias_correction_kl else 1)
        losses = losses + config.beta * metrics["kl"]
    sums = {name: outputs.sum(xp.astype(each, xp.float32)) for name, each in metrics.items()}
    return outputs.sum(losses) * outputs["scale"], sums | {"tokens": outputs.lengths}


def _correction(gap: Any, outputs: Outputs, xp: Any, config: Any) -> tuple[Any, Any]:
    """[N] Each token's importance weight, and whether that was out of bounds."""
    level, _, remedy = config.vllm_importance_sampling_mode.partition("_")
    weights = xp.exp(outputs.spread(outputs.sum(gap)) if level == "sequence" else gap)
    least, most = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    bounded = xp.clip(weights, least or 0.0, most)
    return bounded if remedy == "truncate" else xp.where(bounded == weights, weights, 0.0), bounded != weights
