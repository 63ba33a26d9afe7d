"""A tag for each word, learned at the word's first token."""

import logging
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune import Example, Outputs, RowError, Trainer, TrainerConfig, UserError, Words, option, options
from crosstune_tag.entities import Scheme, matches
from crosstune_tag.rows import NO_TAG, TAG_COLUMNS, Tag, column, read_tagged

logger = logging.getLogger("crosstune.tag")

STREAM_ROWS = 10_000
"""How much of a stream is read to find the tags. A stream may have no end."""
MOST_IDS = 10_000
"""An id past this is a token's and not a tag's."""


@options
class TagConfig(TrainerConfig):
    """Token classification"""

    label_names: tuple[str, ...] | None = option(
        default=None, help="The tags, in the model's order. Default: those of `dataset`."
    )


class TagTrainer(Trainer):
    """Named entities, parts of speech, or any other tag for each word."""

    config_class = TagConfig
    head = "tags"

    def configure(self, rows: Iterator[Mapping[str, Any]], model_config: Any) -> TagConfig:
        config: TagConfig = self.config
        own = tags_of_model(model_config)
        names = config.label_names or self._find_names(rows, own)
        if len(set(names)) != len(names) or len(names) < 2:
            raise UserError(
                f"A tagger needs two different tags or more, and here they are {list(names)}. Check the tag "
                "column of `dataset`, or set `label_names`."
            )
        logger.info("%d tags: %s", len(names), ", ".join(names[:12]) + (", ..." if len(names) > 12 else ""))
        if own and names != own:
            fate = "its outputs are given the new names" if len(own) == len(names) else "its head starts anew"
            logger.warning("The model's own tags are not these, in this order, so %s.", fate)
        self._ids = {name: index for index, name in enumerate(names)}
        self._scheme = Scheme(names)
        model_config.id2label, model_config.label2id = dict(enumerate(names)), dict(self._ids)
        return attrs.evolve(config, label_names=names)  # type: ignore[misc]

    def transform(self, row: Mapping[str, Any]) -> Example | None:
        words, tags = read_tagged(row)
        if not words:
            return None
        labels = np.array([self._id(tag) for tag in tags])
        # Both ends are marked, since `overlong: truncate` may cut off either.
        seen, total = np.cumsum(labels != NO_TAG), np.count_nonzero(labels != NO_TAG)
        return Example(Words(words, labels, {"is_first": seen == 1, "is_last": seen == total}))

    def fingerprint_parts(self) -> list[Any]:
        return [self.config.label_names]

    def loss(self, outputs: Outputs, xp: Any) -> Any:
        logits, true = outputs.logits, outputs.targets
        shifted = logits - outputs.stop_gradient(xp.max(logits, axis=1, keepdims=True))
        is_true = xp.cumulative_sum(xp.ones_like(logits), axis=1) - 1 == true[:, None]
        losses = xp.log(xp.sum(xp.exp(shifted), axis=1)) - xp.sum(shifted * is_true, axis=1)
        best = xp.argmax(logits, axis=1)
        metrics = {"accuracy": best == true}
        if self._scheme.marks_entities:
            starts_row = outputs["is_first"] | xp.roll(outputs["is_last"], 1)
            found, wanted = (self._scheme.spans(tags, starts_row, xp) for tags in (best, true))
            metrics["entities"] = xp.stack([matches(found, wanted), found.counted, wanted.counted], axis=1)
        return losses, metrics

    def summarize(self, means: Mapping[str, NDArray[Any]]) -> Mapping[str, Any]:
        metrics = dict(super().summarize(means))
        if "entities" in means:
            right, found, wanted = means["entities"]
            totals = {"precision": found, "recall": wanted, "f1": (found + wanted) / 2}
            metrics |= {name: right / total if total else 0.0 for name, total in totals.items()}
        return metrics

    def _id(self, tag: Tag) -> int:
        if tag is None:
            return NO_TAG
        if str(tag) in self._ids:
            return self._ids[str(tag)]
        if isinstance(tag, int) and tag < len(self._ids) and not any(map(str.isdigit, self._ids)):
            return tag
        raise RowError(f"The tag {tag!r} is not among the {len(self._ids)} known. List all in `label_names`.")

    def _find_names(self, rows: Iterator[Any], own: tuple[str, ...]) -> tuple[str, ...]:
        """The model's tags if they cover the data's, so that it goes on from what it knows."""
        declared, seen = self._survey(rows)
        ids = {tag for tag in seen if isinstance(tag, int)}
        named = sorted((tag for tag in seen if isinstance(tag, str)), key=_order)
        if own and set(named) <= set(own) and max(ids, default=0) < len(own):
            return own
        if declared or not ids:
            return tuple(dict.fromkeys([*declared, *named]))
        if named:
            raise UserError(
                f"Some tags are names, such as {named[0]!r}, and some are ids, such as {min(ids)}. List all "
                "the names in `label_names`, in the order of the ids."
            )
        if max(ids) >= MOST_IDS:
            raise UserError(
                f"The tags go up to {max(ids):,}. Choose their column: `columns: {{tags: NAME}}`."
            )
        logger.warning("The tags are ids with no names, so entities can't be counted. Set `label_names`.")
        return tuple(map(str, range(max(ids) + 1)))

    def _survey(self, rows: Iterator[Any]) -> tuple[list[str], set[Tag]]:
        """The names that the datasets declare, in order, and the tags that their rows have."""
        declared: dict[str, None] = {}
        seen: set[Tag] = set()
        first_error = None
        for row in islice(rows, STREAM_ROWS if self.config.streaming else None):
            try:
                seen.update(read_tagged(row)[1])
                declared |= dict.fromkeys(row.class_names(column(row, TAG_COLUMNS)) or ())
            except RowError as error:  # It is reported with its place when it is transformed.
                first_error = first_error or error
        if first_error and not seen:
            raise first_error
        if not declared and next(rows, None) is not None:
            logger.warning(
                "The tags are taken from the stream's first %s rows. If there are others, set `label_names`.",
                f"{STREAM_ROWS:,}",
            )
        return list(declared), seen


def tags_of_model(config: Any) -> tuple[str, ...]:
    """Empty if the model is not a token classifier."""
    if not any(name.endswith("ForTokenClassification") for name in config.architectures or ()):
        return ()
    return tuple(config.id2label[index] for index in range(config.num_labels))


def _order(name: str) -> tuple[bool, str, str]:
    """O, B-LOC, I-LOC, B-PER, I-PER"""
    return name != "O", name[2:] if name[1:2] == "-" else name, name
