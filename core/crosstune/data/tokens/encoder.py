"""Rows in, samples out: each row is described by a transform, then all are tokenised in one batch."""

import json
from collections.abc import Callable, Iterator
from typing import Any, cast

import attrs
import numpy as np
import xxhash
from numpy.typing import NDArray

from crosstune.config.schema import key_types
from crosstune.data.examples import Chat, Completion, Content, Document, Example, Row, Text, Tokens, Words
from crosstune.data.formats.cells import brief, read_text
from crosstune.data.formats.formatting import FormattingFunc, formatted
from crosstune.data.formats.rows import RowView, without
from crosstune.data.images.options import ImageOptions
from crosstune.data.images.processor import ImageProcessor
from crosstune.data.images.reader import ImageReader
from crosstune.data.samples import IGNORE, Image, Sample, SourceRow, TokenSequence
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import Notes, SourceStats, remember
from crosstune.data.stats.keys import boolean_labels, check_columns
from crosstune.data.tokens.byte_level import QuickTokeniser
from crosstune.data.tokens.coverage import Coverage
from crosstune.data.tokens.excerpts import PIECE_CHARACTERS, Excerpter, Omitted
from crosstune.data.tokens.lengths import Fitter, LongText
from crosstune.data.tokens.options import EncodingOptions
from crosstune.data.tokens.relabel import DataCollator, refuse_masked_lm, relabel
from crosstune.data.tokens.rendering import Rendered, Renderer, check_unicode
from crosstune.data.tokens.sequences import (
    FullSequence,
    Labeller,
    check_tokens,
    encode_documents,
    with_one_start,
)
from crosstune.data.tokens.tokenised import Tokenised, reset_backend
from crosstune.data.tokens.tokenizer import prompt_ids
from crosstune.data.tokens.words import WordLabeller, check_words
from crosstune.errors import RowError, UserError

_Input = Rendered | Document | Words | FullSequence
"""What becomes one sequence of a sample. Pretokenised ids are one already."""

_DROPPED = {counted.REASONING_DROPPED, counted.CONTEXT_DROPPED, counted.TOOLS_DROPPED}


@attrs.frozen
class _PendingRow:
    """A row on its way to becoming a sample."""

    row: SourceRow
    parts: list[_Input]
    omitted: list[Omitted]
    """What was cut off each part before tokenising."""
    values: dict[str, NDArray[Any]]
    plain_text: bool
    notes: Notes
    one_prompt: bool
    """Its parts are completions of the same prompt."""
    turns: bool
    """Its parts are the turns of one chat."""


