"""Turns a checkpoint or an adapter into a plain Hugging Face folder with numpy alone, or another format."""

import contextlib
import copy
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from crosstune.config.components import build_component, component_name
from crosstune.config.files import read_config
from crosstune.config.schema import Options, changed, option, options
from crosstune.data.tokens.tokenizer import TokenizerOptions, load_tokenizer
from crosstune.errors import UserError, did_you_mean
from crosstune.models import adapter
from crosstune.models.base import find_model
from crosstune.models.heads import Head, saved_head
from crosstune.models.hub import download
from crosstune.models.options import ModelOptions
from crosstune.models.spec import ModelSpec
from crosstune.registry import Registry
from crosstune.storage import card
from crosstune.storage.base_digest import DIGEST_KEY, base_digest
from crosstune.storage.checkpoint import MANIFEST, open_checkpoint
from crosstune.storage.exporter import ExportedModel, Exporter
from crosstune.storage.merge import merged_weights
from crosstune.storage.model_files import ModelFiles, remote_code
from crosstune.storage.ownership import RUN_FILE, publish_model
from crosstune.storage.store import Store, open_store
from crosstune.storage.tokenizer_files import companion_files

logger = logging.getLogger(__name__)

PLAIN = "hf"
_PLAIN_DTYPES = ("fp32", "bf16", "fp16")
_SPELLINGS = {"float32": "fp32", "f32": "fp32", "bfloat16": "bf16", "float16": "fp16", "f16": "fp16"}


@options
class ExportOptions(Options):
    """Export"""

    output_dir: str | None = option(default=None, help="Where to write the model.")
    format: str | Mapping[str, Any] = option(
        default=PLAIN, help="hf for a Hugging Face folder, or a plugin's, such as gguf."
    )
    dtype: str | None = option(
        default=None,
        help="fp32 (the default), bf16, fp16, or auto for the base's. gguf adds q8_0, and defaults to fp16.",
    )
    overwrite_output_dir: bool = option(default=False, help="Replace a model that is already there.")
    trust_remote_code: bool = option(default=False, help="Run Python code that comes with the model.")
    push_to_hub: bool = option(default=False, help="Upload the result to huggingface.co.")
    hub_model_id: str | None = option(default=None, help="The repository. Default: the name of `output_dir`.")
    hub_private_repo: bool = option(default=True, help="Make a new repository private.")


def export(source: str, options: ExportOptions) -> None:
    if options.output_dir is None:
        raise UserError("Say where the model goes, with `--output-dir`.")
    exporter = _exporter(options.format)
    offered = exporter.dtypes if exporter else _PLAIN_DTYPES
    dtype = _checked_dtype(options.dtype, offered)
    store = open_store(options.output_dir)
    if _is_at(source, store):
        raise UserError(f"{source} can't be exported onto itself. Choose another `--output-dir`.")
    if store.names() and not options.overwrite_output_dir:
        raise UserError(f"{store.url} is not empty. Choose another, or add `--overwrite-output-dir`.")
    repository = None
    if options.push_to_hub:
        name = options.hub_model_id or Path(options.output_dir).name
        repository = card.create_repository(name, private=options.hub_private_repo)

    with _opened(source) as origin, store.claimed(), store.staging() as staged:
        model = ModelOptions(model=origin.folder, trust_remote_code=options.trust_remote_code)
        base = find_model(model, "tokens")
        spec, config = base.spec, copy.deepcopy(base.spec.config)
        head = _head(spec, Path(origin.folder))
        if not spec.stored:
            raise UserError(f"{base.name} has no safetensors weights to export.")
        if spec.lora:
            _check_base(spec, origin, source, store)
            # An adapter for the text alone still goes into the whole of an image-and-text model.
            config.architectures = find_model(
                changed(model, model=spec.source), head
            ).spec.config.architectures
        weights = merged_weights(spec, config, head) if spec.lora else spec.stored.items()
        tokenizer = _tokenizer(base.tokenizer, options.trust_remote_code)
        copied = {} if tokenizer is None else companion_files(tokenizer, [origin.folder, base.name])
        files = ModelFiles(
            config=config,
            head=head,
            tokenizer=tokenizer,
            generation_config=base.generation_config or None,
            base_name=base.name if spec.lora else origin.trained_from,
            copied=copied | remote_code(config),
        )
        if dtype == "auto":
            dtype = _checked_dtype(_base_dtype(spec, origin), offered)
        if exporter:
            with store.staging() as plain:
                files.write(plain, weights, "fp32")  # So that the weights are rounded only once.
                variables = origin.settings.get("chat_template_kwargs") or {}
                exported = ExportedModel(plain, Path(store.url).resolve().name, dtype, tokenizer, variables)
                usage = f"\n## Use\n\n{exporter.write(exported, staged)}"
            library = component_name("exporter", options.format)
            text = card.model_card(files.base_name, origin.settings, {}, is_adapter=False, library=library)
            (staged / card.CARD).write_text(text + usage, encoding="utf-8")
        else:
            files.write(staged, weights, dtype)
            files.write_card(staged, origin.settings, {})
        try:
            if repository:
                card.upload(staged, repository)
        finally:
            (_publish_beside if exporter else publish_model)(store, staged)
    logger.info("Wrote %s, in %s.", store.url, dtype)


