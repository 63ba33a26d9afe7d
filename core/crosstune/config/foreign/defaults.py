"""The defaults that differ from the other projects', which a config written for them leaves unsaid."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from crosstune.config.foreign.rules import is_off

Values = Mapping[str, Any]


@attrs.frozen
class Difference:
    key: str
    here: str
    there: str
    applies: Callable[[Values], bool] = lambda _: True
    """Whether it could matter to a config, given under our keys."""


def _has_lora(values: Values) -> bool:
    return values.get("lora_r") is not None


def _is_sft(values: Values) -> bool:
    return values.get("trainer", "sft") in ("sft", "lm")


def _is_dpo(values: Values) -> bool:
    return values.get("trainer") == "dpo"


def _has_no_step_size(values: Values) -> bool:
    return values.get("per_device_train_batch_size") is None


def _counts_epochs(values: Values) -> bool:
    return values.get("max_steps") is None


_ASSISTANT = Difference("assistant_only_loss", "true", "false", _is_sft)
_OVERLONG = Difference("overlong", "stop if over a tenth of the targets would be cut", "truncate")

HUGGING_FACE = (
    _ASSISTANT,
    Difference("max_length", "the model's limit (at most 2048 with `packing`)", "1024"),
    _OVERLONG,
    Difference(
        "learning_rate", "2e-5 (2e-4 with LoRA)", "2e-5 in TRL's SFTConfig and 5e-5 in transformers", _is_sft
    ),
    Difference("learning_rate", "2e-5 (2e-4 with LoRA)", "1e-6 in TRL's DPOConfig", _is_dpo),
    Difference("lora_target_modules", "all linear layers", "PEFT's few for the family", _has_lora),
    Difference(
        "batch_size",
        "8 over all devices",
        "8 on each",
        lambda values: _has_no_step_size(values) and values.get("gradient_accumulation_steps") is None,
    ),
    Difference("precision", "bf16 where it is fast", "bf16 in TRL and fp32 in transformers"),
    Difference("logging_steps", "1", "10 in TRL and 500 in transformers"),
    Difference("hub_private_repo", "true", "public", lambda values: not is_off(values.get("push_to_hub"))),
)

EASYDEL = (
    _ASSISTANT,
    Difference("add_special_tokens", "true", "false"),
    _OVERLONG,
    Difference("truncation_side", "right", "left (`keep_end`)"),
    Difference("batch_size", "8", "32", _has_no_step_size),
    Difference("num_train_epochs", "3", "10", _counts_epochs),
    Difference("learning_rate", "2e-4 with LoRA", "2e-5", _has_lora),
    Difference("lr_scheduler_type", "linear", "constant"),
    Difference("weight_decay", "0", "0.01"),
    Difference("max_grad_norm", "1.0", "no clipping"),
    Difference("resume", "false", "true"),
    Difference("report_to", "none", "wandb"),
    Difference("logging_steps", "1", "10"),
    Difference("save_steps", "500", "only at the end"),
)


def differing(values: Values, *, easydel: bool) -> str | None:
    """A notice of the differences that `values` leaves to the default."""
    lines = [
        f"\n  {each.key}: {each.here}; there, {each.there}"
        for each in (EASYDEL if easydel else HUGGING_FACE)
        if values.get(each.key) is None and each.applies(values)
    ]
    whose = "EasyDeL's" if easydel else "TRL's and transformers'"
    return f"These defaults differ from {whose}:{''.join(lines)}" if lines else None
