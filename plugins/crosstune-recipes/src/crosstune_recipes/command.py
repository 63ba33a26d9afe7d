"""`crosstune convert`"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from crosstune import UserError
from crosstune_recipes.convert import convert
from crosstune_recipes.printing import as_yaml


def command(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="crosstune convert",
        description="Prints the crosstune config for a recipe of Axolotl or LLaMA-Factory. "
        "Run it in the folder where you would run that tool.",
    )
    parser.add_argument("file", type=Path, help="The recipe, in YAML or JSON.")
    parser.add_argument(
        "--partial", action="store_true", help="Print a config even if it must leave out part of the recipe."
    )
    given = parser.parse_args(arguments)
    result = convert(given.file)
    if result.problems and not given.partial:
        problems = "".join(f"  - {problem}\n" for problem in result.problems)
        raise UserError(
            f"{given.file} can't be converted as it is:\n{problems}"
            "Mend or remove these, or add `--partial` to print the rest."
        )
    print(as_yaml(result, given.file.name), end="")
    if (result.problems or result.differences) and not sys.stdout.isatty():
        print(f"The config's first comments say how it differs from {result.tool}'s run.", file=sys.stderr)
