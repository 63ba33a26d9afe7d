"""Axolotl's recipes. Start at `recipe.convert`."""
