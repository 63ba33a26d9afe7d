"""Counts how many of Axolotl's and LLaMA-Factory's own examples `crosstune convert` converts.

    python tools/convert_recipes.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT

Every YAML file under `examples/` counts, unless it is no supervised, preference or GRPO recipe by the rules
in `left_out`, which read only the file. A recipe converts if the command succeeds without `--partial`, and
what it prints passes the checks that `crosstune train` makes before it loads a model or data. Only a
model's config.json may be downloaded, to count its layers.
"""

import argparse
import contextlib
import io
import tempfile
from collections import Counter
from pathlib import Path

import yaml

from crosstune import UserError
from crosstune.api import make_trainer
from crosstune.run.preflight import check_config
from crosstune_recipes.command import command


def left_out(values: dict) -> str | None:
    if not ("base_model" in values or values.get("do_train") or "train_dataset" in values):
        return "trains nothing"
    if "pretraining_dataset" in values or values.get("stage") == "pt":
        return "pretraining"
    return "other RL" if values.get("rl") == "ebft" or values.get("stage") == "ppo" else None


def refusal(recipe: Path) -> str | None:
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
            command([str(recipe)])
    except UserError as error:
        return str(error)
    # A fault from here on is the converter's, and stops the count.
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "converted.yaml")).write_text(printed.getvalue(), "utf-8")
        check_config(make_trainer(config, {}, needs_backend=False).config)
    return None


def count(checkout: Path) -> Counter[str]:
    counts = Counter[str]()
    with contextlib.chdir(checkout):
        for recipe in sorted(Path("examples").rglob("*.y*ml")):
            if why := left_out(yaml.safe_load(recipe.read_bytes())):
                counts[f"not counted: {why}"] += 1
            elif message := refusal(recipe):
                counts["refused"] += 1
                print(message.rpartition("\n")[0] or message)
            else:
                counts["converted"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", nargs="+", type=Path)
    counted = {str(checkout): count(checkout) for checkout in parser.parse_args().checkouts}
    print()
    for name, counts in (counted | {"all": sum(counted.values(), Counter())}).items():
        total = counts["converted"] + counts["refused"]
        others = ", ".join(
            f"{number} {what}" for what, number in sorted(counts.items()) if what != "converted"
        )
        print(
            f"{name}: {counts['converted']} of {total} convert ({counts['converted'] / total:.1%}); {others}"
        )


if __name__ == "__main__":
    main()
