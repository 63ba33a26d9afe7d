"""What a trainer's loss sees, and how its values become the sums that an engine differentiates."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from crosstune.errors import UserError, did_you_mean
from crosstune.layout.batch import Array, Batch

Namespace = Any
"""An array-API namespace: `jax.numpy`, or torch through `array_api_compat`."""

Losses = Array | tuple[Array, Mapping[str, Array]]
"""[U], alone or with named metrics that are each [U, ...]."""

REFERENCE = "reference_logprobs"
"""The name under which stored reference log-probabilities travel in `Batch.target_values`."""

STEP, MEANS, MEASURING = "crosstune.step", "crosstune.mean.", "crosstune.measuring"
"""Names in `Batch.unit_values`: the step's number, the prefix of its statistics, and the mark of the pass
that finds those. As arrays they reach any backend, and a new value compiles nothing."""

F = TypeVar("F", bound=Callable[..., Any])


def linear_loss(method: F) -> F:
    """Declare that a `loss` is a weighted sum of `outputs.logprobs`, with weights that the model can't move.

    The head then finds the gradient in its forward pass, and no logits are computed twice. A subclass that
    overrides `loss` loses the declaration.
    """
    method.is_linear = True  # type: ignore[attr-defined]
    return method


def _detach(array: Array) -> Array:
    if not hasattr(array, "detach"):
        raise UserError("The loss calls `outputs.stop_gradient`, which this backend lacks. Use another.")
    return array.detach()


@attrs.frozen(eq=False)
class Outputs:
    """What the model made of one micro-batch of N targets, S sequences and U units. All floats are fp32."""

    _batch: Batch
    _xp: Namespace
    _produced: Mapping[str, Array]
    _stop_gradient: Callable[[Array], Array] = _detach

    @property
    def logprobs(self) -> Array:
        """[N] The log-probability of each target."""
        return self._get("logprobs", 'head = "tokens"')

    @property
    def reference_logprobs(self) -> Array:
        """[N] The same, from the model as it was before training."""
        return self._get(REFERENCE, "needs_reference = True")

    @property
    def entropies(self) -> Array:
        """[N] The entropy of the distribution that each target was drawn from. It has no gradient."""
        return self._get("entropies", "`OnlineTrainer` as its base")

    @property
    def scores(self) -> Array:
        """[N] What the trainer's `score_logits` gave for each target."""
        return self._get("scores", "a `score_logits` method")

    @property
    def logits(self) -> Array:
        """[S, classes], or for tags [N, classes]."""
        return self._get("logits", 'head = "classes" or "tags"')

    @property
    def targets(self) -> Array:
        """[N] Each target's token id, or for tags its class."""
        return self._batch.target_ids

    @property
    def lengths(self) -> Array:
        """[S] How many targets each sequence has."""
        return self.sum(self._xp.ones_like(self._batch.target_weights))

    @property
    def step(self) -> Array:
        """[] How many steps the weights have taken: 0 in the first."""
        return self._batch.unit_values[STEP][0]

    def step_mean(self, name: str) -> Array:
        """[...] The mean over all the step's units of a value from `step_statistics`. It has no gradient."""
        if MEANS + name not in self._batch.unit_values:
            raise UserError(
                f"`outputs.step_mean({name!r})` is for `loss`, once `step_statistics` gives that."
            )
        return self._batch.unit_values[MEANS + name][0]

    def __getitem__(self, name: str) -> Array:
        """A value that the transform attached: [U, ...] for an example's, [N, ...] for a token's."""
        values = {**self._batch.target_values, **self._batch.unit_values}
        if name not in values:
            raise UserError(f"The loss reads {name!r}, which no example has.{did_you_mean(name, values)}")
        return values[name]

    def sum(self, per_target: Array) -> Array:
        """[N] -> [S] The sum over each sequence's targets."""
        batch, xp = self._batch, self._xp
        owned = (batch.sequence_sources[:, None] == batch.target_sequences) & (batch.target_weights > 0)
        return xp.sum(xp.where(owned, per_target, xp.zeros_like(per_target)), axis=1)

    def mean(self, per_target: Array) -> Array:
        """[N] -> [S] The mean over each sequence's targets."""
        return self.sum(per_target) / self.lengths

    def spread(self, per_sequence: Array) -> Array:
        """[S] -> [N] Each sequence's value, at each of its targets."""
        return per_sequence[self._batch.target_sequences]

    def stop_gradient(self, array: Array) -> Array:
        """The same values, as constants."""
        return self._stop_gradient(array)

    def members(self, per_sequence: Array) -> tuple[Array, ...]:
        """[S, ...] -> one [U, ...] for each member of a group: `chosen, rejected = outputs.members(x)`."""
        size = self._batch.group_size
        return tuple(per_sequence[member::size] for member in range(size))

    def _get(self, name: str, needs: str) -> Array:
        if name not in self._produced:
            raise UserError(f"The loss reads `outputs.{name}`, for which the trainer must have {needs}.")
        return self._produced[name]


@attrs.frozen(kw_only=True)
class Objective:
    """A trainer's loss, as an engine gets it."""

    loss: Callable[[Outputs, Namespace], Losses]
    score_logits: Callable[[Array, Mapping[str, Array], Namespace], Array] | None = None
    """(logits [C, V], each frozen model's logits [C, V], xp) -> [C], for one chunk of targets."""
    step_statistics: Callable[[Outputs, Namespace], Mapping[str, Array]] | None = None
    """Named values, each [U, ...], whose means over the whole step `loss` reads."""
    live_reference: bool = False
    """The engine must produce `reference_logprobs`: with the adapter off, no dropout and no gradient."""

    @property
    def linear(self) -> bool:
        """Whether d(total loss)/d(logprobs) is the same for any logprobs, and is the whole gradient."""
        return getattr(self.loss, "is_linear", False) and self.score_logits is None

    def totals(
        self,
        batch: Batch,
        produced: Mapping[str, Array],
        xp: Namespace,
        stop_gradient: Callable[[Array], Array] = _detach,
    ) -> dict[str, Array]:
        """`loss` and each metric, summed over the batch's units by their weights.

        `produced` has `logprobs` and perhaps `entropies`, `scores` and `reference_logprobs`, or has `logits`.
        """
        if REFERENCE in batch.target_values:
            produced = {**produced, REFERENCE: batch.target_values[REFERENCE]}
        outputs, weights = Outputs(batch, xp, produced, stop_gradient), batch.unit_weights
        if self.step_statistics and MEASURING in batch.unit_values:
            result: Losses = xp.zeros_like(weights), self.step_statistics(outputs, xp)
        else:
            result = self.loss(outputs, xp)
        losses, metrics = result if isinstance(result, tuple) else (result, {})
        totals = {}
        for name, values in {**metrics, "loss": losses}.items():
            shape = tuple(values.shape)
            if (shape if name == "loss" else shape[:1]) != tuple(weights.shape):
                raise UserError(
                    f"The trainer's `{name}` has shape {shape}, but its unit is the {batch.unit} and this "
                    f"batch has {weights.shape[0]}. Return one value for each {batch.unit}; the core "
                    "averages them."
                )
            spread = xp.reshape(weights, (-1,) + (1,) * (len(shape) - 1))
            totals[name] = xp.sum(xp.astype(values, xp.float32) * spread, axis=0)
        return totals
