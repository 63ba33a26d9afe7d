"""Axolotl's `datasets`, whose `type` says how rows become tokens."""

import os
import re
from pathlib import PurePath
from typing import Any, Literal

from crosstune_recipes import shared
from crosstune_recipes.axolotl.objectives import python_name
from crosstune_recipes.conversion import Conversion, Keys
from crosstune_recipes.sources import Source, entry, put_sources
from crosstune_recipes.templates import use_template
from crosstune_recipes.transforms import STYLES

_FORMATS = ("json", "csv", "parquet", "arrow", "text")
_FILE = re.compile(r"^[/.~]|://|\.(jsonl?|csv|parquet|arrow|txt|gz|bz2|xz|zst)$")
_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_ALPACAS: dict[str, dict[str, Any]] = {
    "alpaca": {},
    "gpteacher": {"columns": {"output": "response"}},
    "oasst": {"columns": {"instruction": "INSTRUCTION", "output": "RESPONSE"}},
    "jeopardy": {
        "columns": {"instruction": "question", "input": "category", "output": "answer"},
        "output_prefix": "what is ",
    },
}
"""The types that have Alpaca's prompt, as options of `alpaca_prompt`."""
_PAIR_PROMPTS = {
    "intel": "question",
    "prompt_pairs": "prompt",
    "icr": "input",
    "ultra": None,
    "argilla_chat": None,
}
"""The prompt's column in `chatml.NAME` and `llama3.NAME`. With None, each side is a whole chat."""
_KTO_PROMPTS = {"intel": "question", "prompt_pairs": "prompt", "ultra": "prompt", "argilla": "instruction"}


def convert_data(keys: Keys, result: Conversion) -> None:
    is_stream = keys.peek("pretraining_dataset") is not None
    training = _sources(keys, "pretraining_dataset" if is_stream else "datasets")
    evaluation = _sources(keys, "test_datasets")
    if not training:
        keys.refuse("datasets", "It must list the data to train on.")
    put_sources(result, training, evaluation)
    shared.held_out(keys, "val_set_size")
    _template(keys, [source for source in training + evaluation if source.is_chat])
    if keys.get("dataset_exact_deduplication", bool):
        result.put(transforms=["dedupe", *result.config.get("transforms", [])])
        result.differs(
            "`dedupe`, of crosstune-extras, drops repeats within each dataset, and not across them."
        )

    overlong = _OVERLONG[keys.get("excess_length_strategy", Literal["drop", "truncate", "raise"], "drop")]
    if result.config.get("trainer") == "grpo":  # Here the limit holds for the prompt with its reply.
        result.put(max_prompt_length=keys.get("sequence_len", int, 512), overlong="drop")
    else:
        result.put(max_length=keys.get("sequence_len", int, 512), overlong=overlong)
    if keys.get("train_on_inputs", bool):
        result.put(assistant_only_loss=False, completion_only_loss=False)
    is_ordered = keys.get("curriculum_sampling", bool)
    keys.drop({"shuffle_*_datasets": "Each epoch takes the rows in a new order, unless `shuffle` is false"})
    keys.require("pretrain_multipack_attn", True, why="Packed samples never attend to each other.")
    result.put(
        packing=keys.get("sample_packing", bool) or None,
        streaming=keys.get("streaming", bool) or is_stream or None,
        shuffle=False if is_ordered else None,
    )


def _sources(keys: Keys, key: str) -> list[Source]:
    given = keys.get(key, list[dict[Any, Any]] | str, [])
    listed = [{"path": given}] if isinstance(given, str) else given
    default_type = "pretrain" if key == "pretraining_dataset" else None
    return [_source(Keys(each, keys.result, f"{key}[{n}]."), default_type) for n, each in enumerate(listed)]


