"""The arithmetic of each head: from the body's hidden states to what a loss reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from crosstune.backend import Batch
from crosstune_jax.logprobs import ChunkedLogprobs, HeadInputs, Produced
from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import ACTIVATIONS, Architecture, refuse
from crosstune_jax.models.blocks import Linear, through
from crosstune_jax.models.model import Model
from crosstune_jax.weight import Values, weights

Totals = dict[str, Array]
Loss = Callable[[Produced], tuple[Array, Totals]]


class Head(ABC):
    """As it stands, a head whose states are its logits, so that it is differentiated with the body."""

    prediction = "logits"
    """The output that `Engine.predict` gives."""

    @abstractmethod
    def layers(self, architecture: Architecture) -> dict[str, Linear]:
        """Its layers, which become attributes of the model under these names."""

    @abstractmethod
    def states(self, model: Model, hidden: Array, batch: Batch, mode: Mode) -> Array:
        """From the body's hidden states [R, T, width]."""

    @abstractmethod
    def of_sequences(self, model: Model, hidden: Array, ids: Array, mode: Mode) -> Array:
        """Logits as transformers gives them, for `Model.__call__`."""

    def forward(self, inputs: HeadInputs) -> Produced:
        """What `Objective.totals` reads."""
        return {"logits": inputs.states}

    def backward(
        self, inputs: HeadInputs, loss: Loss, linear: bool, trained: Values, gradients: Values
    ) -> tuple[Array, Values, Totals]:
        """The gradient of the states, `gradients` plus those of weights that come after them, and totals."""
        cotangents, totals = jax.grad(loss, has_aux=True)(self.forward(inputs))
        return cotangents["logits"], gradients, totals


class TokenHead(Head):
    """Its states are the hidden states, which are projected to the vocabulary a chunk at a time."""

    prediction = "logprobs"

    def layers(self, architecture: Architecture) -> dict[str, Linear]:
        if "lm_head" not in architecture.parts:
            refuse(f"{architecture.config.model_type} as a language model, only as a classifier")
        return _linears(architecture, {"lm_head": architecture.text.vocab_size})

    def states(self, model: Model, hidden: Array, batch: Batch, mode: Mode) -> Array:
        return hidden

    def of_sequences(self, model: Model, hidden: Array, ids: Array, mode: Mode) -> Array:
        return model.logits(hidden, mode)

    def forward(self, inputs: HeadInputs) -> Produced:
        return ChunkedLogprobs(inputs).forward()

    def backward(
        self, inputs: HeadInputs, loss: Loss, linear: bool, trained: Values, gradients: Values
    ) -> tuple[Array, Values, Totals]:
        chunked, model = ChunkedLogprobs(inputs), inputs.model
        # A linear loss has the same gradient at any log-probabilities, so one pass over the chunks does.
        cotangents, _ = jax.grad(loss, has_aux=True)(chunked.zeros() if linear else chunked.forward())
        assert model.lm_head is not None
        names = set(weights(model.lm_head))
        names |= {copy.label.name for copy in model.copies if copy.label.replaces in names}
        own = {name: value for name, value in trained.items() if name in names}
        produced, d_states, summed = chunked.backward(cotangents, own, {n: gradients[n] for n in own})
        return d_states, gradients | summed, loss(produced)[1]


class ClassHead(Head):
    """Its states are fp32 logits [R, S, classes]."""

    def layers(self, architecture: Architecture) -> dict[str, Linear]:
        outputs = {"pooler": architecture.width, "classifier": architecture.config.num_labels}
        return _linears(architecture, outputs, axes=(None, None))

    def states(self, model: Model, hidden: Array, batch: Batch, mode: Mode) -> Array:
        return self._classify(model, hidden, batch.pool_tokens, mode)

    def of_sequences(self, model: Model, hidden: Array, ids: Array, mode: Mode) -> Array:
        """An encoder pools its first token, and a decoder its last that isn't padding."""
        pad = model.architecture.text.pad_token_id
        last = jnp.where(ids != (-1 if pad is None else pad), jnp.arange(ids.shape[1]), 0).max(-1)
        pooled = last if model.architecture.causal else jnp.zeros_like(last)
        return self._classify(model, hidden, pooled[:, None], mode)[:, 0]

    def _classify(self, model: Model, hidden: Array, pool_tokens: Array, mode: Mode) -> Array:
        a = model.architecture
        x = jnp.take_along_axis(hidden, pool_tokens[..., None], axis=1)
        if model.pooler is not None:
            x = model.pooler(mode.dropout(x, a.dropouts.before_pooler), mode)
            x = ACTIVATIONS[a.pooler_activation](x)
        x = mode.dropout(x, a.dropouts.before_classifier)
        return through(model.classifier, x, mode).astype(jnp.float32)


class TagHead(Head):
    """Its states are fp32 logits [R, N, classes]."""

    def layers(self, architecture: Architecture) -> dict[str, Linear]:
        a, (name, _) = architecture, _tagger(architecture)
        bias = name == "classifier" or getattr(a.config, "token_classification_bias", True)
        return {"classifier": Linear(name, a.width, a.config.num_labels, bias=bias, axes=(None, None))}

    def states(self, model: Model, hidden: Array, batch: Batch, mode: Mode) -> Array:
        logits = self.of_sequences(model, hidden, batch.input_ids, mode)
        return jnp.take_along_axis(logits, batch.target_tokens[..., None], axis=1)

    def of_sequences(self, model: Model, hidden: Array, ids: Array, mode: Mode) -> Array:
        _, dropout = _tagger(model.architecture)
        return through(model.classifier, mode.dropout(hidden, dropout), mode).astype(jnp.float32)


def _tagger(a: Architecture) -> tuple[str, float]:
    """The name of the layer in transformers' token classifier, and the dropout before it."""
    config, family = a.config, a.config.model_type
    if family in ("bert", "roberta"):
        return "classifier", a.dropouts.before_classifier
    if family == "distilbert":
        return "classifier", config.dropout
    if family != "gpt2" and not (a.causal and a.prefix == "model"):
        refuse(f"{family} as a token classifier")
    rates = (getattr(config, key, None) for key in ("classifier_dropout", "hidden_dropout"))
    return "classifier" if family == "gpt2" else "score", next((r for r in rates if r is not None), 0.1)


def _linears(a: Architecture, outputs: dict[str, int], **settings: Any) -> dict[str, Linear]:
    """Those of these parts that the family has."""
    return {
        part: Linear(a.parts[part], a.width, size, bias=part in a.biased, **settings)
        for part, size in outputs.items()
        if part in a.parts
    }


HEADS: dict[str, Head] = {"tokens": TokenHead(), "classes": ClassHead(), "tags": TagHead()}
