"""Turns a checkpoint or an adapter into a plain Hugging Face folder, with numpy alone."""

import contextlib
import copy
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from crosstune.config.files import read_config
from crosstune.config.schema import Options, option, options
from crosstune.errors import UserError
from crosstune.models import adapter
from crosstune.models.base import find_model
from crosstune.models.options import ModelOptions
from crosstune.models.spec import Head, ModelSpec
from crosstune.storage import card
from crosstune.storage.checkpoint import MANIFEST, open_checkpoint
from crosstune.storage.merge import merged_weights
from crosstune.storage.model_files import ModelFiles
from crosstune.storage.ownership import RUN_FILE, publish_model
from crosstune.storage.store import open_store

logger = logging.getLogger(__name__)


@options
class ExportOptions(Options):
    """Export"""

    output_dir: str | None = option(default=None, help="Where to write the model.")
    dtype: Literal["fp32", "bf16", "fp16", "float32", "bfloat16", "float16"] = option(
        default="fp32", help="Of the written weights."
    )
    overwrite_output_dir: bool = option(default=False, help="Replace a model that is already there.")
    trust_remote_code: bool = option(default=False, help="Run Python code that comes with the model.")
    push_to_hub: bool = option(default=False, help="Upload the result to huggingface.co.")
    hub_model_id: str | None = option(default=None, help="The repository. Default: the name of `output_dir`.")
    hub_private_repo: bool = option(default=True, help="Make a new repository private.")


def export(source: str, options: ExportOptions) -> None:
    if options.output_dir is None:
        raise UserError("Say where the model goes, with `--output-dir`.")
    store = open_store(options.output_dir)
    if Path(source).resolve() == Path(options.output_dir).resolve():
        raise UserError(f"{source} can't be exported onto itself. Choose another `--output-dir`.")
    if store.names() and not options.overwrite_output_dir:
        raise UserError(f"{store.url} is not empty. Choose another, or add `--overwrite-output-dir`.")
    repository = None
    if options.push_to_hub:
        name = options.hub_model_id or Path(options.output_dir).name
        repository = card.create_repository(name, private=options.hub_private_repo)
    dtype = options.dtype.replace("bfloat", "bf").replace("float", "fp")

    with _opened(source) as (folder, settings), store.claimed(), store.staging() as staged:
        base = find_model(ModelOptions(model=folder, trust_remote_code=options.trust_remote_code), "tokens")
        config = copy.deepcopy(base.spec.config)
        head = _head(base.spec, Path(folder))
        if not base.spec.stored:
            raise UserError(f"{base.name} has no safetensors weights to export.")
        weights = merged_weights(base.spec, config, head) if base.spec.lora else base.spec.stored.items()
        tokenizer = _tokenizer(base.tokenizer, options.trust_remote_code)
        generation = base.generation_config or None
        ModelFiles(config=config, head=head, tokenizer=tokenizer, generation_config=generation).write(
            staged, weights, dtype
        )
        origin = (
            base.name if base.spec.lora else None if settings.get("from_scratch") else settings.get("model")
        )
        text = card.model_card(origin if isinstance(origin, str) else None, settings, {}, is_adapter=False)
        (staged / card.CARD).write_text(text, encoding="utf-8")
        try:
            if repository:
                card.upload(staged, repository)
        finally:
            publish_model(store, staged)
    logger.info("Wrote %s, in %s.", store.url, dtype)


@contextlib.contextmanager
def _opened(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The source as a folder or a hub name, and the config of the run that made it."""
    store = open_store(source)
    if MANIFEST in store.names() or (
        Path(source).name.startswith("checkpoint-") and "optimizer.safetensors" in store.names()
    ):
        with open_checkpoint(source) as checkpoint:
            yield str(checkpoint.folder), checkpoint.progress.config
    elif store.names():
        with store.local("") as folder:
            yield str(folder), read_config(folder / RUN_FILE) if (folder / RUN_FILE).exists() else {}
    else:
        yield source, {}


def _head(spec: ModelSpec, folder: Path) -> Head:
    file = folder / adapter.CONFIG_FILE
    task = json.loads(file.read_bytes()).get("task_type") if file.exists() else None
    classifies = task == "SEQ_CLS" or any("SequenceClass" in name for name in spec.config.architectures or ())
    return "classes" if classifies else "tokens"


def _tokenizer(source: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        logger.warning("%s has no tokenizer that loads (%s), so none is exported.", source, error)
        return None