def _source(keys: Keys, default_type: str | None) -> Source:
    source, kind = Source(_entries(keys)), keys.get("type", str | dict[str, Any], default_type)
    if keys.result.config.get("trainer") in (None, "lm"):
        _supervised(keys, source, kind)
    elif keys.result.config["trainer"] == "grpo":
        _prompts(keys, source, kind)
    else:
        _preferences(keys, source, kind)
    keys.lack(
        {"revision": "Download that revision, and give its folder.", "skip": "Use a split, as `train[N:]`."}
    )
    keys.drop({"trust_remote_code": "Datasets' scripts are never run", "preprocess_shards": shared.LOADING})
    return source


def _entries(keys: Keys) -> list[dict[str, Any]]:
    path, split = keys.get("path", str, ""), keys.get("split", str, "train")
    files, reader = keys.get("data_files", list[str] | str, []), keys.get("ds_type", str)
    shards = keys.get("shards", int, 1)
    weight = 1 / shards if shards > 1 else None
    if weight:
        keys.result.differs(
            f"{keys.quote('shards')} becomes a `weight`: as many rows, but not the same ones."
        )
    if not path:
        keys.refuse("path", "A dataset needs one.")
    is_local = bool(path in _FORMATS or os.path.exists(path) or _FILE.search(path))
    if not files and not is_local:
        return [
            entry(path, name=keys.get("name", str), split=None if split == "train" else split, weight=weight)
        ]

    files = [files] if isinstance(files, str) else files
    paths = [file if is_local else f"hf://datasets/{path}/{file}" for file in files] or [path]
    if any(each.endswith(".zst") for each in paths):
        keys.refuse(
            "data_files" if files else "path", "Zstandard files aren't read. Use gzip, or decompress them."
        )
    first_rows = re.fullmatch(r"train\[:(\d+)\]", split) if len(paths) == 1 else None
    if "[" in split and not first_rows:
        keys.refuse(
            "split", "Of local data, only the first rows of one file can be taken, as in `train[:1000]`."
        )
    details = {"max_rows": int(first_rows[1]) if first_rows else None, "weight": weight}
    if os.path.exists(path) and not files and "[" not in split and split != "train":
        return [entry(path, split=split, **details)]
    return [entry(each, format=None if PurePath(each).suffix else reader, **details) for each in paths]


def _supervised(keys: Keys, source: Source, kind: Any) -> None:
    name, _, style = str(kind).partition(":")
    if isinstance(kind, dict):
        _own_prompt(keys.section("type"), source)
    elif name in _ALPACAS and (style or "instruct") in STYLES:
        options = _ALPACAS[name] | ({"style": style} if style else {})
        source.reads = _ALPACAS[name].get("columns", {}).get("instruction", "instruction")
        source.transform = {"name": "alpaca_prompt", **options} if options else "alpaca_prompt"
    elif kind == "chat_template":
        _chat(keys, source)
        keys.result.differs(
            "A turn's last token is always learned, and in Axolotl only if it is EOS or in `eot_tokens`."
        )
    elif kind in ("completion", "pretrain"):
        source.rename(text=keys.get("field", str, keys.get("text_column", str)))
        keys.result.put(trainer="lm")
        keys.result.differs(
            "The pieces of a text over `max_length` overlap by one token, so no target is lost."
        )
    elif kind is not None:  # With no type, rows are tokens already.
        _refuse_type(keys, f"chat_template, {', '.join(_ALPACAS)}, completion, pretrain and your own format")
    if name in _ALPACAS or isinstance(kind, dict):
        keys.result.differs(shared.SEAM)


def _own_prompt(keys: Keys, source: Source) -> None:
    columns = {
        name: keys.get(f"field_{name}", str, name) for name in ("instruction", "input", "output", "system")
    }
    source.reads = columns["instruction"]
    source.transform = {
        "name": "alpaca_prompt",
        "format": keys.get("format", str, "{instruction} {input} "),
        "no_input_format": keys.get("no_input_format", str, "{instruction} "),
        **{key: text for key in ("system_prompt", "system_format") if (text := keys.get(key, str))},
        "columns": {ours: theirs for ours, theirs in columns.items() if ours != theirs},
    }


