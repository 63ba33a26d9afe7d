"""What happened to the rows of one source. Its size is bounded however many rows pass."""

from collections.abc import Iterable
from operator import itemgetter

import attrs

from crosstune.data.formats.detect import LABEL_COLUMNS
from crosstune.data.formats.rows import fold
from crosstune.errors import OverlongError, UserError

PLACES_KEPT = 3
NAMES_KEPT = 40

Notes = dict[str, list[str]]
"""Phrases to count once for a row, each with the characters, tokens or keys at fault, if there are any."""

BAD_ROWS = "bad rows skipped"
LEFT_OUT = "rows left out by the trainer"
TRUNCATED = "rows truncated to max_length"
TOKENS_CUT = "tokens cut off"
SPLIT = "long texts split"
WINDOWED = "long rows read in several windows"
WORD_CUT = "rows with a word that is longer than max_length"
WORD_LOST = "rows with a word that has no token of its own"
DROPPED_LONG = "rows dropped for being over max_length"
DROPPED_PROMPT = "rows dropped because no target fits in max_length"
DROPPED_IMAGE = "rows dropped because max_length would cut off an image or every target"
IMAGES = "images"
NO_TARGET = "rows dropped for having no target"
EMPTY = "rows dropped for being empty"
EMPTY_REQUEST = "rows with an empty user message"
EMPTY_REPLY = "rows with an empty reply"
TURN_OFF = "rows with a turn marked as context only"
UNKNOWN_ROWS = "rows with characters unknown to the vocabulary"
UNKNOWN_TOKENS = "unknown tokens"
DELETED = "rows with characters that the tokenizer deletes"
SPECIAL_TEXT = "rows whose text spells a special token"
ROLE_MARKERS = "plain-text rows that hold the chat template's role markers"
OTHER_LABELS = "rows whose labels differ from their input_ids"
RELABELLED = "rows whose targets the data_collator changed"
EOS_MASKED = "rows whose last token the data_collator masked as padding"
UNCLOSED = "rows with a reply that the template ends with no end-of-turn token"
REPLY_ALTERED = "rows with a reply that the template rewrites"
REASONING_DROPPED = "rows with reasoning that the template drops"
TOOLS_DROPPED = "rows with tools that the template drops"
CONTEXT_DROPPED = "rows with a message that the template drops"
KEYS_UNUSED = "rows with keys in a message that nothing reads"
TEXT_UNUSED = "rows with a column that may belong in the sample, and is left out"
SAME_PAIR = "pairs whose chosen and rejected sides are the same"

_TOO_LONG = (TRUNCATED, WINDOWED, DROPPED_LONG, DROPPED_PROMPT, DROPPED_IMAGE)
_REJECTED = ("rejected_response", "rejected_messages")
_DPO = "To learn the preference, use `trainer: dpo`."
_CHATML = "`chat_template: chatml` keeps everything."
_ADVICE = {
    BAD_ROWS: "`on_bad_row: error` shows the cause.",
    TRUNCATED: "",
    WINDOWED: "Every word is kept, but sees only its own window.",
    WORD_CUT: "The model sees only its start.",
    WORD_LOST: "The unknown token, or else padding, stands in for it.",
    DROPPED_LONG: "",
    DROPPED_PROMPT: "Their prompts alone fill it.",
    DROPPED_IMAGE: "`max_image_pixels` gives an image fewer tokens.",
    NO_TARGET: "A chat needs an assistant turn to learn, and a text two tokens.",
    EMPTY: "",
    EMPTY_REQUEST: "They teach the model to answer a question that was never asked.",
    EMPTY_REPLY: "They teach the model to answer with nothing.",
    UNKNOWN_ROWS: "`add_missing_characters: true` adds them.",
    DELETED: "`add_missing_characters: true` keeps them.",
    SPECIAL_TEXT: "It is read as that token, not as text.",
    ROLE_MARKERS: "The user's turns are learned too. Give `messages` to learn only the replies.",
    OTHER_LABELS: "They are learned as given: `labels[i]` from the tokens before `i`.",
    EOS_MASKED: "The model won't learn to stop. crosstune's DataCollatorForLanguageModeling keeps it.",
    UNCLOSED: "The model doesn't learn to stop there. `chat_template: chatml` ends every turn.",
    REPLY_ALTERED: "`crosstune inspect` shows what is learned.",
    REASONING_DROPPED: f"It is not learned. {_CHATML}",
    TOOLS_DROPPED: f"The model never sees them. {_CHATML}",
    CONTEXT_DROPPED: f"The model never sees it. {_CHATML}",
    KEYS_UNUSED: "The model never sees them. Name them in `ignore_keys` if that is right.",
    TEXT_UNUSED: "Map it with `columns` or a `formatting_func`, or name it in `ignore_keys`.",
    SAME_PAIR: "Their tokens are identical, so they teach no preference.",
}
"""The counts that deserve a warning, and what it adds."""


