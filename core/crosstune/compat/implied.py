"""The trainer and the backend of a config, which are needed before it can be translated.

A config for TRL names no trainer, because its command did.
"""

import logging

from crosstune.compat.rules import Values
from crosstune.compat.spellings import JAX_PLATFORMS
from crosstune.compat.table import TRL_SCRIPT_KEYS
from crosstune.config.values import convert
from crosstune.console import show_messages
from crosstune.errors import UserError
from crosstune.registry import Registry

logger = logging.getLogger(__name__)

# Here, and not in the plugin, so that it can be recommended to someone who hasn't installed it.
_DPO_KEYS = ("beta", "label_smoothing", "loss_weights", "f_divergence_type", "precompute_ref_log_probs")
_SFT_LOSSES = (None, "nll", "chunked_nll", "dft")


def trainer_name(values: Values) -> str:
    if "trainer" in values:
        return str(convert("trainer", values["trainer"], str))
    if "reward_funcs" in values:
        if not Registry.exists("trainer", "grpo"):
            raise UserError(
                "`reward_funcs` belongs to the trainer grpo. Install it: pip install ./plugins/crosstune-rl"
            )
        return "grpo"
    if (key := _dpo_key(values)) and not Registry.exists("trainer", "dpo"):
        raise UserError(
            f"`{key}` belongs to the trainer dpo. Install it: pip install ./plugins/crosstune-preference"
        )
    return "dpo" if key else "sft"


def announce_trainer(values: Values) -> None:
    """Say which trainer another tool's config gets, if it names none."""
    if "trainer" in values:
        return
    show_messages()
    if key := "reward_funcs" if "reward_funcs" in values else _dpo_key(values):
        name = trainer_name(values)
        logger.info("The config names no trainer but has `%s`, so this is `trainer: %s`.", key, name)
    elif any(key in values for key in TRL_SCRIPT_KEYS):
        logger.info("The config names no trainer, so this is sft. For `trl dpo`, add `--trainer dpo`.")


def backend_name(values: Values) -> str:
    asked: str = convert("backend", values.get("backend") or "auto", str)
    return "jax" if asked in JAX_PLATFORMS else asked


def _dpo_key(values: Values) -> str | None:
    """A key that only `trl dpo` takes."""
    found = [key for key in _DPO_KEYS if key in values]
    return "loss_type" if values.get("loss_type") not in _SFT_LOSSES else next(iter(found), None)
