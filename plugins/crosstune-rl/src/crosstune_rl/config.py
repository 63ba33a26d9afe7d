"""The keys of `grpo` and `rloo`, with the names and defaults of TRL 1.20."""

import logging
from typing import Any, ClassVar, Literal

import attrs

from crosstune import TrainerConfig, UserError, option, options
from crosstune.compat import ForeignKeys
from crosstune_rl.foreign import FOREIGN_KEYS

logger = logging.getLogger(__name__)

Correction = Literal["sequence_mask", "sequence_truncate", "token_mask", "token_truncate"]


def _incidental(default: Any, help: str, **bounds: Any) -> Any:
    return option(default=default, help=help, alters_run=False, **bounds)


@options
class PolicyConfig(TrainerConfig):
    """Reinforcement learning"""

    foreign_keys: ClassVar[ForeignKeys] = FOREIGN_KEYS

    learning_rate: float | None = option(default=1e-6, help="The peak rate. LoRA needs more.", at_least=0)
    metric_for_best_model: str | None = _incidental("reward", "What the best evaluation has most of.")
    reward_funcs: tuple[Any, ...] = option(default=(), help="Names, `file.py:function` or reward models.")
    reward_weights: tuple[float, ...] | None = option(default=None, help="One for each. Default: all 1.")
    num_generations: int = option(default=8, help="Replies to a prompt.", at_least=2)
    num_generations_eval: int | None = _incidental(None, "In an evaluation. Default: the same.", at_least=1)
    max_completion_length: int = option(default=512, help="Tokens, tools' results included.", at_least=1)
    max_prompt_length: int | None = option(default=None, help="With that, gives `max_length`.", at_least=1)
    temperature: float = option(default=1.0, help="Of sampling, and of the loss.", above=0)
    top_k: int | None = option(default=0, help="Sample from this many likeliest tokens. 0: all.", at_least=0)
    top_p: float = option(default=1.0, help="Sample from the tokens that hold this much.", above=0)
    min_p: float | None = option(default=None, help="Of the likeliest token's chance.", at_least=0, below=1)
    repetition_penalty: float = option(default=1.0, help="Above 1, makes seen tokens less likely.", above=0)
    total_batch_size: int | None = option(default=None, help="`batch_size`, in prompts.", at_least=1)
    generation_batch_size: int | None = option(
        default=None, help="Replies sampled at once: a multiple of `batch_size`.", at_least=1
    )
    steps_per_generation: int | None = option(default=None, help="The same, in device batches.", at_least=1)
    num_iterations: int = option(default=1, help="How often each reply is trained on.", at_least=1)
    beta: float = option(default=0.0, help="The weight of the KL to the model as it was loaded.", at_least=0)
    epsilon: float = option(default=0.2, help="Ratios are clipped at 1 less this.", at_least=0)
    epsilon_high: float | None = option(
        default=None, help="And at 1 plus this. Default: `epsilon`. In cispo, the cap itself: 5.", at_least=0
    )
    mask_truncated_completions: bool = option(default=False, help="Don't learn from replies that were cut.")
    log_completions: bool = _incidental(False, "Write every reply to completions.jsonl.")

    tools: tuple[Any, ...] | None = option(default=(), help="Functions that the model may call.")
    environment_factory: Any = option(default=None, help="Makes an environment, or {name: factory}.")
    rollout_func: Any = option(default=None, help="Samples the replies itself.")
    max_tool_calling_iterations: int | None = option(default=None, help="Rounds of calls.", at_least=0)
    tool_timeout: float = option(default=60.0, help="Seconds until a call counts as failed.", above=0)

    sampler: Any = option(default="builtin", help="builtin, vllm or a plugin's, or {name, options}.")
    use_vllm: bool = option(default=False, help="With `vllm_mode: server`, the same as `sampler: vllm`.")
    vllm_mode: Literal["colocate", "server"] = option(default="colocate", help="colocate is `builtin`.")
    vllm_server_base_url: str | None = _incidental(None, "Default: from the next two keys.")
    vllm_server_host: str = _incidental("localhost", "Of the server.")
    vllm_server_port: int = _incidental(8000, "Of the server.", at_least=1)
    vllm_server_timeout: float = _incidental(240.0, "Seconds to wait for each answer.", above=0)
    vllm_importance_sampling_correction: bool = option(
        default=True, help="Weigh an outside sampler's replies by their chance here over their chance there."
    )
    vllm_importance_sampling_mode: Correction = option(
        default="sequence_mask", help="What has a weight, and what happens to one that is out of bounds."
    )
    vllm_importance_sampling_clip_min: float | None = option(default=None, help="A bound.", at_least=0)
    vllm_importance_sampling_clip_max: float | None = option(default=3.0, help="The other.", above=0)


