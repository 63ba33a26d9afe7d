"""The part of a plan that images add: the model's processor, and whether its tower is needed."""

import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any, cast

from crosstune.backend.engine import Cluster, Engine, ImageEngine
from crosstune.backend.features import features
from crosstune.backend.vision import KeptFeatures, Vision
from crosstune.config.schema import changed, own_value, yielded_keys
from crosstune.data.feeds.feed import Data
from crosstune.data.images.processor import PREPROCESSOR, PROCESSOR, ImageProcessor
from crosstune.data.images.reader import ImageReader
from crosstune.data.stats.counts import IMAGES
from crosstune.errors import UserError
from crosstune.layout.memory import GIB
from crosstune.layout.rounds import Round
from crosstune.models.base import BaseModel
from crosstune.models.hub import download
from crosstune.models.spec import ModelSpec
from crosstune.run.options import TrainerConfig
from crosstune.storage.checkpoint import Checkpoint
from crosstune.storage.tokenizer_files import PROCESSOR_TEMPLATE

_LATE_IMAGE = (
    "The run began with no image in sight, so the model's tower was left out. To have it from the start, "
    "set `freeze_projector`, to true or false."
)


def image_reader(config: TrainerConfig, base: BaseModel, tokenizer: Any) -> ImageReader:
    """A tokenizer that has no chat template gets the processor's."""
    model_config, folder = base.spec.config, None
    if hasattr(config.tokenizer, "image_processor"):
        scratch = tempfile.TemporaryDirectory(prefix="crosstune-")
        config.tokenizer.save_pretrained(folder := Path(scratch.name))
    elif hasattr(model_config, "vision_config"):
        folder = _processor_folder([config.tokenizer, base.tokenizer, model_config.name_or_path])
    if folder and not tokenizer.chat_template and (file := folder / PROCESSOR_TEMPLATE).is_file():
        tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    stored = {
        name: json.loads((folder / name).read_bytes())
        for name in (PROCESSOR, PREPROCESSOR)
        if folder and (folder / name).is_file()
    }
    processor = ImageProcessor(stored, model_config, tokenizer, own_value(config, "max_image_pixels"))
    return ImageReader(processor, config, own_value(config, "ignore_keys"))


def has_images(data: Data) -> bool:
    """For a stream, in as much as has been read."""
    return any(IMAGES in report.counts for report in data.reports)


def plan_vision(
    config: TrainerConfig, spec: ModelSpec, reader: ImageReader, data: Data | None, resumed: Checkpoint | None
) -> tuple[TrainerConfig, Vision | None]:
    """Without `data`, the caller will bring rows, and any of those may have an image."""
    freeze_tower, freeze_projector = (own_value(config, key) for key in ("freeze_vision", "freeze_projector"))
    if reader.processor.why_unusable:
        return config, None
    had_some = resumed is not None and resumed.manifest.config.get("freeze_projector") is not None
    may_come = config.streaming and (had_some or freeze_projector is not None or not freeze_tower)
    if data is not None and not (has_images(data) or may_come):
        reader.refusal = _LATE_IMAGE
        return config, None
    if freeze_projector is None:
        freeze_projector = spec.lora is not None
        if "freeze_projector" not in yielded_keys(type(config)):
            config = changed(config, freeze_projector=freeze_projector)
    _check_continued_adapter(spec, freeze_tower, freeze_projector)
    kept = KeptFeatures(int(own_value(config, "image_cache_gb") * GIB))
    return config, Vision(
        processor=reader.processor, freeze_tower=freeze_tower, freeze_projector=freeze_projector, kept=kept
    )


def refuse_images(backend: str, engine: Engine, reader: ImageReader, data: Data) -> None:
    """If the engine can take none: those of the data at once, and any others when they come."""
    is_able = "images" in features(backend)
    if reason := cast(ImageEngine, engine).why_no_images if is_able else "it lacks that feature":
        reader.refusal = f"The backend {backend} can't give this model images: {reason}."
        if has_images(data):
            raise UserError(reader.refusal)


def expect_images(vision: Vision | None, cluster: Cluster, each: Round) -> None:
    """Have the images of this process's batches decoded ahead."""
    share = len(each.batches) / cluster.processes
    own = each.batches[math.floor(share * cluster.rank) : math.ceil(share * (cluster.rank + 1))]
    if vision:
        vision.expect(image for batch in own for image in batch.images)


def _check_continued_adapter(spec: ModelSpec, freeze_tower: bool, freeze_projector: bool) -> None:
    if not (spec.lora and spec.lora.stored):
        return
    in_tower = [name for name in spec.lora.stored if ".lora_" in name and re.search(r"\.vis(ion|ual)", name)]
    projector = [
        name for name in spec.lora.stored if re.search("projector|connector|merger|embed_vision", name)
    ]
    for key, frozen, held in (
        ("freeze_vision", freeze_tower, in_tower),
        ("freeze_projector", freeze_projector, projector),
    ):
        if not (frozen or held):
            raise UserError(
                f"`model` is an adapter that has nothing to train for `{key}: false`. Remove that, or merge "
                "it with `crosstune export` and train a new one on the result."
            )


def _processor_folder(sources: list[Any]) -> Path | None:
    for source in sources:
        if not (source and isinstance(source, str | os.PathLike)) or Path(source).is_file():
            continue
        try:
            folder = download(str(source), [PROCESSOR, PREPROCESSOR, PROCESSOR_TEMPLATE])
        except (
            UserError
        ):  # A model that was passed in may name a place that is gone. Its first image says so.
            continue
        if (folder / PROCESSOR).is_file() or (folder / PREPROCESSOR).is_file():
            return folder
    return None
