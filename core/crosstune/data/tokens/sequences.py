"""Turns rendered texts, documents and ready-made ids into token sequences, at their full length."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs
import numpy as np

from crosstune.data.examples import Document, Tokens
from crosstune.data.formats.cells import read_integers
from crosstune.data.images.reader import ImageReader
from crosstune.data.samples import IGNORE, PlacedImage, TokenSequence
from crosstune.data.stats import counts as counted
from crosstune.data.stats.counts import Notes
from crosstune.data.tokens.excerpts import Omitted
from crosstune.data.tokens.options import EncodingOptions
from crosstune.data.tokens.rendering import Rendered
from crosstune.data.tokens.tokenised import Affixes, Tokenised, find_affixes, reset_backend
from crosstune.errors import RowError, UserError


@attrs.frozen
class FullSequence:
    """A sequence before `max_length` applies."""

    sequence: TokenSequence
    reply_ends: Sequence[int] = ()
    """The lengths at which it can be cut without cutting a reply."""
    document: Document | None = None
    """What to tokenise again if it is too long, since only the tokenizer knows how to shorten a pair."""
    omitted: Omitted = attrs.field(factory=Omitted)
    """What was cut off before tokenising."""
    windows: tuple[TokenSequence, ...] | None = None
    """Of words that are too many: all of them in parts that fit, or with `overlong` set, the part to keep."""

    @property
    def length(self) -> int:
        return len(self.sequence) + self.omitted.tokens

    @property
    def target_count(self) -> int:
        return self.sequence.target_count + self.omitted.targets


class Labeller:
    """Adds the special tokens to a tokenised text, and marks its targets."""

    def __init__(self, tokenizer: Any, options: EncodingOptions) -> None:
        self._affixes = find_affixes(tokenizer) if options.add_special_tokens else Affixes([], [])
        self._append_eos = options.append_eos
        self._eos_text = tokenizer.eos_token or tokenizer.sep_token
        self._eos = tokenizer.convert_tokens_to_ids(self._eos_text) if self._eos_text else None

    def label(self, rendered: Rendered, tokens: Tokenised) -> FullSequence:
        opening = [] if rendered.is_chat else self._affixes.opened(tokens.ids)
        closing = [] if rendered.is_chat else self._closing(rendered.text)
        ids = np.array(opening + tokens.ids + closing, np.int32)
        labels = np.full(len(ids), IGNORE, np.int32)
        if rendered.learn_from is not None:
            first = len(opening) + (tokens.first_token(rendered.learn_from) if rendered.learn_from else 0)
            labels[first:] = ids[first:]
        reply_ends = []
        for start, end in rendered.replies:
            first, stop = tokens.first_token(start), tokens.stop_token(end)
            labels[first:stop] = ids[first:stop]
            reply_ends.append(stop)
        for start, end in rendered.muted:
            labels[tokens.first_token(start) : tokens.stop_token(end)] = IGNORE
        labels[:1] = IGNORE
        images = tuple(
            PlacedImage(
                image, len(opening) + tokens.first_token(start), len(opening) + tokens.stop_token(end)
            )
            for image, (start, end) in rendered.images
        )
        return FullSequence(TokenSequence(ids, labels, images=images), reply_ends)

    def label_text(self, text: str, ids: list[int]) -> FullSequence:
        """Plain text, where every token is a target."""
        opening = self._affixes.opened(ids)
        input_ids = np.array(opening + ids + self._closing(text), np.int32)
        labels = input_ids.copy()
        labels[: max(len(opening), 1)] = IGNORE
        return FullSequence(TokenSequence(input_ids, labels))

    def _closing(self, text: str) -> list[int]:
        if self._eos_text and text.rstrip().endswith(self._eos_text):
            return []
        if not self._append_eos:
            return self._affixes.closing
        if self._eos is None:
            raise UserError(
                "The tokenizer has no EOS token to end a text with. Add one, as in"
                ' `special_tokens: {eos_token: "</s>"}`, or set `append_eos: false`.'
            )
        return [self._eos]


def with_one_start(members: list[FullSequence]) -> list[FullSequence]:
    """Completions of one prompt, with targets from the same token on, so that their likelihoods compare.

    After "A: ", the space may be part of the first target in one (" yes") and not in another (" ", "1").
    """
    if not all(full.sequence.target_count for full in members):
        return members
    first = min(int(np.argmax(full.sequence.labels != IGNORE)) for full in members)
    for full in members:
        full.sequence.labels[first:] = full.sequence.input_ids[first:]
    return members


def encode_documents(
    tokenizer: Any,
    documents: Sequence[Document],
    *,
    add_special_tokens: bool,
    max_length: int | None = None,
    side: Literal["left", "right"] = "right",
) -> list[FullSequence]:
    """Each document exactly as `tokenizer(text, pair, truncation=..., max_length=...)` gives it."""
    members: dict[int, FullSequence] = {}
    own_side, tokenizer.truncation_side = tokenizer.truncation_side, side
    try:
        for paired in (False, True):
            chosen = {at: each for at, each in enumerate(documents) if bool(each.pair) == paired}
            if not chosen:
                continue
            encoded = tokenizer(
                [each.text for each in chosen.values()],
                [each.pair for each in chosen.values()] if paired else None,
                add_special_tokens=add_special_tokens,
                truncation=max_length is not None,
                max_length=max_length,
                return_attention_mask=False,
                verbose=False,
            )
            types = encoded.get("token_type_ids")
            for number, (at, document) in enumerate(chosen.items()):
                ids = np.array(encoded["input_ids"][number], np.int32)
                type_ids = None if types is None else np.array(types[number], np.int32)
                members[at] = FullSequence(
                    TokenSequence(ids, np.full_like(ids, IGNORE), type_ids), (), document
                )
    finally:
        tokenizer.truncation_side = own_side
        reset_backend(tokenizer)
    return [members[at] for at in range(len(documents))]


def check_tokens(
    tokens: Tokens, vocab_size: int, notes: Notes, reader: ImageReader | None = None
) -> FullSequence:
    """Pretokenised ids as they are, once they are known to be sound. `reader` knows the keys of images."""
    given = read_integers(tokens.input_ids, "`input_ids`")
    labels = given if tokens.labels is None else read_integers(tokens.labels, "`labels`")
    ids, images = reader.unkeyed(given) if reader else (given, ())
    if images and labels.shape == ids.shape:
        labels = np.where(given < 0, IGNORE, labels)
    values = {name: np.asarray(value) for name, value in tokens.token_values.items()}
    types = None
    if tokens.token_type_ids is not None:
        types = read_integers(tokens.token_type_ids, "`token_type_ids`").astype(np.int32)
        if np.any(types < 0):
            raise RowError(f"`token_type_ids` holds {types.min()}, but segments are numbered from 0.")
    for name, array in {"labels": labels, "token_type_ids": types, **values}.items():
        if array is not None and array.shape[:1] != ids.shape:
            raise RowError(f"`{name}` has shape {array.shape}, but there are {len(ids)} `input_ids`.")
    targets = labels != IGNORE
    for name, array in {"input_ids": ids, "labels": labels[targets]}.items():
        if len(outside := array[(array < 0) | (array >= vocab_size)]):
            raise RowError(
                f"`{name}` holds {outside[0]}, outside the vocabulary of {vocab_size:,} tokens. Was it made"
                f" with another tokenizer? Only a label may be {IGNORE}."
            )
    if np.any(targets & (labels != ids)):
        compared = targets[:-1]
        if compared.sum() > 1 and np.array_equal(labels[:-1][compared], ids[1:][compared]):
            raise RowError(
                "`labels` are already shifted: each is the next input id. crosstune shifts them itself, so"
                f" give `labels[i]` as `input_ids[i]` or {IGNORE}."
            )
        notes[counted.OTHER_LABELS] = []
    sequence = TokenSequence(ids.astype(np.int32), labels.astype(np.int32), types, values, images)
    sequence.labels[:1] = IGNORE
    return FullSequence(sequence)
