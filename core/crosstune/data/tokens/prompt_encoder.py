"""Rows in, prompts out, for a trainer that writes its own replies.

A prompt is a sample with no targets that carries its row, so feeds cache, shuffle and resume it as any other.
"""

import datetime
import json
from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import attrs
import numpy as np

from crosstune.data.chat.template import ChatTemplate
from crosstune.data.examples import Chat, Content, Example, Text, Tokens
from crosstune.data.formats.cells import brief, is_blank
from crosstune.data.formats.formatting import formatted
from crosstune.data.formats.markers import IMAGE_COLUMNS
from crosstune.data.formats.messages import read_messages
from crosstune.data.formats.rows import RowView, fold, without
from crosstune.data.images import files
from crosstune.data.samples import IGNORE, Sample, SourceRow, TokenSequence
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import SourceStats, remember
from crosstune.data.stats.keys import MEDIA
from crosstune.data.tokens.encoder import Encoder
from crosstune.data.tokens.sequences import check_tokens
from crosstune.errors import RowError, UserError

_ROW = "row"


class PromptEncoder(Encoder):
    """`room` is how many tokens of `max_length` a prompt must leave for its reply."""

    def __init__(self, *arguments: Any, room: int, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._room = room

    def encode(
        self, rows: list[SourceRow], report: SourceStats, *, source: int = 0, skip_bad_rows: bool = False
    ) -> list[Sample]:
        report.max_length, report.overlong = self.max_length, self.options.overlong
        report.rows += len(rows)
        samples = []
        for row in rows:
            try:
                if sample := self._sample(row, report, source):
                    samples.append(sample)
            except UserError as error:
                if not (skip_bad_rows and isinstance(error, RowError)):
                    kind = RowError if isinstance(error, RowError) else UserError
                    raise kind(f"{row.place}: {error}") from error
                report.count(counted.BAD_ROWS, row.place)
        report.samples += len(samples)
        report.tokens += sum(sample.token_count for sample in samples)
        return samples

    def fingerprint_parts(self) -> list[Any]:
        return [*super().fingerprint_parts(), self._room]

    def _sample(self, row: SourceRow, report: SourceStats, source: int) -> Sample | None:
        ignored = self._renderer.ignored
        viewed, _ = formatted(row, self.formatting_func, self.options.dataset_text_field, ignored)
        if (example := self.transform(viewed)) is None:
            report.count(counted.LEFT_OUT, row.place)
            return None
        if not isinstance(example, Example) or len(example.contents) != 1 or example.values:
            raise UserError(f"The transform must return an `Example` of one prompt, not {brief(example)}.")
        prompt, ids = self._read(example.contents[0], viewed, row.folder)
        if not ids:
            raise RowError("The prompt has no tokens.")
        # Rewards also get the columns that a `formatting_func` left out.
        data = _storable({**without(row.data, ignored), **viewed.data}, has_images=min(ids) < 0)
        remember(report.formats, ["prompts"])
        if not self._fits(len(ids), row.place, report):
            return None
        text = json.dumps([prompt, data, {**row.columns, **viewed.columns}], default=_with_images_as_json)
        own_ids, images = self.images.unkeyed(np.array(ids, np.int64))
        sequence = TokenSequence(own_ids.astype(np.int32), np.full(len(ids), IGNORE, np.int32), images=images)
        if images:
            report.count(counted.IMAGES, row.place, len(images))
        return Sample((sequence,), {_ROW: np.frombuffer(text.encode(), np.uint8)}, row.index, source)

    def _read(self, content: Content, row: RowView, folder: str) -> tuple[Any, list[int]]:
        """The prompt as JSON, and its ids."""
        if isinstance(content, Tokens):
            return None, check_tokens(content, self.vocab_size, {}).sequence.input_ids.tolist()
        if not isinstance(content, Text | Chat):
            raise UserError(f"A prompt is a Text, a Chat or Tokens, not {brief(content)}.")
        if isinstance(content, Text):
            return self.read_prompt(content.text, row, folder)
        chat = attrs.evolve(content, messages=read_messages(content.messages))
        if not chat.messages:
            raise RowError("The prompt has no messages.")
        if chat.tools and not self._shows_tools:
            raise UserError(
                "The prompt has tools, and the chat template would hide them from the model. Use a template "
                "that shows them, such as `chat_template: chatml`."
            )
        attached, ids = self.read_prompt(chat, row, folder)
        return attrs.asdict(attached, recurse=False), ids  # type: ignore[arg-type]

    @cached_property
    def _shows_tools(self) -> bool:
        return ChatTemplate(self.tokenizer, self.options.chat_template_kwargs).shows_tools

    def _fits(self, length: int, place: str, report: SourceStats) -> bool:
        report.longest = max(report.longest, length + self._room)
        if length + self._room <= self.max_length:
            return True
        if self.options.overlong != "drop":
            raise UserError(
                f"The prompt has {length:,} tokens and its reply may have {self._room:,}, together over "
                f"`max_length: {self.max_length}`. A prompt is never cut. Raise that, allow shorter replies, "
                "or set `overlong: drop`."
            )
        report.count(counted.DROPPED_LONG, place)
        return False


def unpack(sample: Sample) -> tuple[str | Chat | list[int], RowView]:
    """The prompt that a sample stands for, and the row that it was made from."""
    prompt, data, columns = json.loads(sample.values[_ROW].tobytes())
    if prompt is None:
        prompt = sample.sequences[0].input_ids.tolist()
    return Chat(**prompt) if isinstance(prompt, dict) else prompt, RowView(data, columns)


def _storable(data: Mapping[str, Any], *, has_images: bool) -> Mapping[str, Any]:
    for column, value in data.items():
        way_out = f"To train without it, set `ignore_keys: [{column}]`."
        is_read = has_images and fold(column) in IMAGE_COLUMNS
        if fold(column) in MEDIA and not is_read and not is_blank(value):
            raise RowError(f"The column {column!r} holds media that the prompt doesn't have. {way_out}")
        try:
            json.dumps(value, default=_with_images_as_json if has_images else _as_json)
        except TypeError as error:
            raise RowError(f"The column {column!r} can't be kept as JSON: {error}. {way_out}") from None
    return data


def _with_images_as_json(value: Any) -> Any:
    is_image = isinstance(value, bytes) or hasattr(value, "getexif")
    return files.as_text(files.source_of(value)) if is_image else _as_json(value)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | Decimal | UUID):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
