"""The defaults that differ from the other projects', whatever the trainer."""

from collections.abc import Mapping, Sequence

from crosstune.compat.rules import Difference, ForeignKeys, Tool, Values, is_off


def _has_lora(values: Values) -> bool:
    return values.get("lora_r") is not None


def _has_no_step_size(values: Values) -> bool:
    return values.get("per_device_train_batch_size") is None


def _counts_epochs(values: Values) -> bool:
    return values.get("max_steps") is None


_OVERLONG = Difference("overlong", "stop if over a tenth of the targets would be cut", "truncate")

HUGGING_FACE_DEFAULTS = (
    Difference("max_length", "the model's limit (at most 2048 with `packing`)", "1024"),
    _OVERLONG,
    Difference(
        "lora_target_modules", "all linear layers and experts", "PEFT's few for the family", _has_lora
    ),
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

EASYDEL_DEFAULTS = (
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


SHARED_DEFAULTS: Mapping[Tool, Sequence[Difference]] = {
    "trl": HUGGING_FACE_DEFAULTS,
    "easydel": EASYDEL_DEFAULTS,
}


def differing(values: Values, tool: Tool, own: ForeignKeys) -> list[str]:
    """One notice of the differences that `values` leaves to the default, if there are any."""
    mine = own.defaults.get(tool, ())
    shared = [each for each in SHARED_DEFAULTS[tool] if all(each.key != other.key for other in mine)]
    lines = [
        f"\n  {each.key}: {each.here}; there, {each.there}"
        for each in (*mine, *shared)
        if values.get(each.key) is None and each.applies(values)
    ]
    whose = "EasyDeL's" if tool == "easydel" else "TRL's and transformers'"
    return [f"These defaults differ from {whose}:{''.join(lines)}"] if lines else []
