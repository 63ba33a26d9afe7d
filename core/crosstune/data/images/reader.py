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
from crosstune.data.formats.cells import read_text
from crosstune.data.formats.markers import IMAGE_COLUMNS, MARKER, column_images, filled, marked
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
        self.processor = processor
        self._ignores_images = not {"images", "image"}.isdisjoint(map(fold, ignored))
        self.folder: str | None = own_value(options, "image_folder")
        self._allows_urls: bool = own_value(options, "allow_image_urls")
        self._known = WeakValueDictionary[int, Image]()
        self._described = lru_cache(_RECENT)(lambda source, _stamp: processor.describe(source))
        self.refusal: str | None = None
        """Why the run, which has already begun without any, can take no image."""
        self.stamps: dict[str, Any] | None = None
        """While it is a dict, it gets the stamp of each file that is asked for."""

    def fingerprint_parts(self) -> list[Any]:
        return [self.processor.fingerprint_parts(), self.folder, self._allows_urls]

    def attach(
        self, content: Content, row: RowView, folder: str, taken: Collection[str] = ()
    ) -> tuple[Content, list[Image]]:
        """`content` with the images of the row's column in their places, and all its images in order.

        `taken` are the columns that were read in making `content`.
        """
        # A caption or an article is worth learning by itself, unless it marks a place for its picture.
        is_caption = isinstance(content, Text) and MARKER not in str(content.text)
        if is_caption or not isinstance(content, Chat | Completion | Text):
            return content, []
        own_keys = [name for name in row.data if fold(name) in IMAGE_COLUMNS]
        # The user's own code may have read such a column as text.
        is_text = any(
            self.processor.why_unusable or _quotes(content, row.data[key]) for key in own_keys if key in taken
        )
        column = None if is_text else column_images(row)
        if column:
            self._check_usable(own_keys)
        elif self.processor.why_unusable:
            column = None
        if isinstance(content, Chat):
            return self._attach_to_chat(content, column, folder)
        if column is None:
            return content, []
        images = [self._image(each, folder) for each in column]
        if isinstance(content, Completion):
            return Completion(self._with_placeholders(content.prompt, images), content.completion), images
        return Text(self._with_placeholders(content.text, images)), images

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
        if not self._ignores_images and any("images" in message for message in messages):
            self._check_usable()
        ready: list[Mapping[str, Any]] = []
        images: list[Image] = []
        for number, message in enumerate(filled(messages, column), 1):
            if "images" in message and self._ignores_images:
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

    def _with_placeholders(self, text: str, images: Sequence[Image]) -> str:
        text = marked(read_text(text, "The text"), len(images))
        return text.replace(MARKER, self.processor.placeholder) if images else text

    def _check_usable(self, keys: Sequence[str] = ()) -> None:
        if reason := self.processor.why_unusable:
            way_out = f"To train without it, set `ignore_keys: [{', '.join(keys) or 'images'}]`."
            raise RowError(f"The row has an image, but {reason}. {way_out}")

    def _image(self, given: Any, folder: str) -> Image:
        if self.refusal:
            raise UserError(self.refusal)
        source = files.source_of(given, self.folder or folder)
        if files.is_elsewhere(source, self.folder or folder) and not self._allows_urls:
            raise RowError(f"{files.name_of(source)} is a URL. To fetch it, set `allow_image_urls: true`.")
        stamp = files.stamp(source) if isinstance(source, str) and not files.is_on_web(source) else None
        if self.stamps is not None and isinstance(source, str):
            self.stamps[source] = stamp
        return self._described(source, str(stamp))


def _quotes(content: Chat | Completion | Text, cell: Any) -> bool:
    if isinstance(content, Chat):
        texts = [message["content"] for message in read_messages(content.messages)]
    else:
        texts = list(map(str, attrs.astuple(content)))
    return isinstance(cell, str) and any(cell in text and MARKER not in text for text in texts)
