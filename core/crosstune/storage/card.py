"""The model card, and uploading to the Hugging Face Hub."""

import html
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crosstune.config.files import to_yaml
from crosstune.config.secrets import without_secrets
from crosstune.errors import UserError
from crosstune.models.adapter import Adapter
from crosstune.models.base import BASE_CONFIG
from crosstune.models.heads import Head
from crosstune.models.hub import is_hub_name

logger = logging.getLogger(__name__)

CARD = "README.md"
CARD_MARK = "<!-- Written by crosstune. Delete this line to keep later runs from replacing the card. -->"
_SETTINGS = ["trainer", "backend", "precision", "batch_size", "packing", "max_length", "optim"]
_SETTINGS += ["learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "seed"]
_SETTINGS += ["lora_r", "lora_alpha"]
# What Markdown or the Hub would act on. An underscore inside a word is plain.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_ADAPTER_USAGE = """
## Use

`{base_config}` is the base model's config as it was trained, with any new tokens, labels and overrides.

```python
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, {auto}, AutoTokenizer

folder = "."  # Where these files are.
base = PeftConfig.from_pretrained(folder).base_model_name_or_path
config = AutoConfig.from_pretrained(f"{{folder}}/{base_config}")
vocab_size = config.get_text_config().vocab_size
config.get_text_config().vocab_size = AutoConfig.from_pretrained(base).get_text_config().vocab_size

model = {auto}.from_pretrained(base, config=config{new_head})
model.resize_token_embeddings(vocab_size)
model = PeftModel.from_pretrained(model, folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
{example}```

{refused}To serve it, merge it into a plain model:

```sh
crosstune export . --output-dir ../merged --dtype auto
```
"""
_MODEL_USAGE = """
## Use

```python
from transformers import {auto}, AutoTokenizer

folder = "."  # Where these files are.
model = {auto}.from_pretrained(folder)
{example}```
"""
_TOKENIZER = "tokenizer = AutoTokenizer.from_pretrained(folder)\n\n"
_CHAT = """messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"%s
)
"""
_TEXT = 'inputs = tokenizer("Hello", return_tensors="pt")\n'
_GENERATE = """ids = model.generate(inputs["input_ids"], max_new_tokens=64, do_sample=False)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""
_TAG = """from transformers import pipeline

tag = pipeline("token-classification", model=model, tokenizer=tokenizer, aggregation_strategy="first")
print(tag("Ada Lovelace lived in London."))
"""
_SCORE = "print(model.config.id2label, model(**inputs).logits)\n"


def model_card(
    base: str | None,
    settings: Mapping[str, Any],
    results: Mapping[str, Any],
    *,
    is_adapter: bool,
    library: str | None = None,
) -> str:
    """`settings` is a run's config as JSON. Cards get shared, so paths and URLs are cut short."""
    metadata: dict[str, Any] = {
        "library_name": library or ("peft" if is_adapter else "transformers"),
        "tags": ["crosstune"],
    }
    if base and is_hub_name(base) and not Path(base).exists():
        metadata["base_model"] = base
    kind = "A LoRA adapter for" if is_adapter else "Fine-tuned from"
    lines = [f"---\n{to_yaml(metadata)}---", CARD_MARK, "", "# Model card", ""]
    lines += [f"{kind} {_name(base)} with crosstune." if base else "Trained with crosstune.", ""]
    shown = {key: settings.get(key) for key in ("dataset", "eval_dataset", *_SETTINGS)} | dict(results)
    if rows := [f"| {_name(key)} | {_text(value)} |" for key, value in shown.items() if value is not None]:
        lines += ["| Setting or result | Value |", "|---|---|", *rows, ""]
    return "\n".join(lines)


def adapter_usage(adapter: Adapter, config: Any) -> str:
    """The card's section on loading an adapter."""
    head = adapter.modules.head
    refused = "vLLM refuses an adapter that holds token rows or whole modules, as this one does. "
    return _ADAPTER_USAGE.format(
        auto=head.loader(config),
        base_config=BASE_CONFIG,
        new_head="" if head.predicts_tokens else ", ignore_mismatched_sizes=True",
        example=f"\n{_TAG}" if head.tags else "",
        refused=refused if adapter.lora.token_ids or adapter.saved else "",
    )


def model_usage(head: Head, config: Any, tokenizer: Any, settings: Mapping[str, Any]) -> str:
    """The card's section on loading a whole model, and using it as it was trained."""
    if tokenizer is None:
        return _MODEL_USAGE.format(auto=head.loader(config), example="")
    if head.tags:
        example = _TAG
    elif not head.predicts_tokens:
        example = _TEXT + _SCORE
    elif tokenizer.chat_template:
        variables = settings.get("chat_template_kwargs")
        example = _CHAT % (f", **{dict(variables)!r}" if variables else "") + _GENERATE
    else:
        example = _TEXT + _GENERATE
    return _MODEL_USAGE.format(auto=head.loader(config), example=_TOKENIZER + example)


def _name(name: str) -> str:
    return f"`{short}`" if re.fullmatch(r"[\w./-]+", short := _short(name)) else _text(name)


def _text(value: Any) -> str:
    """`value` as Markdown that shows as plain text on one line."""
    if isinstance(value, Mapping):
        return ", ".join(f"{_text(key)}: {_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "; ".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    line = " ".join(_short(str(value)).split())
    return html.escape(_MARKUP.sub(r"\\\g<0>", line), quote=False)


def _short(text: str) -> str:
    text = without_secrets(text).removeprefix("file://")
    return Path(text).name if Path(text).is_absolute() else text


def create_repository(name: str, *, private: bool) -> str:
    """Make sure that the repository exists, so that a bad name or token shows before training does."""
    from huggingface_hub import HfApi

    try:
        return HfApi().create_repo(name, private=private, exist_ok=True).repo_id
    except Exception as error:
        raise UserError(
            f"The repository {name} can't be created: {error}\nCheck `hub_model_id`, and log in with "
            "`hf auth login`."
        ) from error


def upload(folder: Path, repository: str) -> None:
    from huggingface_hub import HfApi

    try:
        HfApi().upload_folder(repo_id=repository, folder_path=folder, commit_message="Upload the model")
    except Exception as error:
        raise UserError(
            f"The model is saved, but uploading it to {repository} failed: {error}\n"
            "Try again with `crosstune export SOURCE --output-dir DIR --push-to-hub`."
        ) from error
    logger.info("Uploaded to %s.", repository)