@attrs.define
class SourceStats:
    name: str
    rows: int = 0
    """Rows that reached the encoder."""
    samples: int = 0
    tokens: int = 0
    targets: int = 0
    targets_lost: int = 0
    """Those that `max_length` cut off or dropped."""
    longest: int = 0
    """The longest sequence that `max_length` applied to, before it did."""
    max_length: int = 0
    overlong: str | None = None
    formats: list[str] = attrs.field(factory=list)
    columns: list[str] = attrs.field(factory=list)
    columns_read: list[str] = attrs.field(factory=list)
    counts: dict[str, int] = attrs.field(factory=dict)
    places: dict[str, list[str]] = attrs.field(factory=dict)
    examples: dict[str, list[str]] = attrs.field(factory=dict)
    """For some counts, the characters or tokens at fault."""
    cured_by_splitting: dict[str, bool] = attrs.field(factory=dict)
    """For a count of something that the template drops, whether `split_turns` keeps it."""
    false_labels: dict[str, int] = attrs.field(factory=dict)
    """For an unused column that marks bad replies, as in KTO data, how many rows it marks."""
    estimated: bool = False
    """Some row was tokenised only in part, so `longest` and the counts of what was cut are estimates."""

    def count(self, what: str, place: str, amount: int = 1, *, examples: Iterable[str] = ()) -> None:
        """Add to the count of `what`, a plural phrase such as "bad rows skipped"."""
        self.counts[what] = self.counts.get(what, 0) + amount
        remember(self.places.setdefault(what, []), [place], PLACES_KEPT)
        remember(self.examples.setdefault(what, []), examples, 8)

    @property
    def unused_columns(self) -> list[str]:
        return [column for column in self.columns if column not in self.columns_read]

    def summary(self) -> list[str]:
        """Every count, in a few lines."""
        formats = f" ({', '.join(self.formats)})" if self.formats else ""
        targets = f", {self.targets:,} targets" if self.targets else ""
        lines = [
            f"{self.name}: {self.rows:,} rows{formats} -> {self.samples:,} samples,"
            f" {self.tokens:,} tokens{targets}"
        ]
        lines += [
            f"  {what}: {self._about if what == TOKENS_CUT else ''}{amount:,}"
            for what, amount in self.counts.items()
        ]
        if self.targets_lost:
            lines.append(f"  targets lost to max_length: {self._loss()}")
        if self.unused_columns:
            lines.append(f"  columns not used: {', '.join(map(repr, self.unused_columns))}")
        return lines

    def warnings(self) -> list[str]:
        """The counts that may mean the model learns something else than intended: where, and what to do."""
        lines = []
        for what, amount in self.counts.items():
            if what not in _ADVICE:
                continue
            examples = ", ".join(map(repr, self.examples.get(what, [])))
            places = "; ".join(self.places[what]) + ("; ..." if amount > len(self.places[what]) else "")
            advice = self._fit() if what in _TOO_LONG else ""
            if self.cured_by_splitting.get(what):
                advice = "So does `split_turns: true`, which learns each turn as this template serves it."
            such_as = f", such as {examples}" if examples else ""
            line = f"{what}: {amount:,}{such_as} ({places}). {_ADVICE[what]}"
            lines.append(f"{line.strip()} {advice}".strip())
        for column, amount in filter(itemgetter(1), self.false_labels.items()):
            lines.append(
                f"{self.name}: the column {column!r} is ignored, so the {amount:,} rows where it is false are"
                f" imitated too. Leave them out with `transforms: [{{name: filter, column: {column}}}]`, or"
                " learn to avoid them with a `kto` trainer from a plugin."
            )
        labels = [c for c in self.unused_columns if fold(c) in LABEL_COLUMNS and c not in self.false_labels]
        if self.targets and labels:
            lines.append(
                f"{self.name}: the column {labels[0]!r} is ignored. To predict it, use `trainer: classify`;"
                " to choose rows by it, the `filter` transform."
            )
        if self.targets and {"chosen", "rejected"} <= set(map(fold, self.unused_columns)):
            lines.append(f"{self.name}: the columns 'chosen' and 'rejected' are ignored. {_DPO}")
        elif self.targets and (rejected := [c for c in self.unused_columns if fold(c) in _REJECTED]):
            lines.append(f"{self.name}: the column {rejected[0]!r} is ignored. {_DPO}")
        return lines

    def check(self) -> None:
        """Stop a run that would learn nothing from this source, or much less than its user thinks."""
        if not self.samples:
            causes = "; ".join(f"{amount:,} {what}" for what, amount in self.counts.items()) or "it is empty"
            if self.longest > self.max_length:
                raise OverlongError(f"{self.name} has no samples left: {causes}. {self._fit()}")
            raise UserError(f"{self.name} has no samples left: {causes}.")
        if self.overlong is None and self.targets_lost * 10 > self.targets + self.targets_lost:
            raise OverlongError(
                f"{self.name} would lose {self._loss()} of its targets to `max_length: {self.max_length}`."
                f" {self._fit()} To accept the loss, set `overlong: truncate` or `overlong: drop`."
            )

    @property
    def _about(self) -> str:
        return "about " if self.estimated else ""

    def _loss(self) -> str:
        share = self.targets_lost / (self.targets + self.targets_lost)
        return f"{self._about}{self.targets_lost:,} ({share:.1%})"

    def _fit(self) -> str:
        if self.estimated:
            return f"To fit every row, `max_length` must be about {self.longest:,}."
        return f"`max_length: {self.longest}` would fit every row."


def remember(kept: list[str], items: Iterable[str], limit: int = NAMES_KEPT) -> None:
    """Add the new `items` to `kept`, up to `limit` in all."""
    for item in items:
        if len(kept) >= limit:
            return
        if item not in kept:
            kept.append(item)
