"""What an online trainer is given and gives back, and what a run keeps of that between steps."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from crosstune.data.examples import Chat, Example, Row, Tokens
from crosstune.data.formats.cells import brief
from crosstune.data.images.files import placed_as_json, placed_from_json
from crosstune.data.samples import IGNORE, Sample, TokenSequence
from crosstune.data.tokens.encoder import Encoder
from crosstune.data.tokens.sequences import check_tokens
from crosstune.errors import UserError
from crosstune.layout.batch import TEMPERATURE

_FLAT = 1e6
"""At this temperature no token is so unlikely that a loss could overflow on it."""


@attrs.frozen(kw_only=True, eq=False)
class Prompts:
    """What one call of `rollout` is to answer. Each list has an entry for each prompt."""

    token_ids: list[list[int]]
    """An image's tokens have a negative id, by which the learner knows it in prompts and in `Tokens`."""
    contents: list[str | Chat | list[int]]
    """Before they were tokenised."""
    rows: list[Row]
    """With all their columns."""
    row_numbers: list[int]
    """Each row's place in its source, from 0."""
    places: list[str]
    """For messages: `train.jsonl, row 7`."""
    step: int
    """The number of steps taken so far."""
    total_steps: int | None
    """None outside a run."""
    seed: int
    """It follows from the run's seed and the step. Every evaluation gets the same ones."""
    training: bool
    state: Mapping[str, Any]
    """The last `Rollouts.state` of training; at first, empty."""

    def repeated(self, times: int) -> "Prompts":
        """With each prompt so many times in a row: an entry for each of its replies."""
        fields = attrs.asdict(self, recurse=False)
        for name, value in fields.items():
            fields[name] = (
                [each for each in value for _ in range(times)] if isinstance(value, list) else value
            )
        return Prompts(**fields)


@attrs.frozen(eq=False)
class Rollouts:
    """What to learn from some prompts."""

    examples: Sequence[Example]
    """Of `Tokens`. One with no targets isn't computed, but its sample or group counts in the step's mean."""
    steps: Sequence[Sequence[int]] | None = attrs.field(default=None, kw_only=True)
    """For each of the trainer's `steps_per_rollout`, the indices of its examples. By default, all."""
    metrics: Mapping[str, float] = attrs.field(factory=dict, kw_only=True)
    """Logged with each of those steps."""
    completions: Sequence[Mapping[str, Any]] = attrs.field(default=(), kw_only=True)
    """Lines for `completions.jsonl`, which get the number of the first of those steps."""
    state: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    """JSON, which checkpoints keep and the next `Prompts` bring back."""


@attrs.frozen(kw_only=True)
class Online:
    """`OnlineTrainer` documents each of these."""

    rollout: Callable[[Any, Prompts], Rollouts]
    prompts_per_rollout: int
    prompts_per_evaluation: int
    steps_per_rollout: int
    max_new_tokens: int
    temperature: float

    def __str__(self) -> str:
        prompts = "1 prompt" if self.prompts_per_rollout == 1 else f"{self.prompts_per_rollout} prompts"
        steps = "step" if self.steps_per_rollout == 1 else f"{self.steps_per_rollout} steps"
        return f"replies to {prompts} every {steps}"


@attrs.frozen(kw_only=True, eq=False)
class Drawn:
    """Rollouts as a run holds them. A checkpoint stores these fields."""

    samples: list[Sample] = attrs.field(factory=list)
    steps: list[list[int]] = attrs.field(factory=list)
    """The samples of each step that is still to be taken."""
    epoch: int = 0
    ends_epoch: bool = False
    metrics: dict[str, float] = attrs.field(factory=dict)
    completions: list[dict[str, Any]] = attrs.field(factory=list)
    state: dict[str, Any] = attrs.field(factory=dict)

    def after_a_step(self) -> "Drawn":
        later = self.steps[1:]
        return attrs.evolve(self, samples=self.samples if later else [], steps=later, completions=[])

    def to_json(self) -> str:
        def written(_: object, field: Any, value: Any) -> Any:
            return list(map(placed_as_json, value)) if field and field.name == "images" else value

        return json.dumps(attrs.asdict(self, value_serializer=written), default=lambda array: array.tolist())

    @classmethod
    def from_json(cls, text: bytes) -> "Drawn":
        fields = json.loads(text)
        samples = [
            Sample(tuple(map(_read_sequence, each["sequences"])), _arrays(each["values"]), each["row"])
            for each in fields.pop("samples")
        ]
        return cls(samples=samples, **fields)


def sampled(examples: Sequence[Example], temperature: float, encoder: Encoder) -> list[Sample]:
    """The samples of a trainer's examples, whose targets were drawn at this temperature."""

    def sequence(tokens: Tokens) -> TokenSequence:
        checked = check_tokens(tokens, encoder.vocab_size, {}, encoder.images).sequence
        values = {**checked.token_values, TEMPERATURE: np.full(len(checked), temperature, np.float32)}
        return attrs.evolve(checked, token_values=values)

    samples = []
    for index, example in enumerate(examples):
        contents = example.contents if isinstance(example, Example) else ()
        tokens = [content for content in contents if isinstance(content, Tokens)]
        if not tokens or len(tokens) < len(contents):
            raise UserError(f"Give an `Example` of the `Tokens` that were sampled, not {brief(example)}.")
        try:
            samples.append(Sample(tuple(map(sequence, tokens)), _arrays(example.values), index))
        except UserError as error:
            raise UserError(f"Example {index} of the rollouts: {error}") from error
    return samples


def stand_in(sample: Sample) -> Sample:
    """The smallest sample that has the same named values, and a target in each sequence."""

    def pair(sequence: TokenSequence) -> TokenSequence:
        values = {name: array[[-1, -1]] for name, array in sequence.token_values.items()}
        values[TEMPERATURE] = np.full(2, _FLAT, np.float32)
        ids = sequence.input_ids[[-1, -1]]
        return TokenSequence(ids, np.array([IGNORE, ids[1]], np.int32), None, values)

    return attrs.evolve(sample, sequences=tuple(map(pair, sample.sequences)))


def _read_sequence(fields: Mapping[str, Any]) -> TokenSequence:
    ids, labels = (np.array(fields[name], np.int32) for name in ("input_ids", "labels"))
    types = None if fields["token_type_ids"] is None else np.array(fields["token_type_ids"], np.int32)
    images = tuple(map(placed_from_json, fields["images"]))
    return TokenSequence(ids, labels, types, _arrays(fields["token_values"]), images)


def _arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value) for name, value in values.items()}
