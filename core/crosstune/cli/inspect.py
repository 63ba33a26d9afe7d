"""`crosstune inspect`: shows what a run would train on, without loading weights."""

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import attrs
import numpy as np
from rich.console import Console
from rich.text import Text

from crosstune import api
from crosstune.cli.configs import run_values
from crosstune.config.secrets import without_secrets
from crosstune.config.values import convert
from crosstune.data.chat.marks import common_length
from crosstune.data.feeds.feed import Feed
from crosstune.data.samples import IGNORE, Image, Sample, TokenSequence
from crosstune.data.sources.entries import check_entries
from crosstune.data.tokens.prompt_encoder import unpack
from crosstune.errors import UserError
from crosstune.layout.rounds import WORTHWHILE_SAVING, prefix_saving
from crosstune.run.plan import Plan
from crosstune.trainers.base import plan_for

ABOUT = "Shows what would be trained on. --rows N shows N rows; --json prints every sequence."
STREAM_SAMPLES = 10_000
"""How much of a stream the statistics cover. A stream may have no end."""
SHARING_STEPS = 20
_SPAN_CHARACTERS = 600
_BINS, _BAR = 8, 40


def command(arguments: Sequence[str]) -> None:
    values = run_values(arguments, "inspect", ABOUT)
    as_json = convert("json", values.pop("json", False), bool)
    rows = convert("rows", values.pop("rows", 3), int)
    trainer = api.make_trainer(None, values, needs_backend=False)
    if trainer.config.dataset is None and trainer.config.eval_dataset is None:
        raise UserError("There is nothing to inspect. Name a file, such as `--dataset train.jsonl`.")
    check_entries(trainer.config.dataset)
    plan = plan_for(trainer, None)
    show(plan, as_json=as_json, rows=rows, tags=plan.model_config.id2label if plan.spec.head.tags else None)


def show(plan: Plan, *, as_json: bool, rows: int, tags: Mapping[int, str] | None = None) -> None:
    """Print every sequence as a line of JSON, or else `rows` samples and a summary for a reader."""
    feed = plan.data.train or next(iter(plan.data.evaluation.values()))
    if as_json:
        sys.stdout.writelines(_json_lines(feed.samples()))
        plan.data.log_reports()  # The lines on stdout don't show what was cut or dropped.
        return

    screen = _Screen()
    streaming = feed.steps_per_epoch is None
    lengths: Counter[int] = Counter()
    for number, sample in enumerate(islice(feed.samples(), STREAM_SAMPLES if streaming else None)):
        lengths.update(map(len, sample.sequences))
        if number == 0 and rows > 0 and sample.target_count:
            what = "A tag follows its word's first token, " if tags else "Targets are shown "
            screen.show(Text(what) + screen.target("like this") + ".")
        if number < rows and plan.recipe.online:
            _show_prompt(screen, sample, plan.tokenizer)
        elif number < rows:
            _show_sample(screen, sample, plan.tokenizer, getattr(plan.config, "label_names", None), tags)

    covered = f" (of at most the first {STREAM_SAMPLES:,} samples)" if streaming else ""
    screen.heading(f"Sequence lengths{covered}")
    screen.lines(_histogram(lengths))
    screen.heading("Sources")
    screen.lines(line for report in plan.data.reports for line in report.summary())
    if warnings := [line for report in plan.data.reports for line in report.warnings()]:
        screen.heading("Warnings")
        screen.lines(warnings)
    if plan.data.train is not None:
        screen.heading("Steps")
        if feed.packing_fill is not None:
            screen.lines([f"packing fill: {feed.packing_fill:.1%}"])
        per_epoch = "unknown for a stream" if streaming else f"{plan.steps_per_epoch:,}"
        screen.lines([f"steps an epoch: {per_epoch}", f"steps in all: {plan.total_steps or 0:,}"])
        screen.lines([f"shared prefixes: {_sharing(plan, feed)}"])


def _sharing(plan: Plan, feed: Feed) -> str:
    if reason := plan.why_no_trees:
        return f"none, because {reason}"
    if plan.config.share_prefixes is False:
        return "none, because `share_prefixes` is false"
    if plan.recipe.online:
        return "a prompt is computed once for its replies"
    steps = list(islice(feed.steps(), min(SHARING_STEPS, plan.total_steps or SHARING_STEPS)))
    sizes = [
        sum(len(ids) for each in step.samples for ids in plan.reading.needed_ids(each)) for step in steps
    ]
    shared = [
        size / prefix_saving(step.samples, plan.reading) for step, size in zip(steps, sizes, strict=True)
    ]
    saving = sum(sizes) / sum(shared) if any(sizes) else 1.0
    text = f"{1 - 1 / saving:.1%} fewer tokens to compute ({saving:.2f}x), over the first {len(steps)} steps"
    declined = saving < WORTHWHILE_SAVING and plan.config.share_prefixes == "auto"
    return f"{text}, too few to be worth it" if declined else text


def _json_lines(samples: Iterable[Sample]) -> Iterator[str]:
    for sample in samples:
        for sequence in sample.sequences:
            ids, labels = sequence.input_ids.tolist(), sequence.labels.tolist()
            line = {"row": int(sample.row), "input_ids": ids, "labels": labels}
            images = [{"size": image.size, "tokens": image.tokens} for image, _, _ in sequence.images]
            yield json.dumps(line | ({"images": images} if images else {})) + "\n"


