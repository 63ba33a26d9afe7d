"""What is compiled: pure functions from weights and a round to gradients, totals and predictions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from crosstune.backend import EXPERT_TOKENS, Batch, Budget, Objective, Tensor
from crosstune_jax.cpu import tuning
from crosstune_jax.heads import Head, Totals
from crosstune_jax.logprobs import HeadInputs, Produced
from crosstune_jax.mode import Mode
from crosstune_jax.models.model import Model, Tokens
from crosstune_jax.sharding import DATA, TOKENS, size_along
from crosstune_jax.weight import Values, bind, weights


class Features(NamedTuple):
    """What the tokens of a round's images have in place of an embedding, each [R, T, width]."""

    own: Array | None = None
    reference: Array | None = None
    """With the adapter off, where that differs."""


class State(NamedTuple):
    """What a program reads beside its batch."""

    trained: Values
    fixed: Values
    others: dict[str, Values]
    """The weights of each frozen model."""
    features: Features = Features()


class Counting(NamedTuple):
    """What a step needs in order to count experts' load, and perhaps to balance it."""

    token_counts: Array
    """[R, T]"""
    balance: Array | Tensor | None
    """[experts] What multiplies the routers' probabilities in the loss."""


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """The models here give only structure: every value comes in as `State`."""

    model: Model
    head: Head
    pools: bool
    """The head gives one output for each sequence."""
    others: Mapping[str, Model]
    objective: Objective
    budget: Budget
    mesh: Mesh
    dtype: Any
    chunk: int

    @property
    def multiple(self) -> int:
        """What the attention kernels and the mesh need the number of tokens to be a multiple of."""
        kernels = (model.kernel.multiple for model in (self.model, *self.others.values()))
        return math.lcm(*kernels, size_along(self.mesh.shape, TOKENS))

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def trains_on_images(self) -> bool:
        encoder, trained = self.model.image_encoder, self.model.trained().values()
        return encoder is not None and any(weight.label.is_in(encoder.modules) for weight in trained)

    def state(self) -> State:
        trained = _values(self.model.trained())
        fixed = {name: value for name, value in _values(weights(self.model)).items() if name not in trained}
        return State(trained, fixed, {name: _values(weights(model)) for name, model in self.others.items()})

    def accumulate(
        self,
        gradients: Values,
        state: State,
        batch: Batch,
        scale: Array,
        seed: Array,
        counting: Counting | None = None,
    ) -> tuple[Values, Totals, Array | None]:
        """`gradients` have a leading `data` axis. Each copy of the model adds to its own until the update.

        The last result is the gradient of the features, if there are some and what made them trains.
        """

        def local(
            gradients: Values, batch: Batch, seeds: Array, state: State, scale: Array, counting: Any
        ) -> Any:
            own = jax.tree.map(lambda array: array.reshape(array.shape[1:]), gradients)
            return jax.tree.map(
                lambda array: array[None], self._accumulate(own, state, batch, scale, seeds[0], counting)
            )

        if (copies := self.mesh.shape[DATA]) > 1:
            # A TPU kernel runs only where no axis is left to the compiler, even one of size 1.
            manual = {axis for axis, size in self.mesh.shape.items() if axis == DATA or size == 1}
            of_state = State(P(), P(), P(), P(DATA))  # type: ignore[arg-type]
            specs = (P(DATA), P(DATA), P(DATA), of_state, P(), Counting(P(DATA), P()) if counting else None)  # type: ignore[arg-type]
            local = jax.shard_map(
                local, in_specs=specs, out_specs=P(DATA), axis_names=manual, check_vma=False
            )
        seeds = jax.random.split(
            jax.random.wrap_key_data(seed, impl=tuning.random_generator(self.mesh)), copies
        )
        (gradients, d_features), totals = local(gradients, batch, seeds, state, scale, counting)
        d_features = None if d_features is None else jax.lax.collapse(d_features, 0, 2)
        return gradients, jax.tree.map(lambda array: array.sum(0), totals), d_features

    def evaluate(self, state: State, batch: Batch) -> Totals:
        return self._totals(
            batch, self._forward(state, batch, Mode(dtype=self.dtype)) | self._reference(state, batch)
        )

    def predict(self, state: State, batch: Batch) -> Array:
        produced = self._forward(state, batch, Mode(dtype=self.dtype))
        return produced[self.head.prediction]

    def route(self, state: State, batch: Batch, token_counts: Array) -> Array:
        model = bind(self.model, state.trained | state.fixed).with_copies()
        return model.routed_body(_tokens(batch, state.features.own), token_counts, Mode(dtype=self.dtype))[
            1
        ].tokens

    def _accumulate(
        self,
        gradients: Values,
        state: State,
        batch: Batch,
        scale: Array,
        seed: Array,
        counting: Counting | None,
    ) -> tuple[tuple[Values, Array | None], Totals]:
        mode = Mode(dtype=self.dtype, seed=seed, recompute=self.budget.checkpoints(batch.sizes[0]))
        reference = self._reference(state, batch)

        def loss(produced: Produced) -> tuple[Array, Totals]:
            totals = self._totals(batch, produced | reference)
            return scale * totals["loss"], totals

        def body(varied: tuple[Values, Array | None]) -> tuple[tuple[Array, Totals], Totals]:
            """The head's states and the routers' loss, if any, and apart from those the experts' load."""
            model = bind(self.model, varied[0] | state.fixed)
            features = state.features.own if varied[1] is None else varied[1]
            if counting is None:
                return (self._states(model, batch, features, mode), {}), {}
            model = model.with_copies()
            hidden, routing = model.routed_body(_tokens(batch, features), counting.token_counts, mode)
            balance = counting.balance
            losses = {} if balance is None else {"aux_loss": (routing.probabilities * balance).sum()}
            return (self.head.states(model, hidden, batch, mode), losses), {EXPERT_TOKENS: routing.tokens}

        varied = state.features.own if self.trains_on_images else None
        outputs, pull, load = jax.vjp(body, (state.trained, varied), has_aux=True)
        states, losses = outputs
        inputs = self._head_inputs(state, batch, states, mode.fork())
        d_states, gradients, totals = self.head.backward(
            inputs, loss, self.objective.linear, state.trained, gradients
        )
        totals = totals | losses | load | {"loss": sum(losses.values(), totals["loss"])}
        cotangents = d_states, dict.fromkeys(losses, scale)
        sums = gradients, jax.tree.map(jnp.zeros_like, varied)
        if self.model.origin.adapter is not None:
            return jax.tree.map(jnp.add, sums, pull(cotangents)[0]), totals
        # Through references each layer adds its gradient in place, and no second copy of them all is made.
        # This is right only while every stack goes into `scan` as it is: jax 0.10 confuses the order of the
        # gradients if some were computed from others, as an adapter's copies are.
        references = jax.tree.map(jax.new_ref, sums)
        pull.with_refs(references)(cotangents)  # type: ignore[attr-defined]
        return jax.tree.map(jax.freeze, references), totals

    def _forward(self, state: State, batch: Batch, mode: Mode) -> Produced:
        own, reference = state.features
        features = own if mode.adapter or reference is None else reference
        states = self._states(bind(self.model, state.trained | state.fixed), batch, features, mode)
        return self.head.forward(self._head_inputs(state, batch, states, mode))

    def _reference(self, state: State, batch: Batch) -> Produced:
        if not self.objective.live_reference:
            return {}
        base_model = Mode(dtype=self.dtype, adapter=False)
        return {"reference_logprobs": self._forward(state, batch, base_model)["logprobs"]}

    def _states(self, model: Model, batch: Batch, features: Array | None, mode: Mode) -> Array:
        model = model.with_copies() if mode.adapter else model
        return self.head.states(model, model.body(_tokens(batch, features), mode), batch, mode)

    def _head_inputs(self, state: State, batch: Batch, states: Array, mode: Mode) -> HeadInputs:
        score = self.objective.score_logits if mode.adapter else None
        others = {name: bind(model, state.others[name]) for name, model in self.others.items() if score}
        tokens, plain = _tokens(batch), Mode(dtype=self.dtype)
        return HeadInputs(
            model=bind(self.model, state.trained | state.fixed),
            states=states,
            batch=batch,
            mode=mode,
            chunk=self.chunk,
            score_logits=score,
            frozen={name: (other, other.with_copies().body(tokens, plain)) for name, other in others.items()},
        )

    def _totals(self, batch: Batch, produced: Produced) -> Totals:
        def one(batch: Batch, produced: Produced) -> Totals:
            if "logprobs" in produced:
                # The head may not have reached the padding targets, which are copies of the first.
                real = batch.target_weights > 0
                produced = {name: jnp.where(real, each, each[:1]) for name, each in produced.items()}
            return self.objective.totals(batch, produced, jnp, jax.lax.stop_gradient)

        return {name: total.sum(0) for name, total in jax.vmap(one)(batch, produced).items()}


def _tokens(batch: Batch, features: Array | None = None) -> Tokens:
    return Tokens(
        batch.input_ids, batch.position_ids, batch.ends, batch.token_type_ids, batch.image_tokens, features
    )


def _values(named: Mapping[str, Any]) -> Values:
    return {name: weight.get_value() for name, weight in named.items()}
