"""The model card, and uploading to the Hugging Face Hub."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crosstune.config.files import to_yaml
from crosstune.errors import UserError

logger = logging.getLogger(__name__)

CARD = "README.md"
CARD_MARK = "<!-- Written by crosstune. Delete this line to keep later runs from replacing the card. -->"
_SETTINGS = [
    "trainer",
    "backend",
    "precision",
    "batch_size",
    "packing",
    "max_length",
    "optim",
    "learning_rate",
]
_SETTINGS += ["lr_scheduler_type", "warmup_steps", "weight_decay", "seed", "lora_r", "lora_alpha"]


def model_card(
    base: str | None, settings: Mapping[str, Any], results: Mapping[str, Any], *, is_adapter: bool
) -> str:
    """`settings` is a run's config as JSON. Local paths are cut to their last part, as cards get shared."""
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "tags": ["crosstune"],
    }
    if base and not Path(base).exists():
        metadata["base_model"] = base
    kind = "A LoRA adapter for" if is_adapter else "Fine-tuned from"
    lines = [f"---\n{to_yaml(metadata)}---", CARD_MARK, "", "# Model card", ""]
    lines += [f"{kind} `{_short(base)}` with crosstune." if base else "Trained with crosstune.", ""]
    shown = {key: settings.get(key) for key in ("dataset", "eval_dataset", *_SETTINGS)} | dict(results)
    if rows := [f"| `{key}` | {_short(value)} |" for key, value in shown.items() if value is not None]:
        lines += ["| Setting or result | Value |", "|---|---|", *rows, ""]
    return "\n".join(lines)


def _short(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_short(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "; ".join(map(_short, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    text = Path(value).name if isinstance(value, str) and Path(value).is_absolute() else str(value)
    return text.replace("|", "\\|")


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
