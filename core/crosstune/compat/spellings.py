"""Other tools' values for keys that we share: `max_steps: -1`, `optim: adamw_torch`, `report_to: none`."""

from enum import Enum
from typing import Any

from crosstune.registry import all_entries

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused", "adamw_hf")
_ADAMW_ELSEWHERE = ("adamw_apex_fused", "paged_adamw_32bit")
_ADAMW_8BIT = ("adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit")

SPELLINGS: dict[str, dict[str, Any]] = {
    "max_steps": {"-1": None},
    "save_total_limit": {"-1": None, "0": None},
    "optim": dict.fromkeys(_ADAMW + _ADAMW_ELSEWHERE, "adamw") | dict.fromkeys(_ADAMW_8BIT, "adamw_8bit"),
    "init_lora_weights": dict.fromkeys(("true", "True"), "default"),
    "lr_scheduler_type": {"none": "constant"},
    "report_to": {"none": ()},
    "max_grad_norm": {"None": 0.0},
}

JAX_PLATFORMS = ("cpu", "gpu", "tpu")
"""What EasyDeL's `backend` names."""

NULL_IS_UNSET = {"output_dir", "backend", "report_to", "save_steps", "hub_private_repo"}
NULL_IS_UNSET |= {"gradient_checkpointing", "completion_only_loss", "lora_target_parameters"}

_ONE_OF_A_LIST = ("report_to", "loss_type")


def respelled(key: str, value: Any) -> Any:
    if key in _ONE_OF_A_LIST and isinstance(value, list) and len(value) == 1:
        value = value[0]
    if key not in SPELLINGS or not isinstance(value, str | int | None):
        return value
    value = plain_value(value)
    if key == "optim" and value in _ADAMW_8BIT and is_a_plugins_optimizer(value):
        return value
    return SPELLINGS[key].get(str(value), value)


def is_a_plugins_optimizer(name: str) -> bool:
    return any(
        (each.category, each.name, each.yields) == ("optimizer", name, False) for each in all_entries()
    )


def plain_value(value: Any) -> Any:
    """An enum as its string, since transformers' strategies, schedulers and optimisers are enums."""
    return value.value if isinstance(value, Enum) and isinstance(value, str) else value