def _chat(keys: Keys, source: Source, *answers: str) -> None:
    """`answers` are further columns that hold messages."""
    column = keys.get("field_messages", str, "messages")
    source.is_chat, source.template = True, keys.get("chat_template", str)
    source.rename(messages=column, tools=keys.get("field_tools", str), system=keys.get("field_system", str))
    names = {name: keys.get(f"message_field_{name}", str, name) for name in ("role", "content")}
    names |= keys.get("message_property_mappings", dict[str, str], {})
    if (thinking := keys.get("field_thinking", str, "thinking")) != "thinking":
        names["reasoning_content"] = thinking
    names["train"] = keys.get("message_field_training", str, "train")
    roles = keys.get("roles", dict[str, list[str]], {})
    source.map_messages(
        [column, *answers],
        {theirs: ours for ours, theirs in names.items()},
        {theirs: ours for ours, listed in roles.items() for theirs in listed},
        keys.get("drop_system_message", bool, False),
    )
    own = "The assistant's turns are learned, each with the token that ends it."
    keys.require(
        "roles_to_train", ["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"], why=own
    )
    keys.require("train_on_eos", "turn", why=own)
    keys.require("train_on_eot", "turn", why=own)
    keys.lack(
        {
            "message_field_training_detail": "A turn is learned whole, or not at all.",
            "split_thinking": "Move the reasoning to each message's `reasoning_content`.",
            "chat_template_jinja": "A run has one template. Move it to the top of the recipe.",
        }
    )
    keys.drop({"template_thinking_key": "Templates get the reasoning under both of its usual names"})


def _preferences(keys: Keys, source: Source, kind: Any) -> None:
    family, _, variant = str(kind).partition(".")
    keys.result.differs(shared.SEAM)
    is_kto = keys.result.config["trainer"] == "kto"
    if kind in ("chat_template", "chat_template.default") and not is_kto:
        sides = {side: keys.get(f"field_{side}", str, side) for side in ("chosen", "rejected")}
        _chat(keys, source, *sides.values())
        source.rename(**sides)
        if source.reads != "prompt":  # Such a column would be taken in place of the messages.
            keys.result.put(ignore_keys=["prompt"])
    elif kind in ("chat_template.argilla", "chat_template.argilla_chat", "bradley_terry.chat_template"):
        source.is_chat = True
        source.rename(question="input" if family == "bradley_terry" else None)
    elif family in ("chatml", "llama3") and variant in (_KTO_PROMPTS if is_kto else _PAIR_PROMPTS):
        source.is_chat, source.template = True, family
        if is_kto:
            source.rename(question=_KTO_PROMPTS[variant], answer="completion")
        else:
            source.rename(question=_PAIR_PROMPTS[variant])
    elif kind not in (None, "passthrough.default"):
        _refuse_type(keys, "chat_template.*, bradley_terry.chat_template, and most of chatml.* and llama3.*")


def _prompts(keys: Keys, source: Source, kind: Any) -> None:
    source.is_chat = True
    if isinstance(kind, str) and "." in kind:
        source.reads = "prompt"
        source.transform = {"name": "axolotl_function", "function": python_name(kind)}
        keys.result.differs(f"`{kind}` gets an empty `cfg`, and its function gets a row but no tokenizer.")
    elif kind is not None:
        _refuse_type(keys, "none, and a function of your own")


def _refuse_type(keys: Keys, known: str) -> None:
    keys.refuse("type", f"For this objective, the types that convert are {known}.")
    keys.drop({"*": shared.TUNES})


def _template(keys: Keys, chats: list[Source]) -> None:
    result = keys.result
    if not chats:
        keys.drop({"chat_template*": "No dataset is a chat, so the model keeps its own template"})
        return
    text = keys.get("chat_template_jinja", str)
    usual = keys.get("chat_template", str, "jinja" if text else "tokenizer_default")
    name, *others = sorted({source.template or usual for source in chats})
    if others:
        result.problems.append(f"The datasets have the templates {name} and {others[0]}, and a run has one.")
    if name == "jinja":
        result.put(chat_template=text)
    elif name != "tokenizer_default":
        use_template(result, name, trims=True)
    keys.copy(chat_template_kwargs=dict[str, Any])
