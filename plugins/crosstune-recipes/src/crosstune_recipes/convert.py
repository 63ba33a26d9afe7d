"""Finds which tool a recipe is for, converts it, and checks the result as `crosstune train` would."""

from pathlib import Path

from crosstune import Registry, UserError, build_component
from crosstune_recipes.axolotl import recipe as axolotl
from crosstune_recipes.conversion import Conversion, Keys
from crosstune_recipes.files import read_mapping
from crosstune_recipes.llama_factory import recipe as llama_factory
from crosstune_recipes.llama_factory import v1

_TOOLS = [
    ("Axolotl", {"base_model"}, axolotl.convert),
    ("LLaMA-Factory", {"model", "train_dataset"}, v1.convert),
    ("LLaMA-Factory", {"model_name_or_path"}, llama_factory.convert),
]
"""With the keys by which each one's recipes are known."""
_TRL_KEYS = {"dataset_name", "datasets", "use_peft"}


def convert(path: Path) -> Conversion:
    values = read_mapping(path)
    if "base_model" not in values and _TRL_KEYS & values.keys():
        raise UserError(f"{path} has TRL's keys, which `crosstune train` reads itself.")
    for tool, marks, convert_keys in _TOOLS:
        if marks <= values.keys():
            result = Conversion(tool)
            convert_keys(Keys(values, result), result)
            result.report_unread()
            _check(result)
            return result
    raise UserError(
        f"{path} is no training recipe: Axolotl's have `base_model`, and LLaMA-Factory's have "
        "`model_name_or_path`, or `model` and `train_dataset`."
    )


def _check(result: Conversion) -> None:
    config = result.config
    name = config.get("trainer", "sft")
    if not Registry.exists("trainer", name):
        plugin = {"grpo": "rl", "neftune": "extras", "dft": "extras"}.get(name, "preference")
        result.problems.append(f"It needs `trainer: {name}`: pip install ./plugins/crosstune-{plugin}")
        return
    try:
        checked = Registry.get_or_raise("trainer", name).config_class(**config)
        build_component("scheduler", checked.lr_scheduler_type)
        for transform in checked.transforms:
            build_component("transform", transform)
    except UserError as error:
        result.problems += str(error).splitlines()
    if config.get("streaming") and "max_steps" not in config:
        result.problems.append("A stream's length isn't known, so it needs `max_steps`.")
