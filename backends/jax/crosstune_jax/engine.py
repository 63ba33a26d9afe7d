"""The engine: it owns the arrays, and feeds them to the compiled programs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from crosstune import UserError
from crosstune.backend import (
    Adapter,
    Batch,
    Budget,
    EngineOptions,
    Footprint,
    Image,
    Tensor,
    Totals,
    Vision,
    check_room,
    unread,
)
from crosstune_jax.collator import stack
from crosstune_jax.cpu import tuning
from crosstune_jax.decoder import JaxDecoder
from crosstune_jax.generate import generate, with_keys
from crosstune_jax.images import Encoded, Images, at_tokens, by_image
from crosstune_jax.models.model import Model
from crosstune_jax.programs import Programs, memory_errors
from crosstune_jax.step import Counting, Features, State, Step
from crosstune_jax.tensors import to_devices
from crosstune_jax.weight import Values


class JaxEngine:
    """The weights live in the model's own variables, so `native` is always current."""

    why_no_trees = None

    def __init__(
        self, step: Step, options: EngineOptions, footprint: Footprint, vision: Vision | None = None
    ) -> None:
        self.footprint, self._has_experts = footprint, bool(step.model.layers.experts())
        self._step, self._trained = step, step.model.trained()
        self._programs = Programs(step, options)
        self.why_no_images = step.model.origin.why_no_images
        self._images = Images(step, self._programs, vision) if vision and not self.why_no_images else None
        self._optimizer = self._programs.optimizer
        self._optimizer_state: Any = None
        self._gradients: Values | None = None
        self._totals: list[Any] = []

    @property
    def native(self) -> Model:
        return self._step.model

    @property
    def adapter(self) -> Adapter | None:
        return self.native.origin.adapter

    @property
    def budget(self) -> Budget:
        return self._step.budget

    def accumulate(
        self, batches: Sequence[Batch], *, scale: float, seed: int, last: bool, balance: Tensor | None = None
    ) -> int:
        with self._programs.running():
            # If anything here fails, the step's gradients are gone, and the weights are those of the last.
            gradients, totals, self._gradients, self._totals = self._gradients, self._totals, None, []
            gradients = gradients or self._first_gradients()
            state, batch, encoded = self._inputs(batches, seed=seed, reference=True)
            counting = Counting(self._token_counts(batches, batch), balance) if self._has_experts else None
            gradients, more, d_tokens = self._programs.accumulate(
                gradients, state, batch, *_scalars(scale, seed), counting
            )
            if d_tokens is not None and self._images:
                d_features = by_image(np.asarray(d_tokens), batches)
                gradients = self._images.pull(gradients, state.trained | state.fixed, encoded, d_features)
            if last:  # A device reports a failure late, and it must not seem to be the update's.
                jax.block_until_ready((more, gradients))
            self._gradients, self._totals = gradients, [*totals, more]
        return int(batch.input_ids.size)

    def route(self, batches: Sequence[Batch]) -> Tensor | None:
        if not self._has_experts:
            return None
        with self._programs.running():
            state, batch, _ = self._inputs(batches)
            return np.array(self._programs.route(state, batch, self._token_counts(batches, batch)))

    def update(self, learning_rate: float, loss_scale: float = 1.0) -> tuple[Totals, float]:
        with self._programs.running():
            rounds, self._totals = jax.device_get(self._totals), []
            totals = jax.tree.map(lambda *each: np.sum(each, axis=0, dtype=np.float64), *rounds)
            scalars = np.float32(learning_rate), np.float32(totals["loss"]), np.float32(loss_scale)
            trained, self._optimizer_state, norm = self._optimizer.update(
                self._step.state().trained, self._started_state(), self._gradients, *scalars
            )
            self._gradients = self._optimizer.clear(self._gradients)
            for name, value in trained.items():
                self._trained[name].set_value(value)
            return totals, float(norm)

    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        with self._programs.running():
            state, batch, _ = self._inputs(batches, reference=True)
            return jax.device_get(self._programs.evaluate(state, batch))  # type: ignore[no-any-return]

    def predict(self, batches: Sequence[Batch]) -> list[Tensor]:
        with self._programs.running():
            state, batch, _ = self._inputs(batches)
            return list(np.array(self._programs.predict(state, batch)))

    def generate(
        self, prompt: Sequence[int], limit: int, choose: Callable[[Tensor], int], images: Sequence[Image] = ()
    ) -> Iterator[int]:
        if self.native.lm_head is None:
            raise UserError("A classifier can't generate text. Use `crosstune predict`.")
        ids = with_keys(prompt, images)
        self._check(np.array(ids), len(ids))
        return generate(self.native.architecture, self.decoder(), ids, limit, choose, images)

    def why_no_decoder(self) -> None:
        """Every family has one."""

    def decoder(self) -> JaxDecoder:
        return JaxDecoder(self._step, self._programs, self._encode)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.native.tensors()

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        return self.native.origin.naming.stored(self._optimizer.tensors(self._started_state()))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        read = self.native.origin.naming.loaded(unread(weights)).__getitem__
        with memory_errors():
            # A model that was made from scratch on another backend may have started from other values.
            frozen = map(self.native.saved().__getitem__, self.native.origin.frozen_weights)
            for weight in (*self._trained.values(), *frozen):
                weight.set_value(to_devices(weight.label, weight.get_value(), read))

    def load_optimizer_state(self, state: Mapping[str, Tensor], step: int) -> None:
        with memory_errors():
            self._optimizer_state = None
            self._optimizer_state = self._optimizer.from_tensors(
                self.native.origin.naming.loaded(unread(state)), step
            )

    def _first_gradients(self) -> Values:
        """All that a run keeps takes its place in memory before any activations do."""
        with tuning.leaving_heap_gap():
            self._started_state()
            gradients: Values = self._optimizer.zero_gradients()
        return gradients

    def _started_state(self) -> Any:
        if self._optimizer_state is None:
            if self._step.platform == "cpu" and self._optimizer.is_built_in:
                check_room(self.budget.state_bytes, "The weights, their gradients and the optimiser")
            with self._programs.running():
                self._optimizer_state = self._optimizer.init(self._step.state().trained)
        return self._optimizer_state

    def _inputs(
        self, batches: Sequence[Batch], *, seed: int | None = None, reference: bool = False
    ) -> tuple[State, Batch, Encoded]:
        """A round on the devices, with its images' features. `reference`: the objective will be computed."""
        state, batch, encoded = self._step.state(), stack(batches, self._step.multiple), Encoded()
        text = batch.input_ids[batch.image_tokens.rows < 0] if batch.image_tokens else batch.input_ids
        self._check(np.append(text, batch.target_ids), batch.position_ids.max() + 1)
        if images := [image for each in batches for image in each.images]:
            if self._step.others and self._step.objective.score_logits:
                raise UserError(
                    f"On jax, `{min(self._step.others)}` can't be given images. Use `--backend torch`."
                )
            reference = reference and self._step.objective.live_reference
            encoded = self._encode(state.trained | state.fixed, images, seed=seed, reference=reference)
            own, plain = (
                self._programs.to_replicas(at_tokens(table, batches, batch.input_ids.shape[1]))
                if table
                else None
                for table in (encoded.own, encoded.reference)
            )
            state = state._replace(features=Features(own, plain))
        return state, batch.map(self._programs.to_replicas), encoded

    def _encode(self, values: Values, images: Sequence[Image], **settings: Any) -> Encoded:
        if self._images is None:
            raise UserError(f"An image can't be used: {self.why_no_images}.")
        return self._images.encode(values, images, **settings)

    def _token_counts(self, batches: Sequence[Batch], stacked: Batch) -> jax.Array:
        padded = [np.pad(b.token_counts(), (0, stacked.sizes[0] - b.sizes[0])) for b in batches]
        return self._programs.to_replicas(np.stack(padded))

    def _check(self, ids: Tensor, length: int) -> None:
        """jax reads the nearest row when an index is out of range, and says nothing."""
        for model in (self.native, *self._step.others.values()):
            if ids.max() >= (size := model.architecture.text.vocab_size):
                raise UserError(
                    f"Token {ids.max()} is outside the model's vocabulary of {size}. Check `tokenizer`."
                )
            if length > (longest := model.architecture.longest or length):
                raise UserError(
                    f"A sequence has {length} tokens, but the model has positions for {longest}. "
                    f"Set `max_length` to at most {longest}."
                )


def _scalars(scale: float, seed: int) -> tuple[Tensor, Tensor]:
    """As arrays, so that a new value compiles nothing. A random key is two 32-bit words."""
    return np.array(scale, np.float32), np.array(divmod(seed % 2**64, 2**32), np.uint32)
