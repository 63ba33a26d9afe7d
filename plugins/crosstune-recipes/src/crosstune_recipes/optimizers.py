"""The optimiser, its schedule and its rates, which both tools take from transformers' Trainer."""

import math
import re
from typing import Literal

import attrs

from crosstune import UserError
from crosstune_recipes.conversion import Conversion, Keys

OPTIMIZERS = "The optimisers are AdamW, with 32 or 8 bits of state, Adafactor and Muon."

_ADAMW = re.compile(
    r"(paged_|ao_)?adamw(_(torch|hf|apex|bnb|fused|xla|npu|32bit))*(_(?P<state>8bit|4bit|fp8))?"
)
_SCHEDULES = Literal["linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr"]


def optimizer(keys: Keys, key: str) -> None:
    result, name = keys.result, keys.get(key, str, "adamw")
    if name == "adafactor":
        result.put(optim=name)
    elif name == "muon":
        keys.refuse(key, "This Muon isn't ours. Remove it, and set `optim: muon` in the converted config.")
    elif not (found := _ADAMW.fullmatch(name)):
        keys.refuse(key, OPTIMIZERS)
    elif found["state"]:
        result.put(optim="adamw_8bit")
        result.differs(f"{keys.quote(key)} becomes `adamw_8bit`, which rounds its state in its own way.")
    if name.startswith("paged_"):
        result.differs("The optimiser's state is never paged out, so it stays on the device.")
    result.put(weight_decay=keys.get("weight_decay", float) or None)
    keys.copy(adam_beta1=float, adam_beta2=float, adam_epsilon=float, max_grad_norm=float, seed=int)


def muon(result: Conversion) -> None:
    """LLaMA-Factory's has the momentum, the iterations and the size of step that ours has."""
    result.put(optim="muon")
    result.differs("Experts that share one tensor get Muon, and in LLaMA-Factory AdamW.")
    if result.config.get("weight_decay"):
        result.differs("Biases and norms never decay. In LLaMA-Factory they do.")


def lora_plus(keys: Keys) -> bool:
    """Gives whether it is on. Both tools raise the rate of each B, and of any vector that is trained."""
    if not (ratio := keys.get("loraplus_lr_ratio", float)):
        return False
    config = keys.result.config
    if "lora_r" not in config:
        keys.refuse("loraplus_lr_ratio", "It needs a new adapter. To continue one, set `lr_scales` yourself.")
    patterns = ["lora_B"]
    if config.get("use_dora"):
        patterns.append("lora_magnitude_vector")
    if config.get("modules_to_save"):
        patterns.append(r"norm[^.]*\.weight$|\.bias$")
    keys.result.put(lr_scales={"|".join(patterns): ratio})
    return True


def schedule(keys: Keys, key: str, default: str, warmup: float | None) -> None:
    result = keys.result
    name, settings = keys.get(key, _SCHEDULES, default), keys.get("lr_scheduler_kwargs", dict[str, float], {})
    if "min_lr" in settings and (peak := result.config.get("learning_rate")):
        settings["min_lr_rate"] = settings.pop("min_lr") / peak
    result.put(lr_scheduler_type={"name": name, **settings} if settings else name)
    if warmup and name == "constant":
        result.drop("warmup_*", "As in transformers, the schedule `constant` has no warm-up")
    elif warmup:
        result.put(warmup_steps=warmup)


@attrs.frozen
class CosineAfterSquare:
    """Axolotl's `lr_quadratic_warmup`. It does its own warm-up, so `warmup_steps` stays 0."""

    warmup: float
    """A share of the run."""

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.warmup < 1:
            raise UserError(f"`warmup` is a share of the run, at least 0 and below 1, not {self.warmup}.")

    def __call__(self, progress: float) -> float:
        if progress < self.warmup:
            return (progress / self.warmup) ** 2
        return 0.5 * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup)))
