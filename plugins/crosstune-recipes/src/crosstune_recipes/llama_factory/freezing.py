"""LLaMA-Factory's freeze tuning, which trains some of the layers, counted from either end."""

import re
from collections.abc import Sequence
from pathlib import Path

from crosstune import UserError
from crosstune_recipes.conversion import Keys
from crosstune_recipes.files import read_mapping


def train_some_layers(keys: Keys, *, spread: bool = False) -> None:
    """With `spread`, as for LLaMA Pro, they are the last of each equal part of the model."""
    modules, extra = keys.names("freeze_trainable_modules"), keys.names("freeze_extra_modules")
    try:
        layers = _layers(keys.result.config["model"], keys.get("freeze_trainable_layers", int, 2), spread)
    except UserError as error:
        keys.refuse("freeze_trainable_layers", str(error))
        return
    numbers = "|".join(map(str, layers))
    endings = [""] if "all" in modules or not modules else map(re.escape, modules)
    trained = [rf"^\D*\.({numbers})\.{ending}" for ending in endings] if layers else []
    keys.result.put(freeze=[".", *(f"!{each}" for each in (*trained, *map(re.escape, extra)))])
    keys.result.differs("Only layers are counted. LLaMA-Factory also trains any expert with such a number.")


def _layers(model: str, count: int, spread: bool) -> Sequence[int]:
    if count <= 0 and not spread:
        return range(-count)
    depth = _depth(model)
    if not spread:
        return range(max(0, depth - count), depth)
    if count <= 0 or depth % count:
        raise UserError(f"With `use_llama_pro` it must divide the model's {depth} layers.")
    return range(depth // count - 1, depth, depth // count)


def _depth(model: str) -> int:
    config = read_mapping(_config_file(model))
    config = config.get("text_config") or config
    for name in ("num_hidden_layers", "num_layers", "n_layer"):
        if isinstance(config.get(name), int):
            return int(config[name])
    raise UserError(f"The config.json of {model} doesn't say how many layers it has.")


def _config_file(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model, "config.json")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Layers are counted from the model's config.json, and {model} is no folder here, nor a "
            "repository that can be reached."
        ) from error