@options
class GRPOConfig(PolicyConfig):
    """GRPO"""

    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo"] = option(
        default="dapo", help="How ratios are bounded, and what the loss is divided by."
    )
    importance_sampling_level: Literal["token", "sequence"] = option(
        default="token", help="sequence gives each reply one ratio, as GSPO does."
    )
    scale_rewards: Literal["group", "batch", "none"] | bool = option(
        default="group", help="Whose standard deviation divides the advantages."
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = option(
        default="sum_then_normalize", help="The second standardises each reward within its group first."
    )
    delta: float | None = option(default=None, help="Caps ratios where the advantage is negative.", above=0)
    sapo_temperature_pos: float = option(default=1.0, help="Of sapo's gate, for good replies.", above=0)
    sapo_temperature_neg: float = option(default=1.05, help="For bad ones.", above=0)
    use_bias_correction_kl: bool = option(default=True, help="Weigh each token's KL by its ratio.")

    @property
    def variant(self) -> str:
        return self.loss_type


@options
class RLOOConfig(PolicyConfig):
    """RLOO"""

    variant: ClassVar[str] = "rloo"

    num_generations: int = option(default=2, help="Replies to a prompt.", at_least=2)
    beta: float = option(default=0.05, help="The weight of the KL that is taken off the reward.", at_least=0)
    normalize_advantages: bool = option(default=False, help="Divide them by their standard deviation.")
    reward_clip_range: tuple[float, float] | None = option(default=None, help="The least and the most.")


def resolved(config: Any, given: Any) -> Any:
    """`config` with each thing said one way. `given` is as the user wrote it, before any defaults."""
    size, accumulation = config.batch_size, given.gradient_accumulation_steps or 1
    if config.total_batch_size:
        if given.batch_size or given.per_device_train_batch_size:
            raise UserError(
                "`total_batch_size` counts a step's prompts, and sizes it already. Keep one size."
            )
        size = config.total_batch_size * accumulation * config.num_generations
    if config.generation_batch_size and config.steps_per_generation:
        raise UserError("`generation_batch_size` and `steps_per_generation` say the same thing. Keep one.")
    at_once = (
        config.generation_batch_size or size * (config.steps_per_generation or accumulation) // accumulation
    )
    if not at_once or at_once % size or at_once % config.num_generations:
        raise UserError(
            f"{at_once} replies are sampled at once, which must be whole groups (`num_generations: "
            f"{config.num_generations}`) and whole steps (`batch_size: {size}`, which counts replies). "
            "Change those, or `generation_batch_size`."
        )
    if config.reward_weights is not None and len(config.reward_weights) != len(config.reward_funcs):
        raise UserError(f"`reward_weights` must have one for each of the {len(config.reward_funcs)} rewards.")
    others = [key for key in ("tools", "environment_factory", "use_vllm") if getattr(config, key)]
    if config.rollout_func and (others or config.sampler != "builtin"):
        raise UserError(
            f"A `rollout_func` samples and runs tools itself. Remove `{[*others, 'sampler'][0]}`."
        )
    least, most = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    if least and most and least >= most:
        raise UserError("`vllm_importance_sampling_clip_min` must be below `..._clip_max`.")

    changes = {"batch_size": size, "generation_batch_size": at_once, "use_vllm": False}
    if config.max_prompt_length:
        changes["max_length"] = min(
            config.max_length, config.max_prompt_length + config.max_completion_length
        )
    if config.use_vllm and config.sampler == "builtin" and config.vllm_mode == "server":
        changes["sampler"] = "vllm"
    elif config.use_vllm and config.sampler == "builtin":
        logger.info("The built-in sampler takes a colocated vLLM's place. For a server, set `sampler: vllm`.")
    unset = dict.fromkeys(["total_batch_size", "steps_per_generation", "max_prompt_length"])
    return attrs.evolve(config, **changes, **unset)
