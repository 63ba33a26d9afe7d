"""The config keys that say which model is trained, and how much of it."""

from typing import Any, Literal

from crosstune.config.schema import Options, option, options


@options
class ModelOptions(Options):
    """Model"""

    # A resumed run compares the weights themselves, so the folder may have moved.
    model: Any = option(
        default=None,
        help="A name on huggingface.co, a folder or an adapter. With `from_scratch`, a config file too.",
        alters_run=False,
    )
    trust_remote_code: bool = option(
        default=False, help="Run Python code that comes with the model.", alters_run=False
    )
    from_scratch: bool = option(default=False, help="Take only the config of `model`, and make new weights.")
    model_type: str | None = option(default=None, help="The family, when the model's config doesn't name it.")
    model_overrides: dict[str, Any] | None = option(
        default=None, help="Fields to merge into the model's config, such as {n_layer: 4}."
    )
    freeze: tuple[str, ...] = option(
        default=(),
        help="Regular expressions for the stored names of tensors not to train. `!` exempts; the last wins.",
        yields=True,
    )
    disable_dropout: bool = option(default=False, help="Train with all dropout off, LoRA's included.")
    router_aux_loss_coef: float | None = option(
        default=None,
        help="The weight of experts' balance loss. Default: 0, unless the model has `output_router_logits`.",
        at_least=0,
        yields=True,
    )


@options
class LoraOptions(Options):
    """LoRA"""

    lora_r: int | None = option(default=None, help="The rank. Setting it turns LoRA on.", at_least=1)
    lora_alpha: float | None = option(default=None, help="The scale. Default: twice the rank.", above=0)
    lora_dropout: float | None = option(
        default=None, help="Dropout on each adapter's input. Default: 0.", at_least=0, below=1
    )
    lora_target_modules: tuple[str, ...] | None = option(
        default=None,
        help="Name endings, or one regular expression. Default: all layers and experts but head and routers.",
    )
    lora_target_parameters: tuple[str, ...] = option(
        default=(), help="Name endings of experts' or routers' weights, as PEFT's key has them.", yields=True
    )
    lora_exclude_modules: tuple[str, ...] = option(default=(), help="Likewise: layers to leave out.")
    use_rslora: bool = option(default=False, help="Scale by alpha over the root of the rank.")
    lora_rank_pattern: dict[str, int] | None = option(
        default=None,
        help="Other ranks by name ending or regular expression, as {v_proj: 32}. The first match wins.",
        yields=True,
    )
    lora_alpha_pattern: dict[str, float] | None = option(
        default=None, help="Likewise for alpha, which doesn't follow `lora_rank_pattern`.", yields=True
    )
    use_dora: bool = option(default=False, help="DoRA: also train the length of each row.", yields=True)
    init_lora_weights: Literal["default", "gaussian"] = option(
        default="default", help="How `lora_A` starts: uniform, or normal with deviation 1/rank.", yields=True
    )
    modules_to_save: tuple[str, ...] = option(default=(), help="Modules to train whole, beside the adapter.")
    lora_token_rows: tuple[int, ...] = option(
        default=(), help="Ids of tokens whose embedding and output rows are trained. Added tokens always are."
    )
