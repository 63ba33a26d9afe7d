"""LLaMA-Factory's recipes. Start at `recipe.convert`."""