class Encoder:
    """Makes samples of rows, and counts in a `SourceStats` all that it cuts, drops or doubts.

    `transform` describes a row, or returns None to leave it out. `long_text` is for plain text over
    `max_length`: "cut" follows `overlong`, "split" makes several samples, and "keep" leaves it whole for a
    packer that splits. `vocab_size` bounds pretokenised ids.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: EncodingOptions,
        transform: Callable[[Row], Example | None],
        *,
        max_length: int,
        long_text: LongText = "cut",
        formatting_func: FormattingFunc | None = None,
        data_collator: DataCollator | None = None,
        vocab_size: int | None = None,
        images: ImageReader | None = None,
    ) -> None:
        if data_collator is not None:
            refuse_masked_lm(data_collator)
        self.tokenizer = tokenizer
        self.options = options
        self.transform = transform
        self.max_length = max_length
        self.long_text = long_text
        self.formatting_func = formatting_func
        self.data_collator = data_collator
        self.vocab_size = vocab_size or len(tokenizer)
        self._renderer = Renderer(tokenizer, options)
        no_processor = ImageProcessor({}, None, tokenizer, None)
        self.images = images or ImageReader(no_processor, ImageOptions(), self._renderer.ignored)
        self._tokeniser = QuickTokeniser(tokenizer)
        self._labeller = Labeller(tokenizer, options)
        self._word_labeller = WordLabeller(tokenizer, options, max_length)
        self._coverage = Coverage(tokenizer)
        self._excerpter = Excerpter(tokenizer, max_length, options.truncation_side)
        self._fitter = Fitter(tokenizer, options, max_length, long_text)

    def encode(
        self, rows: list[SourceRow], report: SourceStats, *, source: int = 0, skip_bad_rows: bool = False
    ) -> list[Sample]:
        """The samples of `rows`, in order. A row gives one, none, or when split, several."""
        report.max_length, report.overlong = self.max_length, self.options.overlong
        report.rows += len(rows)
        pending = []
        for row in rows:
            try:
                if described := self._describe(row, report):
                    pending.append(described)
            except UserError as error:
                if not (skip_bad_rows and isinstance(error, RowError)):
                    kind = RowError if isinstance(error, RowError) else UserError
                    raise kind(f"{row.place}: {error}") from error
                report.count(counted.BAD_ROWS, row.place)

        samples = []
        for each, members in zip(pending, self._tokenise(pending, report), strict=True):
            for phrase, examples in each.notes.items():
                report.count(phrase, each.row.place, examples=examples)
            fitted = self._fitter.fit(members, each.row.place, report, text=each.plain_text, turns=each.turns)
            for sequences in fitted:
                if len(sequences) == len(members) == 2 and not each.turns and _are_same(*sequences):
                    report.count(counted.SAME_PAIR, each.row.place)
                sample = Sample(sequences, each.values, each.row.index, source, each.plain_text)
                report.samples += 1
                report.tokens += sample.token_count
                report.targets += sample.target_count
                if images := len(sample.images):
                    report.count(counted.IMAGES, each.row.place, images)
                samples.append(sample)
        return samples

    def read_prompt(
        self, prompt: str | Chat, row: RowView | None = None, folder: str = ""
    ) -> tuple[str | Chat, list[int]]:
        """The prompt with its row's images in place, and the ids to generate from, which have their keys."""
        row = RowView(without(row.data, self._renderer.ignored), row.columns) if row else RowView({}, {})
        content = Completion(prompt, "") if isinstance(prompt, str) else prompt
        attached, images = self.images.attach(content, row, folder)
        prompt = attached if isinstance(attached, Chat) else cast(Completion, attached).prompt
        ids = prompt_ids(
            self.tokenizer,
            prompt,
            template_kwargs=self.options.chat_template_kwargs,
            add_special_tokens=self.options.add_special_tokens,
            expand=lambda text: self.images.expand(text, images)[0] if images else text,
        )
        return prompt, self.images.keyed(ids, images) if images else ids

    def fingerprint_parts(self) -> list[Any]:
        """All that decides the output: JSON values, and callables for the cache to fingerprint."""
        settings = {key: getattr(self.options, key) for key in key_types(EncodingOptions)}
        return [
            _tokenizer_digest(self.tokenizer),
            json.dumps(settings, default=str),
            [self.max_length, self.long_text, self.vocab_size],
            self.transform,
            self.formatting_func,
            self.data_collator,
            self.images.fingerprint_parts(),
        ]

    def _describe(self, row: SourceRow, report: SourceStats) -> _PendingRow | None:
        ignored, custom = self._renderer.ignored, self.formatting_func is not None
        viewed, taken = formatted(row, self.formatting_func, self.options.dataset_text_field, ignored)
        example, images = self.transform(viewed), list[list[Image]]()
        if isinstance(example, Example):
            taken |= viewed.read
            attached = [
                self.images.attach(content, viewed, row.folder, taken) for content in example.contents
            ]
            example = Example(*(content for content, _ in attached), **example.values)
            images = [own for _, own in attached]
        if not custom:  # A user's function can reach a column in ways that go unseen.
            remember(report.columns, map(str, row.data))
            remember(report.columns_read, [str(key) for key in row.data if key in viewed.read])
        if example is None:
            report.count(counted.LEFT_OUT, row.place)
            return None
        if not isinstance(example, Example) or not example.contents:
            raise UserError(
                f"The trainer's transform must return an `Example` or None, not {brief(example)}."
            )
        if viewed.format:
            remember(report.formats, [viewed.format])
        values = {name: np.asarray(value) for name, value in example.values.items()}
        for name, value in values.items():
            if value.dtype.kind not in "biuf":
                raise RowError(f"`{name}` must be a number or numbers, not {brief(example.values[name])}.")
        notes: Notes = {}
        columns = {**without(row.data, ignored), **viewed.data} if custom else viewed.data
        if not (read := viewed.read | taken).issuperset(columns):
            check_columns(columns, read, example, notes, custom=custom)
            for column, good in boolean_labels(columns, read).items():
                report.false_labels[column] = report.false_labels.get(column, 0) + (0 if good else 1)
        chats = [each for each in example.contents if self.options.split_turns and isinstance(each, Chat)]
        if chats and len(example.contents) > 1:
            raise UserError("`split_turns` is for one chat a row, and this trainer has several. Remove it.")
        if len(example.contents) > 1 and any(isinstance(each, Words) for each in example.contents):
            raise UserError("An `Example` that holds `Words` can hold nothing else.")
        parts: list[_Input]
        if chats:
            parts = [
                self._with_images(turn, images[0], some=True)
                for turn in self._renderer.turns(chats[0], notes)
            ]
        else:
            parts = [self._part(*each, notes) for each in zip(example.contents, images, strict=True)]
        if notes and len(example.contents) == 1 and isinstance(chat := example.contents[0], Chat):
            self._try_splitting(chat, notes, report)
        plain_text = len(parts) == 1 and isinstance(example.contents[0], Text) and not images[0]
        if plain_text and isinstance(parts[0], Rendered) and not parts[0].text.strip():
            report.count(counted.EMPTY, row.place)
            return None
        prompts = {each.prompt if isinstance(each, Completion) else None for each in example.contents}
        one_prompt = len(parts) > 1 and len(prompts) == 1 and None not in prompts
        omitted = [Omitted()] * len(parts)
        if not plain_text or self.long_text == "cut":
            for at, part in enumerate(parts):
                parts[at], omitted[at] = self._excerpt(part, in_group=len(parts) > 1 and not chats)
        elif isinstance(parts[0], Rendered) and len(parts[0].text) > 2 * PIECE_CHARACTERS:
            parts = [self._long_text(parts[0].text, row.place, notes, report)]
        return _PendingRow(row, parts, omitted, values, plain_text, notes, one_prompt, bool(chats))

    def _excerpt(self, part: _Input, *, in_group: bool) -> tuple[_Input, Omitted]:
        if isinstance(part, Document):
            return self._excerpter.of_document(part)
        if isinstance(part, Rendered) and part.images:
            self._excerpter.check_size(part.text, "an image may be anywhere in it")
        elif isinstance(part, Rendered) and self.data_collator is not None:
            self._excerpter.check_size(part.text, "the `data_collator` must see all of it")
        elif isinstance(part, Rendered) and in_group and self.options.truncation_side == "left":
            self._excerpter.check_size(part.text, "both sides of a pair must lose the same start")
        elif isinstance(part, Rendered):
            return self._excerpter.of_text(part)
        return part, Omitted()

    def _long_text(self, text: str, place: str, notes: Notes, report: SourceStats) -> FullSequence:
        ids: list[int] = []
        for piece, piece_ids in self._excerpter.in_pieces(text):
            self._coverage.scan([piece])
            self._note_lost_characters(piece, piece_ids, None, place, notes, report)
            ids += piece_ids
        return self._labeller.label_text(text, ids)

    def _try_splitting(self, chat: Chat, notes: Notes, report: SourceStats) -> None:
        """Advise `split_turns` only where it works, judging by the first row that loses something."""
        if new := (_DROPPED & notes.keys()) - report.cured_by_splitting.keys():
            cured = self._renderer.cured_by_splitting(chat, new)
            report.cured_by_splitting |= {phrase: phrase in cured for phrase in sorted(new)}

    def _with_images(self, rendered: Rendered, images: list[Image], *, some: bool = False) -> Rendered:
        """One turn of a chat may have only `some` of its images."""
        if images and some:
            images = images[: rendered.text.count(self.images.processor.placeholder)]
        rendered = rendered.with_images(images, self.images) if images else rendered
        self.images.check_spelled(rendered.text, images)
        return rendered

    def _part(self, content: Content, images: list[Image], notes: Notes) -> _Input:
        if isinstance(content, Chat | Completion | Text):
            placeholder = self.images.processor.placeholder if images else ""
            return self._with_images(self._renderer.render(content, notes, placeholder), images)
        if isinstance(content, Tokens):
            return check_tokens(content, self.vocab_size, notes)
        if isinstance(content, Words):
            check_unicode(content.text)
            self._renderer.note_special_tokens(content.text, notes)
            return check_words(content)
        if not isinstance(content, Document):
            raise UserError(
                f"An `Example` holds Text, Completion, Chat, Tokens, Document or Words, not {brief(content)}."
            )
        pair = None if content.pair is None else read_text(content.pair, "The second text")
        document = Document(read_text(content.text, "The text"), pair)
        check_unicode(_text_of(document))
        self._renderer.note_special_tokens(_text_of(document), notes)
        return document

    def _tokenise(self, pending: list[_PendingRow], report: SourceStats) -> Iterator[list[FullSequence]]:
        parts = [part for each in pending for part in each.parts]
        texts = [part.text for part in parts if isinstance(part, Rendered | Words)]
        documents = [part for part in parts if isinstance(part, Document)]
        self._coverage.scan([*texts, *map(_text_of, documents)])
        tokenised = iter(self._tokeniser(texts))
        special = self.options.add_special_tokens
        encoded = iter(encode_documents(self.tokenizer, documents, add_special_tokens=special))
        for each in pending:
            members, place, notes = [], each.row.place, each.notes
            for part, omitted in zip(each.parts, each.omitted, strict=True):
                if isinstance(part, Rendered | Words):
                    tokens = next(tokenised)
                    if isinstance(part, Words):
                        full = self._word_labeller.label(part, tokens, notes)
                    else:
                        full = self._labeller.label(part, tokens)
                    self._note_lost_characters(part.text, tokens.ids, tokens, place, notes, report)
                elif isinstance(part, Document):
                    full = next(encoded)
                    self._note_lost_characters(
                        _text_of(part), full.sequence.input_ids.tolist(), None, place, notes, report
                    )
                else:
                    full = part
                has_classes = isinstance(part, Document | Words)
                if self.data_collator is not None and not has_classes and len(full.sequence):
                    full = attrs.evolve(full, sequence=relabel(full.sequence, self.data_collator, notes))
                if full.sequence.images:
                    full.sequence.labels[full.sequence.keyed_ids < 0] = IGNORE
                members.append(attrs.evolve(full, omitted=omitted) if omitted.tokens else full)
            yield with_one_start(members) if each.one_prompt and not self.data_collator else members

    def _note_lost_characters(
        self,
        text: str,
        ids: list[int],
        tokens: Tokenised | None,
        place: str,
        notes: Notes,
        report: SourceStats,
    ) -> None:
        if unknown := self._coverage.count_unknown(text, ids):
            report.count(counted.UNKNOWN_TOKENS, place, unknown)
            notes[counted.UNKNOWN_ROWS] = [w[:20] for w in self._coverage.unknown_words(text, tokens)]
        if deleted := [character for character in self._coverage.deleted if character in text]:
            notes[counted.DELETED] = sorted(deleted)


def _are_same(one: TokenSequence, other: TokenSequence) -> bool:
    same_tokens = np.array_equal(one.keyed_ids, other.keyed_ids) and np.array_equal(one.labels, other.labels)
    return same_tokens and one.target_count > 0


def _text_of(document: Document) -> str:
    return f"{document.text} {document.pair}" if document.pair else document.text


def _tokenizer_digest(tokenizer: Any) -> str:
    reset_backend(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = (
        backend.to_str() if backend else repr([sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs])
    )
    settings = [
        type(tokenizer).__name__,
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        tokenizer.model_input_names,
        tokenizer.split_special_tokens,
    ]
    return xxhash.xxh3_128_hexdigest((rules + json.dumps(settings, default=str)).encode())
