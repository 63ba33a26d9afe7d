"""The config keys of a run as a whole, and the config class that every trainer's extends."""

from typing import Any, Literal, get_args

from crosstune.backend.engine import EngineOptions
from crosstune.compat.translate import AcceptsForeignKeys
from crosstune.config.schema import Options, option, options
from crosstune.data.feeds.options import FeedOptions
from crosstune.data.images.options import ImageOptions
from crosstune.data.tokens.options import EncodingOptions
from crosstune.data.tokens.tokenizer import TokenizerOptions
from crosstune.models.options import LoraOptions, ModelOptions

Changeable = Literal[
    "learning_rate", "lr_scheduler_type", "warmup_steps", "max_grad_norm", "precision", "length", "data"
]
CHANGEABLE: tuple[str, ...] = get_args(Changeable)


@options
class RunOptions(Options):
    """Run"""

    trainer: str = option(default="sft", help="A registered trainer. `crosstune plugins` lists them.")
    plugins: tuple[str, ...] = option(
        default=(), help="Python files or modules to load as plugins.", alters_run=False
    )
    output_dir: str = option(
        default="trainer_output", help="A folder, or a URL such as gs://bucket/run.", alters_run=False
    )
    overwrite_output_dir: bool = option(
        default=False,
        help="Replace crosstune's own files in an `output_dir` that isn't empty.",
        alters_run=False,
    )
    resume: bool | str = option(
        default=False,
        help="true: from the newest whole checkpoint, or afresh if there is none. Or a checkpoint's path.",
        alters_run=False,
    )
    allow_changes: tuple[Changeable, ...] = option(
        default=(),
        help=f"What may differ from the resumed checkpoint: {', '.join(CHANGEABLE)}.",
        alters_run=False,
        yields=True,
    )
    save_dtype: Literal["fp32", "bf16", "fp16"] = option(
        default="fp32", help="Of the final weights. Checkpoints are always fp32.", alters_run=False
    )
    push_to_hub: bool = option(default=False, help="Upload the output to huggingface.co.", alters_run=False)
    hub_model_id: str | None = option(
        default=None, help="The repository. Default: the name of `output_dir`.", alters_run=False
    )
    hub_private_repo: bool = option(default=True, help="Make a new repository private.", alters_run=False)
    versions: dict[str, str] | None = option(
        default=None, help="Written to run.yaml: the packages that a run used.", alters_run=False
    )


@options
class CadenceOptions(Options):
    """Logging, evaluation and checkpoints"""

    logging_steps: int | float = option(
        default=1,
        help="Log every this many steps. Below 1, a share of all steps, as in `eval_steps` and `save_steps`.",
        above=0,
        alters_run=False,
    )
    report_to: tuple[Any, ...] = option(
        default=(), help="Loggers: tensorboard, wandb, mlflow or a plugin's.", alters_run=False
    )
    run_name: str | None = option(
        default=None, help="What loggers call the run. Default: the name of `output_dir`.", alters_run=False
    )
    callbacks: tuple[Any, ...] = option(
        default=(), help="Registered callbacks, by name or as {name, options}.", alters_run=False
    )
    eval_steps: Literal["epoch"] | int | float | None = option(
        default=None,
        help="Evaluate every this many steps, as well as at the end.",
        above=0,
        alters_run=False,
    )
    sample_prompts: tuple[str, ...] = option(
        default=(), help="Prompts whose greedy replies are logged at each evaluation.", alters_run=False
    )
    sample_max_new_tokens: int = option(
        default=64, help="The longest such reply.", at_least=1, alters_run=False
    )
    eval_reward_funcs: tuple[Any, ...] = option(
        default=(),
        help="Rewards that score a reply to each evaluation row, by name or as `file.py:function`.",
        alters_run=False,
        yields=True,
    )
    eval_max_new_tokens: int = option(
        default=256, help="The longest reply that they score.", at_least=1, alters_run=False, yields=True
    )
    eval_temperature: float = option(
        default=0.0, help="Of those replies. 0 is greedy.", at_least=0, alters_run=False, yields=True
    )
    save_steps: Literal["epoch"] | int | float = option(
        default=500,
        help="Save a checkpoint every this many steps, and at the end. 0: only when interrupted.",
        at_least=0,
        alters_run=False,
    )
    save_total_limit: int | None = option(
        default=None, help="Checkpoints to keep. The best is kept as well.", at_least=1, alters_run=False
    )
    load_best_model_at_end: bool = option(
        default=False, help="Output the weights that evaluated best, not the last.", alters_run=False
    )
    metric_for_best_model: str | None = option(
        default=None, help="Default: the loss of the first evaluation set.", alters_run=False
    )
    greater_is_better: bool | None = option(
        default=None, help="Default: false for losses, errors and perplexity, else true.", alters_run=False
    )
    early_stopping_patience: int | None = option(
        default=None, help="Stop after this many evaluations with no new best.", at_least=1, alters_run=False
    )


@options
class TrainerConfig(
    CadenceOptions,
    LoraOptions,
    EngineOptions,
    FeedOptions,
    ImageOptions,
    EncodingOptions,
    TokenizerOptions,
    ModelOptions,
    RunOptions,
    AcceptsForeignKeys,
):
    """The keys that every trainer has. A trainer with keys of its own subclasses this."""
