"""A model from `get_peft_model` is trained as its base model, with its LoRA config as `peft_config`."""

import logging
from collections.abc import Mapping
from typing import Any

from crosstune.errors import UserError

logger = logging.getLogger(__name__)


def is_peft_model(model: Any) -> bool:
    return any(cls.__name__ == "PeftModel" for cls in type(model).__mro__)


def lora_source(config: Any, model: Any, peft_config: Any) -> tuple[Mapping[str, Any], str] | None:
    """The fields of the `LoraConfig` that a trainer was given, if any, and what to call it."""
    model = getattr(config, "model", None) if model is None else model
    sources = {"`peft_config`": peft_config, "`lora_r`": config and config.lora_r}
    if is_peft_model(model):
        _check_is_new(model)
        sources["the model's adapter"] = model.active_peft_config
    if len(given := [name for name, source in sources.items() if source is not None]) > 1:
        raise UserError(f"Both {given[0]} and {given[1]} describe LoRA. Keep one.")
    if is_peft_model(model):
        return vars(model.active_peft_config), "The model's adapter"
    return None if peft_config is None else (vars(peft_config), "`peft_config`")


def base_model(model: Any) -> Any:
    """`model`, with its new adapter taken off if it has one. The backend adds that again."""
    if not is_peft_model(model):
        return model
    _check_is_new(model)
    logger.info("The model's adapter is made again with the same config, and with factors drawn from `seed`.")
    return model.unload().requires_grad_(False)


def rejoin(given: Any, trained: Any) -> None:
    """Make the script's own object the one that trains, so that it can save it or generate with it."""
    if is_peft_model(given) and is_peft_model(trained):
        vars(given).update(vars(trained))
    elif is_peft_model(given):
        logger.warning(
            "This backend trains a copy of the PEFT model, and your object is left with no adapter. Save "
            "with `trainer.save_model`."
        )


def _check_is_new(model: Any) -> None:
    parameters, name = dict(model.named_parameters()), model.active_adapter
    is_trained = any(value.any() for key, value in parameters.items() if ".lora_B." in key)
    if is_trained or len(model.peft_config) > 1:
        raise UserError(
            f"`model` has {'an adapter that is already trained' if is_trained else 'several adapters'}. To "
            "continue one, save it with `save_pretrained` and pass its folder as `model`. To resume a run, "
            "build the model as that run did."
        )
    for key, value in parameters.items():
        if value.requires_grad != (name in key.split(".")):
            raise UserError(
                f"{key} is {'trainable' if value.requires_grad else 'frozen'}, but `requires_grad` isn't "
                "read. Say what to train with `target_modules`, `modules_to_save` and `freeze`."
            )
