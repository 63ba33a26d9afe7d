"""What this package registers. Every command loads this module, so each entry is only a reference."""

from crosstune import Registry, hookimpl

TRANSFORMS = {
    "alpaca_prompt": "AlpacaPrompt",
    "map_messages": "MapMessages",
    "typed_parts": "TypedParts",
    "axolotl_function": "AxolotlFunction",
}


@hookimpl
def register(registry: type[Registry]) -> None:
    about = {"help": "Print the config for a recipe of Axolotl or LLaMA-Factory.", "topic": "Before a run"}
    registry.do_register("command", "crosstune_recipes.command:command", "convert", about, yields=True)
    schedule = "crosstune_recipes.optimizers:CosineAfterSquare"
    registry.do_register("scheduler", schedule, "cosine_after_square", yields=True)
    for name, attribute in TRANSFORMS.items():
        registry.do_register("transform", f"crosstune_recipes.transforms:{attribute}", name, yields=True)
