"""Compares the tokens and targets of converted recipes with those that each tool's own code gives.

    pip install addict colorama    # which Axolotl imports
    python tools/compare_recipes.py AXOLOTL_CHECKOUT LLAMA_FACTORY_CHECKOUT

The recipes are the tools' examples, with LLaMA-Factory's demo data and with SmolLM2's tokenizer, to which
Llama 3's markers are added. Where sequences differ, the tool's code runs again with differences that the
converter printed undone, to find the fewest that explain it. The exit status is 1 if none do. Tokens after
the last target aren't compared.
"""

import argparse
import contextlib
import io
import json
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import combinations
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import yaml
from transformers import AutoTokenizer

from crosstune.cli import inspect
from crosstune_recipes.convert import convert
from crosstune_recipes.printing import as_yaml

MODEL, ROWS, IGNORE = "HuggingFaceTB/SmolLM2-135M-Instruct", 60, -100
LLAMA3_MARKERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"]
NO_LIMIT = 8192

# Words by which the converter names the differences that can be undone here.
OWN_TEMPLATE, JOIN, LINE_BREAK = "own chat template is used", "A blank line joins", "learns any line break"
END_OF_TURN, SEAM = "last token is always learned", "tokenised as one text"

AXOLOTL = {
    "llama-3/lora-1b.yml": "alpaca",
    "llama-3/instruct-lora-8b.yml": "chats",
    "llama-3/instruct-dpo-lora-8b.yml": "pairs",
    "qwen3/32b-qlora.yaml": "chats",
}
LLAMA_FACTORY = [
    "train_lora/qwen3_lora_sft.yaml",
    "train_lora/qwen3_lora_dpo.yaml",
    "extras/fp8/llama3_fp8_fsdp_sft.yaml",
]

Sequence = tuple[list[int], list[int]]
Theirs = Callable[[set[str]], Iterator[Sequence]]
"""Gives a tool's ids and labels, with some differences undone."""


