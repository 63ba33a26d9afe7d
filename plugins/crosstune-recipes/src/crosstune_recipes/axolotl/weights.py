"""Which weights a recipe of Axolotl's trains, and at what rates."""

import re
from typing import Any, Literal

from crosstune_recipes import optimizers, shared
from crosstune_recipes.conversion import Conversion, Keys

_TEXT_MODEL = re.compile(r"\^?(model\.language_model|lm_head|embed_tokens)(\.\*)?")
_SOME_ROWS = re.compile(r".\[\d*(:\d*)?\]$")


def adapter(keys: Keys, result: Conversion) -> None:
    kind = keys.get("adapter", Literal["lora", "qlora"])
    if keys.get("load_in_4bit", bool):
        result.put(load_in_4bit=True)
        result.differs(shared.NO_DOUBLE_QUANT)
    if kind is None:
        return
    if folder := keys.get("lora_model_dir", str):  # The adapter has its own settings, and names its base.
        result.put(model=folder)
        return
    if keys.peek("lora_r") is None:
        keys.refuse("adapter", "It needs `lora_r`.")
    keys.copy(lora_r=int, lora_alpha=int | float)
    keys.copy(lora_rank_pattern=dict[str, int], lora_alpha_pattern=dict[str, int | float])
    result.put(
        lora_dropout=keys.get("lora_dropout", float) or None,
        use_rslora=keys.get("peft_use_rslora", bool) or None,
        use_dora=keys.get("peft_use_dora", bool) or None,
        modules_to_save=keys.names("lora_modules_to_save") or None,
        lora_token_rows=keys.get("peft_trainable_token_indices", list[int]),
    )
    start = keys.get("peft_init_lora_weights", Any)
    if start == "gaussian":
        result.put(init_lora_weights=start)
    elif start not in (None, True, False):  # Axolotl passes no false on to PEFT.
        keys.refuse("peft_init_lora_weights", shared.ONLY_LORA)
    _targets(keys, result)


def _targets(keys: Keys, result: Conversion) -> None:
    modules = keys.get("lora_target_modules", list[str] | str, [])
    modules = [modules] if isinstance(modules, str) else modules
    parameters = keys.names("lora_target_parameters")
    if keys.get("lora_target_linear", bool) or modules == ["all-linear"]:
        shared.lora_targets(result, None)
        if {"embed_tokens", "lm_head"} & set(modules):
            keys.refuse(
                "lora_target_modules", "Beside all linear layers, use `lora_modules_to_save` for these."
            )
    elif modules or parameters:
        shared.lora_targets(result, modules)
    else:
        result.differs(
            "With no target modules, LoRA adapts every linear layer, not PEFT's few for the family."
        )
    result.put(lora_target_parameters=parameters or None)


def freezing(keys: Keys, result: Conversion) -> None:
    unfrozen = keys.get("unfrozen_parameters", list[str] | str, [])
    unfrozen = [unfrozen] if isinstance(unfrozen, str) else unfrozen
    has_adapter = keys.peek("adapter") is not None
    parts = {found and found[1] for found in map(_TEXT_MODEL.fullmatch, unfrozen)}
    is_text_model = parts - {"embed_tokens"} == {"model.language_model", "lm_head"}
    if is_text_model and has_adapter:
        result.differs("`unfrozen_parameters` is taken to freeze the image tower. Only the adapter trains.")
    elif unfrozen and not is_text_model:
        _train_only(keys, unfrozen, has_adapter)

    if keys.get("freeze_mm_modules", bool) or is_text_model:
        result.put(freeze_projector=True)
    elif keys.peek("processor_type") and has_adapter:
        result.differs(
            "LoRA leaves the image tower alone, whatever the targets. `freeze_vision: false` adapts it."
        )
    elif keys.peek("processor_type"):
        result.put(freeze_vision=False)


def _train_only(keys: Keys, patterns: list[str], has_adapter: bool) -> None:
    if has_adapter:
        keys.refuse("unfrozen_parameters", "Beside an adapter, name whole modules in `lora_modules_to_save`.")
    elif any(map(_SOME_ROWS.search, patterns)):
        keys.refuse("unfrozen_parameters", "A tensor is frozen whole, or not at all. Remove the ranges.")
    else:
        keys.result.put(freeze=[".", *(f"!{_as_searched(pattern)}" for pattern in patterns)])
        keys.result.differs(
            "`freeze` reads the names in the model's files, and Axolotl those in memory, which differ for "
            "some experts and image models. A pattern that matches nothing stops the run."
        )


def _as_searched(pattern: str) -> str:
    """Axolotl matches at the start of a name, and takes a dot as itself unless a plus follows."""
    pattern = re.sub(r"\.(?!\+)", r"\\.", pattern).removeprefix("^")
    return f"^(?:{pattern})" if "|" in pattern else f"^{pattern}"


def rates(keys: Keys, result: Conversion) -> None:
    """Runs once the learning rate and the weight decay are known."""
    if optimizers.lora_plus(keys):
        why = "Axolotl doesn't use it with LoRA+"
        keys.drop({"embedding_lr embedding_lr_scale lr_groups": why})
        if result.config.pop("weight_decay", None):
            result.drop("weight_decay", why)
        return
    peak = result.config.get("learning_rate") or 1.0
    scales = _groups(keys, peak)
    scale, rate = keys.get("embedding_lr_scale", float), keys.get("embedding_lr", float)
    if factor := scale or (rate and rate / peak):
        scales[_embeddings(result)] = factor
    result.put(lr_scales=scales or None)
    if scales and result.config.get("weight_decay"):
        result.differs("Embeddings decay. In Axolotl they don't, once any group has a rate of its own.")


def _embeddings(result: Conversion) -> str:
    """Axolotl counts among them the weight of any layer that is saved whole."""
    names = ["embed_tokens", "lm_head"]
    saved = [name for name in result.config.get("modules_to_save", []) if name not in names]
    return "|".join([*names, *(rf"{re.escape(name)}\.weight$" for name in saved)])


def _groups(keys: Keys, peak: float) -> dict[str, float]:
    """A group holds only matrices that are no embeddings. There the first match wins, and here the last."""
    factors: dict[str, float] = {}
    for number, given in enumerate(keys.get("lr_groups", list[dict[Any, Any]], [])):
        group = Keys(given, keys.result, f"lr_groups[{number}].")
        group.get("name", str)
        if (rate := group.get("lr", float)) is None:
            group.refuse("lr", "A group needs a rate.")
        factors |= dict.fromkeys(group.names("modules"), (rate or 0) / peak)
    others = f"norm|bias|{_embeddings(keys.result)}"
    return {f"^(?!.*({others})).*{re.escape(name)}": factors[name] for name in reversed(factors)}
