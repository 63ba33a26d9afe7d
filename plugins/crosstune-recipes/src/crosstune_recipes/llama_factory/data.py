"""LLaMA-Factory's datasets, which a recipe names and dataset_info.json describes."""

from pathlib import Path
from typing import Any, Literal

from crosstune import UserError
from crosstune_recipes import shared
from crosstune_recipes.conversion import Conversion, Keys
from crosstune_recipes.files import read_mapping
from crosstune_recipes.sources import Source, entry, put_sources
from crosstune_recipes.templates import use_template

_OURS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "messages",
    "kto_tag": "label",
}
_OURS |= {name: name for name in ("history", "system", "tools", "images", "chosen", "rejected")}
"""The names in `columns` -> ours."""
_USUAL_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
_ROLES = {"user": "user", "assistant": "assistant", "system": "system"}
_ROLES |= {"observation": "tool", "function": "function_call"}
_READ_UNASKED = ("input", "history", "system", "tools")
"""Columns that crosstune reads if a row has them, and LLaMA-Factory only if `columns` names them."""


def convert_data(keys: Keys, result: Conversion) -> None:
    folder, named = keys.get("dataset_dir", str, "data"), set[str]()
    training, evaluation = (_sources(keys, key, folder, named) for key in ("dataset", "eval_dataset"))
    if not keys.names("dataset"):
        keys.refuse("dataset", "It must name the data to train on.")
    put_sources(result, training, evaluation)
    shared.held_out(keys, "val_size")
    keys.require(
        "mix_strategy", "concat", why="Datasets are joined. Give each a `weight` to change its share."
    )
    result.put(
        max_length=keys.get("cutoff_len", int, 2048),
        streaming=keys.get("streaming", bool) or None,
        shuffle=False if keys.get("disable_shuffling", bool) else None,
    )
    is_text, is_isolated = result.config.get("trainer") == "lm", keys.get("neat_packing", bool)
    if keys.get("packing", bool, is_text) or is_isolated:
        result.put(packing=True, packing_strategy="wrapped" if is_text else None)
        if not is_isolated:
            result.differs("Packed samples never attend to each other. In LLaMA-Factory they do.")
    if is_text:
        keys.drop({"template enable_thinking train_on_prompt": "Plain text has no template"})
        result.differs("Text ends with the tokenizer's EOS, which LLaMA-Factory's template may replace.")
    else:
        result.put(ignore_keys=[name for name in _READ_UNASKED if name not in named] or None)
        _chats(keys, result)
    _images(keys, folder, "images" in named)


def _chats(keys: Keys, result: Conversion) -> None:
    result.put(overlong="truncate")
    result.differs(
        "A row over `max_length` loses its end, or the turns that don't fit. LLaMA-Factory shortens the "
        "prompt and the reply in proportion."
    )
    if keys.get("train_on_prompt", bool):
        result.put(assistant_only_loss=False, completion_only_loss=False)
    result.differs(shared.SEAM)
    name = keys.get("template", str)
    # `qwen3_nothink` is plain ChatML, where some of those models' own templates add an empty thought.
    use_template(result, "chatml" if name == "qwen3_nothink" else name)
    if name != "llama3":
        result.differs(
            "LLaMA-Factory also learns any line break after the token that ends a turn. crosstune doesn't."
        )
    if (thinking := keys.get("enable_thinking", bool)) is not None:
        result.put(chat_template_kwargs={"enable_thinking": thinking})


def _images(keys: Keys, folder: str, present: bool) -> None:
    if not present:
        keys.drop(
            {
                "image_max_pixels media_dir freeze_vision_tower "
                "freeze_multi_modal_projector": "No data has images"
            }
        )
        return
    keys.result.put(
        image_folder=keys.get("media_dir", str, folder),
        max_image_pixels=keys.get("image_max_pixels", int, 768 * 768),
        freeze_vision=keys.get("freeze_vision_tower", bool, True),
        freeze_projector=keys.get("freeze_multi_modal_projector", bool, True),
    )


def _sources(keys: Keys, key: str, folder: str, named: set[str]) -> list[Source]:
    """`named` gathers the columns that are read."""
    names, most = keys.names(key), keys.get("max_samples", int)
    if not names or (info := _dataset_info(keys, folder, names)) is None:
        return []
    sources = []
    for name in names:
        if isinstance(info.get(name), dict):
            described = Keys(info[name], keys.result, f"dataset_info.json: {name}.")
            sources.append(source := Source([_entry(described, folder, most)]))
            named.update(_read_columns(described, source))
        else:
            keys.refuse(key, f"{folder}/dataset_info.json doesn't describe {name!r}. Add it there.")
    return sources


def _dataset_info(keys: Keys, folder: str, names: list[str]) -> dict[str, Any] | None:
    if folder == "ONLINE":
        return {name: {"hf_hub_url": name} for name in names}
    if folder.startswith("REMOTE:"):
        keys.refuse("dataset_dir", "Download that repository, and give its folder.")
        return None
    try:
        return read_mapping(Path(folder, "dataset_info.json"))
    except UserError as error:
        keys.refuse("dataset_dir", f"{error} Paths start at the working folder.")
        return None


def _entry(keys: Keys, folder: str, most: int | None) -> dict[str, Any]:
    keys.lack({"folder": "Download that folder of the repository, and give it as `file_name`."})
    if count := keys.get("num_samples", int):
        most = min(most or count, count)
        keys.result.differs(
            f"{keys.quote('num_samples')} takes the first rows, not a random draw with repeats."
        )
    split = keys.get("split", str, "train")
    if path := keys.get("hf_hub_url", str):
        keys.drop({"*_url *file_name": "The copy on the Hugging Face hub is used"})
        return entry(
            path, name=keys.get("subset", str), split=None if split == "train" else split, max_rows=most
        )
    keys.lack({"*_url": "Only files and the Hugging Face hub are read. Download it, and give `file_name`."})
    path = keys.get("cloud_file_name", str) or Path(folder, keys.get("file_name", str, "")).as_posix()
    return entry(path, max_rows=most)


def _read_columns(keys: Keys, source: Source) -> list[str]:
    """Tells `source` how to read its rows, and gives the columns that it reads, by both their names."""
    style = keys.get("formatting", Literal["alpaca", "sharegpt", "openai"], "alpaca")
    keys.get("ranking", bool)  # The trainer decides whether rows are pairs.
    columns = _USUAL_COLUMNS
    if keys.peek("columns") is not None:  # Then only those that it names are read.
        given = keys.section("columns")
        columns = {name: column for name in _OURS if (column := given.get(name, str))}
        given.lack({"videos audios": "Only text and images can be trained on."})
    if keys.result.config.get("trainer") == "lm":
        source.rename(text=columns.get("prompt"))
        return []

    unused = ["messages"] if style == "alpaca" else ["prompt", "query", "response", "history"]
    renamed = {_OURS[name]: column for name, column in columns.items() if name not in unused}
    source.rename(**renamed)
    tags = keys.section("tags")
    names = {tags.get(f"{name}_tag", str, name): name for name in ("role", "content")}
    roles = {tag: ours for name, ours in _ROLES.items() if (tag := tags.get(f"{name}_tag", str))}
    if style != "alpaca":
        held = [
            renamed.get("messages", "messages"),
            *(renamed[n] for n in ("chosen", "rejected") if n in renamed),
        ]
        source.map_messages(held, names, roles)
    elif "input" in renamed:
        keys.result.differs(
            "A blank line joins an instruction and its input. In LLaMA-Factory, one line break does."
        )
    return [*renamed, *renamed.values()]
