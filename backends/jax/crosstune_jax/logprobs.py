"""The vocabulary projection, on target positions only and a chunk of them at a time.

The loop stops after the last real target, which is known only at run time. Such a loop can't be
differentiated, so `backward` differentiates each chunk inside it, and no logits outlive their chunk.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import Array

from crosstune.backend import Batch
from crosstune_jax.cpu import head_tiles, tuning
from crosstune_jax.mode import Mode
from crosstune_jax.models.blocks import Linear
from crosstune_jax.models.model import Model
from crosstune_jax.sharding import by_replica
from crosstune_jax.weight import Values, bind

Produced = dict[str, Array]
"""`logprobs`, and perhaps `entropies` and `scores`: each [R, N], or [R, C] for one chunk."""


@attrs.frozen(kw_only=True)
class HeadInputs:
    """What a head works on, once the body has run."""

    model: Model
    states: Array
    """What `Head.states` gave: for a language model, [R, T, width]."""
    batch: Batch
    mode: Mode
    chunk: int
    """C, the targets whose logits exist at once."""
    score_logits: Callable[[Array, Mapping[str, Array], Any], Array] | None = None
    frozen: Mapping[str, tuple[Model, Array]] = attrs.field(factory=dict)
    """Other models, each with its hidden states."""


@attrs.frozen
class ChunkedLogprobs:
    inputs: HeadInputs

    def zeros(self) -> Produced:
        names = ["logprobs"] if self.inputs.score_logits is None else ["logprobs", "scores"]
        if self.inputs.batch.temperatures is not None:
            names.append("entropies")
        return dict.fromkeys(names, jnp.zeros(self.inputs.batch.target_ids.shape))

    def forward(self) -> Produced:
        def turn(index: Array, produced: Produced) -> Produced:
            rows = self._rows(self.inputs.states, index)
            if (matrix := self._tiled_matrix()) is None:
                values = self._values({}, rows, index)
            else:
                ids = self._of(self.inputs.batch.target_ids, index)
                values = {"logprobs": head_tiles.forward(matrix, rows[0], ids[0])[None]}
            return self._stored(produced, values, index)

        return jax.lax.fori_loop(0, self._chunks, turn, self.zeros())  # type: ignore[no-any-return]

    def backward(
        self, cotangents: Produced, weights: Values, gradients: Values
    ) -> tuple[Produced, Array, Values]:
        """What `forward` gives, the gradient of the states, and `gradients` plus that of `weights`."""
        replicas = jnp.arange(len(self.inputs.states))[:, None]

        def turn(index: Array, state: tuple[Produced, Array, Values]) -> tuple[Produced, Array, Values]:
            produced, d_hidden, gradients = state
            own = {name: self._of(each, index) for name, each in cotangents.items()}
            values, d_rows, gradients = self._backward_chunk(own, weights, gradients, index)
            d_hidden = by_replica(
                d_hidden.at[replicas, self._of(self.inputs.batch.target_tokens, index)].add(d_rows)
            )
            return self._stored(produced, values, index), d_hidden, gradients

        start = self.zeros(), jnp.zeros_like(self.inputs.states), gradients
        return jax.lax.fori_loop(0, self._chunks, turn, start)  # type: ignore[no-any-return]

    def _backward_chunk(
        self, cotangents: Produced, weights: Values, gradients: Values, index: Array
    ) -> tuple[Produced, Array, Values]:
        rows = self._rows(self.inputs.states, index)
        if (matrix := self._tiled_matrix()) is None:
            values, pull = jax.vjp(partial(self._values, index=index), weights, rows)
            d_weights, d_rows = pull(cotangents)
            return values, d_rows, jax.tree.map(jnp.add, gradients, d_weights)
        ids, gradient = self._of(self.inputs.batch.target_ids, index), next(iter(gradients.values()), None)
        logprobs, d_rows, gradient = head_tiles.backward(
            matrix, rows[0], ids[0], cotangents["logprobs"][0], gradient
        )
        summed = {} if gradient is None else dict.fromkeys(gradients, gradient)
        return {"logprobs": logprobs[None]}, d_rows[None], summed

    def _tiled_matrix(self) -> Array | None:
        """The head's matrix, if one CPU has only to multiply by it and take a softmax."""
        model, head = self.inputs.model, self.inputs.model.lm_head
        assert head is not None
        extras = head.bias, head.factors, head.rows, model.architecture.logit_cap
        is_plain = type(head) is Linear and not model.copies and all(each is None for each in extras)
        only_logprobs = list(self.zeros()) == ["logprobs"]
        if is_plain and only_logprobs and tuning.traces_for_one_cpu() and head_tiles.suits(head.weight[...]):
            return head.weight[...]
        return None

    def _values(self, weights: Values, rows: Array, index: Array) -> Produced:
        model, mode = self.inputs.model, self.inputs.mode
        logits = (bind(model, weights).with_copies() if mode.adapter else model).logits(rows, mode.at(index))
        values = self._of_distribution(logits, index)
        if (score := self.inputs.score_logits) is not None:
            others = {
                name: model.with_copies().logits(self._rows(hidden, index), Mode(dtype=mode.dtype))
                for name, (model, hidden) in self.inputs.frozen.items()
            }
            values["scores"] = jax.vmap(lambda own, theirs: score(own, theirs, jnp))(logits, others).astype(
                jnp.float32
            )
        return values

    def _of_distribution(self, logits: Array, index: Array) -> Produced:
        batch = self.inputs.batch
        if batch.temperatures is not None:
            logits = logits / self._of(batch.temperatures, index, fill=1)[..., None]
        is_target = jnp.arange(logits.shape[-1]) == self._of(batch.target_ids, index)[..., None]
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        values = {"logprobs": jnp.where(is_target, logits, 0).sum(-1) - normaliser}
        if batch.temperatures is not None:
            every = jax.lax.stop_gradient(logits - normaliser[..., None])
            values["entropies"] = -(jnp.exp(every) * every).sum(-1)
        return values

    @property
    def _size(self) -> int:
        return min(self.inputs.chunk, self.inputs.batch.target_ids.shape[1])

    @property
    def _chunks(self) -> Array:
        return -(-(self.inputs.batch.target_weights > 0).sum(1).max() // self._size)  # type: ignore[no-any-return]

    def _places(self, index: Array) -> Array:
        return index * self._size + jnp.arange(self._size)

    def _of(self, per_target: Array, index: Array, fill: int = 0) -> Array:
        """[R, N] -> [R, C], with `fill` past N."""
        return jnp.take(per_target, self._places(index), axis=1, mode="fill", fill_value=fill)

    def _rows(self, hidden: Array, index: Array) -> Array:
        """[R, T, width] -> [R, C, width]"""
        return by_replica(
            jnp.take_along_axis(hidden, self._of(self.inputs.batch.target_tokens, index)[..., None], 1)
        )

    def _stored(self, produced: Produced, values: Produced, index: Array) -> Produced:
        return {
            name: produced[name].at[:, self._places(index)].set(values[name], mode="drop")
            for name in produced
        }
