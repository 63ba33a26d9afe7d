"""Finds the images of a trainer's contents, and puts their tokens in the text."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.config.schema import own_value
from crosstune.data.examples import Chat, Completion, Content, Text
from crosstune.data.formats.markers import MARKER, column_images, filled, marked
from crosstune.data.formats.messages import read_messages
from crosstune.data.formats.rows import RowView, fold, without
from crosstune.data.images import files
from crosstune.data.images.options import ImageOptions
from crosstune.data.images.processor import ImageProcessor
from crosstune.data.samples import Image, PlacedImage
from crosstune.errors import RowError, UserError

_RECENT = 8
"""Rows that share an image tend to be neighbours."""


class KeyedIds(list[int]):
    """A prompt's ids, with each image's key for its tokens. The keys are known for as long as this lives."""

    def __init__(self, ids: Iterable[int], images: Sequence[Image]) -> None:
        super().__init__(ids)
        self.images = images


class ImageReader:
    def __init__(
        self, processor: ImageProcessor, options: ImageOptions, ignored: Collection[str] = ()
    ) -> None:
        self.processor, self._ignored = processor, frozenset(map(fold, ignored))
        self.folder: str | None = own_value(options, "image_folder")
        self._allows_urls: bool = own_value(options, "allow_image_urls")
        self._known = WeakValueDictionary[int, Image]()
        self._described = lru_cache(_RECENT)(lambda source, _stamp: processor.describe(source))
        self.refusal: str | None = None
        """Why the run, which has already begun without any, can take no image."""
        self.stamps: dict[str, Any] | None = None
        """While it is a dict, it gets the stamp of each file that is asked for."""

    def fingerprint_parts(self) -> list[Any]:
        return [self.processor, self.folder, self._allows_urls]

    def attach(self, content: Content, row: RowView, folder: str) -> tuple[Content, list[Image]]:
        """`content` with the images of the row's column in their places, and all its images in order."""
        # A caption or an article is worth learning by itself, unless it marks a place for its picture.
        is_marked_text = isinstance(content, Text) and MARKER in str(content.text)
        if not (is_marked_text or isinstance(content, Chat | Completion)):
            return content, []
        column = column_images(row)
        if not column and self.processor.why_unusable:
            column = None
        if isinstance(content, Chat):
            return self._attach_to_chat(content, column, folder)
        if column is None:
            return content, []
        images = [self._image(each, folder) for each in column]
        field = "text" if is_marked_text else "prompt"
        text = marked(str(getattr(content, field)), len(images))
        return attrs.evolve(content, **{field: text.replace(MARKER, self.processor.placeholder)}), images

    def expand(self, text: str, images: Sequence[Image]) -> tuple[str, list[tuple[int, int, int]]]:
        """The text with each placeholder expanded, and for each its place before, and its span after."""
        first, *pieces = re.split(re.escape(self.processor.placeholder), text)
        if not pieces:
            raise UserError(
                f"The chat template writes no {self.processor.placeholder!r} for an image. Set "
                "`chat_template` to one that does, such as the model's chat_template.json."
            )
        if len(pieces) != len(images):
            raise RowError(
                f"The row has {len(images)} images, but as the chat template writes it, it has "
                f"{len(pieces)} of {self.processor.placeholder!r}. Keep images to the user's turns, and that "
                "token out of the text."
            )
        places, before = [], len(first)
        for image, piece in zip(images, pieces, strict=True):
            expansion = self.processor.expansion(image.size).text
            places.append((before, len(first), len(first) + len(expansion)))
            first += expansion + piece
            before += len(self.processor.placeholder) + len(piece)
        return first, places

    def check_spelled(self, text: str, images: Sequence[Image]) -> None:
        """An image's token that the text spells itself would stand for nothing."""
        if self.processor.why_unusable or not (token := self.processor.token):
            return
        if (spelled := text.count(token) - sum(image.tokens for image in images)) != 0:
            raise RowError(
                f"The text marks {spelled} more with {token!r} than the row has images. Give an image for "
                "each, in the column `images`, or take it out."
            )

    def keyed(self, ids: Sequence[int], images: Sequence[Image]) -> KeyedIds:
        keyed, counts = np.array(ids, np.int64), [image.tokens for image in images]
        if np.count_nonzero(slots := keyed == self.processor.token_id) != sum(counts):
            raise RowError(f"The text spells {self.processor.token!r}, the token of images. Take it out.")
        keyed[slots] = np.repeat([image.key for image in images], counts)
        return KeyedIds(keyed.tolist(), self.remember(images))

    def remember(self, images: Iterable[Image]) -> list[Image]:
        """Their keys stay known for as long as the result is held."""
        return [self._known.setdefault(image.key, image) for image in images]

    def unkeyed(self, keyed_ids: NDArray[Any]) -> tuple[NDArray[Any], tuple[PlacedImage, ...]]:
        """The model's own ids, and the images whose keys were among them. Unknown keys stay as they are."""
        ids, placed, slots = keyed_ids.copy(), [], np.flatnonzero(keyed_ids < 0)
        while len(slots) and (image := self._known.get(int(ids[slots[0]]))):
            own, slots = slots[: image.tokens], slots[image.tokens :]
            if np.count_nonzero(ids[own] == image.key) != image.tokens:
                raise RowError(f"The ids have only part of an image, which takes {image.tokens} tokens.")
            ids[own] = image.token_id
            placed.append(PlacedImage(image, int(own[0]), int(own[-1]) + 1))
        return ids, tuple(placed)

    def _attach_to_chat(
        self, chat: Chat, column: Sequence[Any] | None, folder: str
    ) -> tuple[Chat, list[Image]]:
        messages = read_messages(chat.messages)
        if column is None and not any("images" in message for message in messages):
            return chat, []
        ready: list[Mapping[str, Any]] = []
        images: list[Image] = []
        for number, message in enumerate(filled(messages, column), 1):
            if "images" in message and self._ignored.intersection(("images", "image")):
                text = message["content"].replace(MARKER, "")
                message = {**without(message, frozenset({"images"})), "content": text}
            elif "images" in message:
                if message["role"] == "assistant":
                    raise RowError(
                        f"Message {number} is a reply with an image, and a model writes only text."
                    )
                own = [self._image(each, folder) for each in message["images"]]
                message = {**message, "images": [each.source for each in own]}
                images += own
            ready.append(message)
        first = len(read_messages(chat.messages[: chat.prompt_messages]))
        return attrs.evolve(chat, messages=ready, prompt_messages=first), images

    def _image(self, given: Any, folder: str) -> Image:
        if reason := self.processor.why_unusable:
            raise RowError(
                f"The row has an image, but {reason}. To train without images, set `ignore_keys: [images]`."
            )
        if self.refusal:
            raise UserError(self.refusal)
        source = files.source_of(given, self.folder or folder)
        if files.is_on_web(source) and not self._allows_urls:
            raise RowError(
                f"{files.name_of(source)} is on the web. To fetch it, set `allow_image_urls: true`."
            )
        stamp = files.stamp(source) if isinstance(source, str) and not files.is_on_web(source) else None
        if self.stamps is not None and isinstance(source, str):
            self.stamps[source] = stamp
        return self._described(source, str(stamp))
