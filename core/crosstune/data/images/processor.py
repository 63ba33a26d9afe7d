"""The model's own processor, on its PIL backend, without the parts for video and sound."""

import copy
import importlib
import inspect
import json
import logging
import math
import sys
import tempfile
from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.data.images import files
from crosstune.data.samples import Image
from crosstune.errors import RowError, UserError

logger = logging.getLogger(__name__)

PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_SOFT_TOKENS = (1120, 560, 280, 140, 70)
"""The budgets that Gemma 4 was trained with."""


@attrs.frozen
class Expansion:
    """What stands in the text for an image of some size."""

    text: str
    tokens: int
    grid: tuple[int, int] | None


class ImageProcessor:
    """Nothing is loaded before the first image. `stored` has the JSON of the processor's files, by name."""

    def __init__(self, stored: dict[str, Any], config: Any, tokenizer: Any, max_pixels: int | None) -> None:
        self._stored, self._config, self._tokenizer, self.max_pixels = stored, config, tokenizer, max_pixels
        self.token_id: int = getattr(config, "image_token_id", None)  # type: ignore[assignment]
        self.expansion = lru_cache(maxsize=4096)(self._expansion)

    @cached_property
    def why_unusable(self) -> str | None:
        name = getattr(self._config, "model_type", "language")
        if not hasattr(self._config, "vision_config"):
            return f"this {name} model reads only text. Use an image-and-text model"
        if self.token_id is None:
            return f"this {name} model has no token that stands for an image. Use one that has"
        if not self._settings(self._stored):
            return f"the model has no {PREPROCESSOR}. Save its processor in its folder"
        return None if find_spec("PIL") else 'Pillow is missing. Install it: pip install ".[vision]"'

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self._whole.image_token)

    @cached_property
    def token(self) -> str | None:
        """The text of `token_id`."""
        return self._tokenizer.convert_ids_to_tokens(self.token_id)  # type: ignore[no-any-return]

    def describe(self, source: files.Source) -> Image:
        """The file is decoded whole, so that a damaged one is found now."""
        content = files.read(source)
        size = files.decode(content, files.name_of(source)).size
        try:
            expansion = self.expansion(size)
        except ValueError as error:
            raise RowError(
                f"{files.name_of(source)} is refused by the model's processor: {error}."
            ) from error
        return Image(
            source=content if files.is_on_web(source) else source,
            key=files.key_of(content),
            size=size,
            token_id=self.token_id,
            tokens=expansion.tokens,
            grid=expansion.grid,
        )

    def pixels(self, images: Sequence[Image]) -> dict[str, NDArray[Any]]:
        """The model's arguments for the images of one sequence."""
        decoded = []
        for image in images:
            content, name = files.read(image.source), files.name_of(image.source)
            if files.key_of(content) != image.key:
                raise UserError(f"{name} has changed since it was first read. Restore it, or start again.")
            decoded.append(files.decode(content, name))
        return {name: np.asarray(x) for name, x in self._process(decoded).items() if name not in _OF_TOKENS}

    def smaller(self) -> "ImageProcessor":
        """One that makes few tokens of an image, for a probe."""
        small = ImageProcessor(self._stored, self._config, self._tokenizer, 1)
        small._whole = copy.copy(self._whole)
        small._whole.image_processor = small._load_image_processor(self._limits(1) or {})
        return small

    def made_up_image(self) -> tuple[Image, list[int]]:
        """Noise that is wider than it is high, and the ids that stand for it."""
        from PIL import Image as Pillow

        noise = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
        image = self.describe(files.source_of(Pillow.fromarray(noise)))
        return image, self._tokenizer.encode(self.expansion(image.size).text, add_special_tokens=False)

    def saved_files(self) -> dict[str, bytes]:
        """Its files, with `max_image_pixels` applied, so that the output is served as it was trained."""
        stored = copy.deepcopy(self._stored)
        if self.max_pixels and not self.why_unusable:
            self._settings(stored).update(self._limits(self.max_pixels) or {})
        return {name: json.dumps(fields, indent=2).encode() for name, fields in stored.items()}

    def fingerprint_parts(self) -> list[Any]:
        return [self._stored, self.token_id, self.max_pixels, self.why_unusable]

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        from PIL import Image as Pillow

        hasty = {"resample": Pillow.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
        made = self._process([Pillow.new("RGB", size)], return_text_replacement_offsets=True, **hasty)
        ids, replaced = np.ravel(made["input_ids"]), made.get("text_replacement_offsets")
        text, tokens = replaced[0][0]["replacement"] if replaced else "", int(np.sum(ids == self.token_id))
        is_plain = (
            ids.tolist() == self._whole.tokenizer.encode(text, add_special_tokens=False)
            and made.keys().isdisjoint(["cross_attention_mask", "position_ids"])
            and np.array_equal(
                np.ravel(made.get("token_type_ids", ids == self.token_id)), ids == self.token_id
            )
        )
        if not (tokens and is_plain):
            raise UserError(
                f"{type(self._whole).__name__} does more than put an image's tokens in the text, which is "
                "all that crosstune supports. Use another model, or set `ignore_keys: [images]`."
            )
        grid = None
        if "image_grid_thw" in made:
            rows, columns = np.asarray(made["image_grid_thw"])[0, 1:] // self._own.merge_size
            grid = (int(rows), int(columns)) if rows * columns == tokens else None
        return Expansion(text, tokens, grid)

    def _process(self, decoded: list[Any], **settings: Any) -> Any:
        text = self.placeholder * len(decoded)
        return self._whole(
            text=[text], images=[decoded], add_special_tokens=False, return_tensors="np", **settings
        )

    def _limits(self, pixels: int) -> dict[str, Any] | None:
        """The processor's own settings for at most so many pixels. It may scale up, so shrinking won't do."""
        own, size = self._own, {key: value for key, value in dict(self._own.size or {}).items() if value}
        if hasattr(own, "max_soft_tokens"):
            wanted = pixels // (own.patch_size * own.pooling_kernel_size) ** 2
            budget = next((each for each in _SOFT_TOKENS if each <= wanted), _SOFT_TOKENS[-1])
            return {"max_soft_tokens": min(budget, own.max_soft_tokens)}
        if hasattr(own, "merge_size") and "longest_edge" in size:  # Qwen's edges are areas.
            area = max(pixels, (2 * own.patch_size * own.merge_size) ** 2)
            least, most = (min(size[key], area) for key in ("shortest_edge", "longest_edge"))
            return {
                "size": {"shortest_edge": least, "longest_edge": most},
                "min_pixels": least,
                "max_pixels": most,
            }
        if size.keys() == {"longest_edge"}:
            smallest = dict(getattr(own, "max_image_size", None) or {}).get("longest_edge", 64)
            return {"size": {"longest_edge": min(size["longest_edge"], max(math.isqrt(pixels), smallest))}}
        return None

    @staticmethod
    def _settings(stored: dict[str, Any]) -> Any:
        return stored.get(PROCESSOR, {}).get("image_processor") or stored.get(PREPROCESSOR)

    @cached_property
    def _own(self) -> Any:
        return self._load_image_processor({})

    def _load_image_processor(self, settings: dict[str, Any]) -> Any:
        from transformers import AutoImageProcessor

        with tempfile.TemporaryDirectory(prefix="crosstune-") as folder:
            Path(folder, PREPROCESSOR).write_text(json.dumps(self._settings(self._stored) | settings))
            return AutoImageProcessor.from_pretrained(folder, config=self._config, backend="pil")

    @cached_property
    def _whole(self) -> Any:
        if reason := self.why_unusable:
            raise UserError(f"An image can't be used: {reason}.")
        try:
            named = filter(None, (fields.get("processor_class") for fields in self._stored.values()))
            kind = processor_class(
                next(named, None) or _auto().PROCESSOR_MAPPING_NAMES[self._config.model_type]
            )
            limits = self._limits(self.max_pixels) if self.max_pixels else {}
            given = self._stored.get(PROCESSOR, {}) | dict.fromkeys(kind.get_attributes())
            given["image_processor"] = self._load_image_processor(limits) if limits else self._own
            given["tokenizer"] = copy.deepcopy(self._tokenizer)  # Some processors add tokens to theirs.
            taken = inspect.signature(kind.__init__).parameters
            whole = kind(**{name: value for name, value in given.items() if name in taken})
        except (ImportError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"The model's processor can't be loaded ({type(error).__name__}: {cause})"
            ) from error
        if limits is None:
            logger.warning("`max_image_pixels` has no effect, since this processor has no size to lower.")
        return whole


def processor_class(name: str) -> Any:
    """transformers' class of this name, made to take None for its parts for video and sound."""
    kind = _auto().processor_class_from_name(name)
    if getattr(kind, "is_dummy", False):
        # Pixtral's module imports its torchvision image processor, for a helper that the PIL one has too.
        family = name.removesuffix("Processor").lower()
        package = f"transformers.models.{family}"
        alias = f"{package}.image_processing_{family}"
        sys.modules[alias] = importlib.import_module(f"{package}.image_processing_pil_{family}")
        try:
            kind = getattr(importlib.import_module(f"{package}.processing_{family}"), name)
        finally:
            del sys.modules[alias]
    return type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def _auto() -> Any:
    return importlib.import_module("transformers.models.auto.processing_auto")