def ours(recipe: dict[str, Any], folder: Path) -> tuple[list[Sequence], str]:
    """The converted recipe's sequences, and the differences that it lists."""
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = convert(folder / "recipe.yaml")
    assert not result.problems, result.problems
    (folder / "run.yaml").write_text(as_yaml(result, "recipe.yaml"))
    flags = ["--model", MODEL, "--tokenizer", str(folder), "--eval-dataset", "null", "--no-packing", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        inspect.command([str(folder / "run.yaml"), *flags])
    lines = map(json.loads, printed.getvalue().splitlines())
    return [(line["input_ids"], line["labels"]) for line in lines], " ".join(result.differences)


def axolotl(recipe: dict[str, Any], kind: str, data: Path, folder: Path) -> Theirs:
    """Points `recipe` at rows of the shape that it expects."""
    described = recipe["datasets"][0]
    rows = json.loads(
        (data / ("alpaca_en_demo.json" if kind == "alpaca" else "dpo_en_demo.json")).read_bytes()
    )
    rows = rows[:ROWS] if kind == "alpaca" else [_reshaped(row, kind, described) for row in rows[:ROWS]]
    (folder / "rows.json").write_text(json.dumps(rows))
    described = {key: value for key, value in described.items() if key != "split"}
    recipe |= {"datasets": [described | {"path": str(folder / "rows.json")}], "sequence_len": NO_LIMIT}

    def sequences(undone: set[str]) -> Iterator[Sequence]:
        config = import_module("axolotl.utils.dict").DictDefault({"train_on_inputs": False} | recipe)
        if OWN_TEMPLATE in undone:
            config.chat_template = "tokenizer_default"
        if END_OF_TURN in undone:
            config.eot_tokens = ["<|eot_id|>", "<|im_end|>"]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_special_tokens(recipe.get("special_tokens") or {})
        if kind == "pairs":  # Axolotl makes text, which TRL tokenises.
            render, _ = import_module("axolotl.prompt_strategies.dpo.chat_template").default(config)
            for texts in (render(row, tokenizer) for row in rows):
                prompt = tokenizer.encode(texts["prompt"])
                for side in ("chosen", "rejected"):
                    ids = tokenizer.encode(texts["prompt"] + texts[side])
                    if SEAM in undone:
                        ids = prompt + tokenizer.encode(texts[side])
                    yield ids, [IGNORE] * len(prompt) + ids[len(prompt) :]
            return
        if kind == "alpaca":
            prompter = import_module("axolotl.prompters").AlpacaPrompter(None)
            strategies = import_module("axolotl.prompt_tokenizers")
            strategy = strategies.AlpacaPromptTokenizingStrategy(prompter, tokenizer, False, NO_LIMIT)
        else:
            strategy = import_module("axolotl.prompt_strategies.chat_template").load(
                tokenizer, config, described
            )
        yield from ((each["input_ids"], each["labels"]) for each in map(strategy.tokenize_prompt, rows))

    return sequences


def _reshaped(row: dict[str, Any], kind: str, described: dict[str, Any]) -> dict[str, Any]:
    names = {"role": "role", "content": "content"} | described.get("message_property_mappings", {})

    def turn(given: dict[str, str]) -> dict[str, str]:
        role = {"human": "user", "gpt": "assistant"}.get(given["from"], given["from"])
        return {names["role"]: role, names["content"]: given["value"]}

    column, turns = described.get("field_messages", "messages"), list(map(turn, row["conversations"]))
    if kind == "chats":
        return {column: [*turns, turn(row["chosen"])]}
    return {column: turns, "chosen": turn(row["chosen"]), "rejected": turn(row["rejected"])}


def llama_factory(recipe: dict[str, Any], data: Path, folder: Path) -> Theirs:
    recipe |= {"dataset_dir": str(data), "max_samples": ROWS, "cutoff_len": NO_LIMIT}
    parser, converter, templates, supervised, pairwise = (
        import_module(f"llamafactory.data.{name}")
        for name in ("parser", "converter", "template", "processor.supervised", "processor.pairwise")
    )
    settings = import_module("llamafactory.hparams.data_args").DataArguments(
        **{key: recipe[key] for key in ("template", "dataset", "dataset_dir", "cutoff_len")}
    )

    def sequences(undone: set[str]) -> Iterator[Sequence]:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        template = templates.get_template_and_fix_tokenizer(tokenizer, settings)
        is_pair = recipe["stage"] == "dpo"
        kind = pairwise.PairwiseDatasetProcessor if is_pair else supervised.SupervisedDatasetProcessor
        processor = kind(template, tokenizer, None, settings)
        for described in parser.get_dataset_list(settings.dataset, settings.dataset_dir):
            align = converter.get_dataset_converter(described.formatting, described, settings)
            for row in json.loads((data / described.dataset_name).read_bytes())[:ROWS]:
                if JOIN in undone and row.get("input"):
                    row["input"] = "\n" + row["input"]
                made = processor.preprocess_dataset({key: [value] for key, value in align(row).items()})
                for side in ("chosen_", "rejected_") if is_pair else ("",):
                    ids, labels = made[f"{side}input_ids"][0], made[f"{side}labels"][0]
                    if LINE_BREAK in undone:
                        ended = [False, *(token == tokenizer.eos_token_id for token in ids[:-1])]
                        labels = [
                            IGNORE if after else label for after, label in zip(ended, labels, strict=True)
                        ]
                    yield ids, labels

    return sequences


def compare(name: str, recipe: dict[str, Any], theirs: Theirs, folder: Path) -> bool:
    decode = AutoTokenizer.from_pretrained(folder).decode

    def learned(sequence: Sequence, undone: set[str]) -> tuple[Any, Any]:
        ids, labels = sequence
        end = max((index for index, label in enumerate(labels) if label != IGNORE), default=0) + 1
        if SEAM in undone:  # The same text, in other tokens.
            return decode(ids[:end]), decode([label for label in labels[1:] if label != IGNORE])
        return ids[:end], labels[1:end]

    made, printed = ours(recipe, folder)
    named = [words for words in (OWN_TEMPLATE, JOIN, LINE_BREAK, END_OF_TURN, SEAM) if words in printed]
    for undone in (set(some) for count in range(len(named) + 1) for some in combinations(named, count)):
        if all(learned(a, undone) == learned(b, undone) for a, b in zip(made, theirs(undone), strict=True)):
            print(
                f"{name}: {len(made)} sequences are equal",
                *(f"; but for '{x}'" for x in sorted(undone)),
                sep="",
            )
            return True
    print(f"{name}: DIFFERS in a way that the converter doesn't print")
    return False


def import_only_data_code(axolotl_root: Path, llama_factory_root: Path) -> None:
    """Both packages import their trainers and kernels at once, and none of those is needed here."""
    packages = {"axolotl": axolotl_root, "axolotl.utils": axolotl_root}
    packages |= {f"llamafactory{part}": llama_factory_root for part in ("", ".data", ".hparams")}
    for name, root in packages.items():
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(root.joinpath("src", *name.split(".")))]
    sys.modules["axolotl.utils.logging"] = SimpleNamespace(get_logger=MagicMock())
    import_module("transformers.models.mllama.processing_mllama")  # Before it could take the mock for real.
    sys.modules.setdefault("torchaudio", MagicMock())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("axolotl", type=Path)
    parser.add_argument("llama_factory", type=Path)
    roots = parser.parse_args()
    import_only_data_code(roots.axolotl, roots.llama_factory)
    logging.disable(logging.WARNING)
    data, agreed = roots.llama_factory / "data", []
    with tempfile.TemporaryDirectory() as temporary:
        tokenizer, folder = AutoTokenizer.from_pretrained(MODEL), Path(temporary)
        tokenizer.add_tokens(LLAMA3_MARKERS, special_tokens=True)
        tokenizer.save_pretrained(folder)
        for name, kind in AXOLOTL.items():
            recipe = yaml.safe_load((roots.axolotl / "examples" / name).read_bytes())
            agreed.append(compare(f"Axolotl's {name}", recipe, axolotl(recipe, kind, data, folder), folder))
        for name in LLAMA_FACTORY:
            recipe = yaml.safe_load((roots.llama_factory / "examples" / name).read_bytes())
            agreed.append(
                compare(f"LLaMA-Factory's {name}", recipe, llama_factory(recipe, data, folder), folder)
            )
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