class _Screen:
    """Standard output. A user's text can't move the cursor, be read as markup, or fail to encode."""

    def __init__(self) -> None:
        self._console = Console(soft_wrap=True, highlight=False)
        self._started = False
        self._coloured = self._console.color_system is not None and not self._console.no_color
        self._marks = ("⟦", "⟧") if self._console.encoding.startswith("utf") else ("[[", "]]")

    def show(self, text: Text) -> None:
        self._console.print(text)
        self._started = True

    def heading(self, title: str) -> None:
        self.show(Text(("\n" if self._started else "") + self._escape(title), "bold"))

    def lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.show(Text("  " + self._escape(line)))

    def context(self, text: str) -> Text:
        return Text().append(self._escape(text), "dim")

    def target(self, text: str) -> Text:
        if self._coloured:
            return Text().append(self._escape(text), "green")
        return Text(self._escape(text).join(self._marks))

    def _escape(self, text: str) -> str:
        def escape(character: str) -> str:
            if character.isprintable() and character not in "⟦⟧":
                return character
            return ascii(character)[1:-1] + ("\n" if character == "\n" else "")

        encoding = self._console.encoding
        return "".join(map(escape, text)).encode(encoding, "backslashreplace").decode(encoding)


def _show_sample(
    screen: _Screen,
    sample: Sample,
    tokenizer: Any,
    classes: Sequence[str] | None = None,
    tags: Mapping[int, str] | None = None,
) -> None:
    named = {name: np.asarray(value).tolist() for name, value in sample.values.items()}
    if classes and isinstance(named.get("label"), int):
        named["label"] = classes[named["label"]]
    values = "".join(f", {name} {value}" for name, value in named.items())
    source = f"Source {sample.source}, row" if sample.source else "Row"
    for number, sequence in enumerate(sample.sequences, 1):
        which = f", sequence {number} of {len(sample.sequences)}" if len(sample.sequences) > 1 else ""
        targets = f", {sequence.target_count:,} targets" if sequence.target_count else ""
        screen.heading(f"{source} {sample.row}{which}: {len(sequence):,} tokens{targets}{values}")
        shown = Text()
        for text, is_target in _tagged(sequence, tokenizer, tags) if tags else _spans(sequence, tokenizer):
            if sequence.images:
                text = _without_repeats(text, tokenizer.decode([sequence.images[0].image.token_id]))
            shown += (screen.target if is_target else screen.context)(_shorten(text))
        screen.show(shown)
        screen.lines(_image_line(number, image) for number, (image, _, _) in enumerate(sequence.images, 1))


def _without_repeats(text: str, token: str) -> str:
    return re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"{token}x{run[0].count(token)}", text)


def _image_line(number: int, image: Image) -> str:
    place = f", {without_secrets(image.source)}" if isinstance(image.source, str) else ""
    return f"image {number}: {image.size[0]} x {image.size[1]} pixels, {image.tokens:,} tokens{place}"


def _show_prompt(screen: _Screen, prompt: Sample, tokenizer: Any) -> None:
    _show_sample(screen, attrs.evolve(prompt, values={}), tokenizer)
    screen.lines([f"Its reply will be sampled. The row's columns: {', '.join(unpack(prompt)[1])}."])


def _spans(sequence: TokenSequence, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """The text of each span of targets, and of the context between them."""
    targets = sequence.labels != IGNORE
    starts = [0, *(np.flatnonzero(np.diff(targets)) + 1).tolist()]
    return zip(_texts(sequence, tokenizer, starts), targets[starts].tolist(), strict=True)


def _tagged(sequence: TokenSequence, tokenizer: Any, names: Mapping[int, str]) -> Iterator[tuple[str, bool]]:
    """The text, with the name of each tag after its token."""
    places = np.flatnonzero(sequence.labels != IGNORE)
    *texts, rest = _texts(sequence, tokenizer, [0, *(places + 1).tolist()])
    for text, label in zip(texts, sequence.labels[places].tolist(), strict=True):
        yield from [(text, False), (f"/{names[label]}", True)]
    yield rest, False


def _texts(sequence: TokenSequence, tokenizer: Any, starts: Sequence[int]) -> list[str]:
    """The text from each of these tokens to the next."""

    def decode(stop: int) -> str:
        return str(tokenizer.decode(sequence.input_ids[:stop].tolist(), clean_up_tokenization_spaces=False))

    # Decoding a span by itself would lose its leading space, so each is cut from the whole text.
    text = decode(len(sequence))
    cuts = [common_length(decode(edge), text) for edge in (*starts, len(sequence))]
    return [text[start:stop] for start, stop in pairwise(cuts)]


def _shorten(text: str) -> str:
    hidden, half = len(text) - _SPAN_CHARACTERS, _SPAN_CHARACTERS // 2
    return text if hidden < 100 else f"{text[:half]} ...({hidden:,} characters not shown)... {text[-half:]}"


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    if not lengths:
        return
    shortest, longest = min(lengths), max(lengths)
    width = (longest - shortest) // _BINS + 1
    bins: Counter[int] = Counter()
    for length, count in lengths.items():
        bins[(length - shortest) // width] += count
    for index in range(max(bins) + 1):
        low = shortest + index * width
        bar = "#" * math.ceil(bins[index] * _BAR / max(bins.values()))
        yield f"{low:>7,} to {min(low + width - 1, longest):>7,} {bins[index]:>9,} {bar}".rstrip()
    ordered = sorted(lengths)
    median = ordered[np.searchsorted(np.cumsum([lengths[n] for n in ordered]), lengths.total() / 2)]
    yield f"shortest {shortest:,}, median {median:,}, longest {longest:,}"