def _exporter(entry: str | Mapping[str, Any]) -> Exporter | None:
    if entry == PLAIN:
        return None
    if component_name("exporter", entry) == "gguf" and not Registry.exists("exporter", "gguf"):
        raise UserError("The format gguf is a plugin's. Install it: pip install ./plugins/crosstune-gguf")
    exporter: Exporter = build_component("exporter", entry)
    return exporter


def _checked_dtype(asked: str | None, offered: Sequence[str]) -> str:
    if asked is None:
        return offered[0]
    choices = [*offered, "auto"]
    if (dtype := _SPELLINGS.get(asked, asked)) not in choices:
        raise UserError(
            f"`dtype` must be one of {', '.join(choices)} in this `format`, not {asked!r}."
            f"{did_you_mean(asked, choices)}"
        )
    return dtype


def _base_dtype(spec: ModelSpec, origin: "_Origin") -> str:
    """An adapter's base is at hand. Of a whole model's, which may be large, only the config is fetched."""
    if not spec.lora and origin.trained_from:
        try:
            fields = json.loads((download(origin.trained_from, ["config.json"]) / "config.json").read_bytes())
            fields = fields.get("text_config", {}) | fields
            return _SPELLINGS[fields.get("dtype") or fields["torch_dtype"]]
        except (UserError, OSError, KeyError):
            logger.warning("The dtype of %s can't be read, so this model keeps its own.", origin.trained_from)
    # A model in 16 bits may keep a few tensors in 32, and a quantised one has only a few in either.
    return "bf16" if "BF16" in spec.stored.dtypes else "fp16" if "F16" in spec.stored.dtypes else "fp32"


def _publish_beside(store: Store, staged: Path) -> None:
    """Another format replaces only the files of the same names, and never the user's own README."""
    if card.CARD_MARK.encode() not in (store.read(card.CARD) or card.CARD_MARK.encode()):
        (staged / card.CARD).unlink()
    store.publish_files(staged)


@attrs.frozen
class _Origin:
    folder: str
    """Or a hub name."""
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    """The config of the run that made it."""
    fingerprints: Mapping[str, str] = attrs.field(factory=dict)
    """Those of a checkpoint."""

    @property
    def trained_from(self) -> str | None:
        model = self.settings.get("model")
        return model if isinstance(model, str) and not self.settings.get("from_scratch") else None


@contextlib.contextmanager
def _opened(source: str) -> Iterator[_Origin]:
    store = open_store(source)
    if MANIFEST in store.names() or (
        Path(source).name.startswith("checkpoint-") and "optimizer.safetensors" in store.names()
    ):
        with open_checkpoint(source) as checkpoint:
            yield _Origin(
                str(checkpoint.folder), checkpoint.manifest.config, checkpoint.manifest.fingerprints
            )
    elif store.names():
        with store.local("") as folder:
            yield _Origin(str(folder), read_config(folder / RUN_FILE) if (folder / RUN_FILE).exists() else {})
    else:
        yield _Origin(source)


def _check_base(spec: ModelSpec, origin: _Origin, source: str, output: Store) -> None:
    assert spec.source is not None
    if _is_at(spec.source, output):
        raise UserError(f"{output.url} is the base model that {source} needs. Choose another `--output-dir`.")
    # An adapter that has no digest of its own may be in a checkpoint, which has a rougher one.
    if recorded := getattr(spec.config, DIGEST_KEY, None):
        same = recorded == base_digest(spec.source)
    else:
        same = origin.fingerprints.get("model") in (None, spec.stored.digest())
    if not same:
        raise UserError(
            f"The base model {spec.source} has changed since {source} was trained on it, so merging would "
            "not give the model that was trained. Put the earlier weights back, or train the adapter again. "
            "PEFT's `merge_and_unload` merges into any base."
        )
    if origin.settings.get("load_in_4bit") and not spec.quantization:
        logger.info(
            "The adapter was trained on its base rounded to 4 bits, and is merged into the unrounded one."
        )


def _is_at(url: str, store: Store) -> bool:
    first, second = (Path(each.removeprefix("file://")).expanduser().resolve() for each in (url, store.url))
    return first == second


def _head(spec: ModelSpec, folder: Path) -> Head:
    file = folder / adapter.CONFIG_FILE
    task = json.loads(file.read_bytes()).get("task_type") if file.exists() else None
    return saved_head(spec.config.architectures, task)


def _tokenizer(source: str | None, trust_remote_code: bool) -> Any:
    try:
        return load_tokenizer(TokenizerOptions(), source, trust_remote_code=trust_remote_code)
    except UserError as error:
        logger.warning(
            "%s has no tokenizer that loads (%s), so none is exported.", source, error.__cause__ or "no files"
        )
        return None
