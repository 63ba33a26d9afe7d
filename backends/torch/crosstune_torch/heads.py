"""The arithmetic of each head: from a transformers model's output to what a loss reads."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import array_api_compat.torch as xp
import attrs
import torch
from torch import Tensor, nn

from crosstune import UserError
from crosstune.backend import Batch, Objective
from crosstune_torch.body import Arguments, Body, Inputs
from crosstune_torch.checks import UnsupportedError, attempt, is_half, require_close
from crosstune_torch.logprobs import LogitTransform, Projection, Targets, pick
from crosstune_torch.towers import base_of

logger = logging.getLogger("crosstune.torch")

Frozen = tuple[Tensor, Callable[[Tensor], Tensor]]
"""A frozen model's states, and the function from some of them to their logits."""


@attrs.frozen(kw_only=True)
class Demand:
    """What the loss will ask of one micro-batch."""

    objective: Objective
    frozen: Mapping[str, Frozen]
    loss_of: Callable[[dict[str, Tensor]], Tensor] | None
    """From the head's outputs to the number that is about to be differentiated. None when evaluating."""


@attrs.define(eq=False)
class Head(ABC):
    """As it stands, a head whose states are its logits, with a row for each target."""

    body: Body

    def states(self, inputs: Inputs) -> Tensor:
        """A row for each of the batch's outputs."""
        self.body.routing.clear()
        if self.body.is_flat(inputs):
            with self.body.flat(inputs) as arguments:
                return self.of_flat_batch(arguments, inputs.device)
        joined = torch.cat([self._alone(arguments) for arguments in self.body.each_sequence(inputs)])
        return joined[self.rows(inputs.device)]

    def _alone(self, arguments: Arguments) -> Tensor:
        try:
            return self.of_sequence(arguments)
        except ValueError as error:  # Reformer, for one, trains only on certain lengths.
            name, length = self.body.model.config.model_type, arguments["input_ids"].shape[1]
            raise UserError(f"This {name} model refuses a sequence of {length} tokens: {error}") from error

    @abstractmethod
    def of_sequence(self, arguments: Arguments) -> Tensor:
        """The states of one sequence: a row for each token, or a single row if the head pools."""

    def of_flat_batch(self, arguments: Arguments, batch: Batch) -> Tensor:
        return self.of_sequence(arguments)[self.rows(batch)]

    def rows(self, batch: Batch) -> Any:
        """Where the batch's outputs are, among its sequences' states end to end."""
        return batch.target_tokens

    def logits(self, states: Tensor) -> Tensor:
        return states

    def predictions(self, states: Tensor, batch: Batch) -> Tensor:
        """What `Engine.predict` gives."""
        return states

    def outputs(self, states: Tensor, batch: Batch, demand: Demand) -> dict[str, Tensor]:
        """What `Objective.totals` reads."""
        return {"logits": states}

    def own_logits(self, ids: Tensor, **more: Any) -> Tensor:
        """By the model's own forward pass, for a sequence [1, T] whose later tokens are all targets."""
        return self.body.model(input_ids=ids, use_cache=False, **more).logits[0, :-1].float()  # type: ignore[no-any-return]

    def probe(self, compute: Callable[[], Tensor], expected: Tensor) -> None:  # noqa: B027 - few have any
        """Give up any shortcut with which `compute` doesn't give the `expected` logits."""


@attrs.define(eq=False)
class TokenHead(Head):
    """Its states [N, width] are projected to the vocabulary a chunk at a time."""

    models_own: bool = False
    """The projection is one that we can't reproduce, so the states are the model's own logits."""
    transform: LogitTransform = attrs.Factory(
        lambda self: LogitTransform.of(self.body.model.config), takes_self=True
    )

    @property
    def projection(self) -> Projection:
        model = self.body.model
        vocabulary = model.config.get_text_config().vocab_size
        if self.models_own:
            return Projection(None, LogitTransform(), vocabulary)
        return Projection(model.get_output_embeddings(), self.transform, vocabulary, self.body.compiled)

    def of_sequence(self, arguments: Arguments) -> Tensor:
        output = (self.body.model if self.models_own else base_of(self.body.model))(**arguments)
        self.body.routing.note(output)
        return (output.logits if self.models_own else output[0])[0]  # type: ignore[no-any-return]

    def logits(self, states: Tensor) -> Tensor:
        return self.projection.logits(states)

    def predictions(self, states: Tensor, batch: Batch) -> Tensor:
        return self.projection.logprobs(states, Targets.of(batch))["logprobs"]

    def outputs(self, states: Tensor, batch: Batch, demand: Demand) -> dict[str, Tensor]:
        targets = Targets.of(batch)
        if demand.objective.score_logits:
            return self._scored(states, targets, demand)
        coefficients = None
        if demand.loss_of and demand.objective.linear:
            # A linear loss has the same gradient at any log-probabilities, so it is known before they are.
            zeros = torch.zeros_like(batch.target_weights, requires_grad=True)
            (coefficients,) = torch.autograd.grad(demand.loss_of(targets.named(zeros, zeros.detach())), zeros)
        return self.projection.logprobs(states, targets, coefficients)

    def frozen(self, inputs: Inputs) -> Frozen:
        """A sharded model's projection is copied, since its weights are sharded again before it is used."""
        states, projection = self.states(inputs), self.projection
        if projection.layer is None:
            return states, projection.transform
        own = {name: w.clone() if self.body.sharded else w for name, w in projection.layer.named_parameters()}
        return states, lambda x: projection.transform(nn.functional.linear(x, own["weight"], own.get("bias")))

    def probe(self, compute: Callable[[], Tensor], expected: Tensor) -> None:
        def check() -> None:
            self._check_projection(compute(), expected)

        if not attempt(check):
            return
        self.transform = LogitTransform()  # A wrapper may leave out its language model's scale or cap.
        if reason := attempt(check):
            self.models_own, name = True, self.body.model.config.model_type
            logger.info(
                "%s: %s, so every token's logits are computed, which takes more memory.", name, reason
            )

    def _check_projection(self, got: Tensor, expected: Tensor) -> None:
        model, reason = self.body.model, "its head is not one linear layer with a scale or a cap"
        require_close(got, expected, is_half(model), reason)
        # A cap only shows on large logits, so feed some to whatever follows the output layer.
        ramp = torch.linspace(-100, 100, self.projection.vocabulary, device=expected.device)
        layer, token = model.get_output_embeddings(), expected.new_zeros((1, 1), dtype=torch.long)
        with layer.register_forward_hook(lambda _module, _inputs, output: ramp.expand_as(output).clone()):
            theirs = model(input_ids=token, use_cache=False).logits[0, 0]
        require_close(self.projection.transform(ramp), theirs, False, reason)

    def _scored(self, states: Tensor, targets: Targets, demand: Demand) -> dict[str, Tensor]:
        projection, score, frozen = self.projection, demand.objective.score_logits, demand.frozen
        assert score is not None

        def of_chunk(part: Tensor, wanted: Targets, *others: Tensor) -> dict[str, Tensor]:
            logits = projection.logits(part)
            theirs = {name: frozen[name][1](x) for name, x in zip(frozen, others, strict=True)}
            with torch.autocast(part.device.type, enabled=False):
                return pick(logits, wanted) | {"scores": score(logits, theirs, xp)}

        return projection.chunked(of_chunk, states, targets, *(x for x, _ in frozen.values()))


class ClassHead(Head):
    """Its states are fp32 logits [S, classes]."""

    def of_sequence(self, arguments: Arguments) -> Tensor:
        output = self.body.model(**arguments)
        self.body.routing.note(output)
        return output.logits.float()  # type: ignore[no-any-return]

    def of_flat_batch(self, arguments: Arguments, batch: Batch) -> Tensor:
        model = self.body.model
        if self.body.spec.causal:
            output = base_of(model)(**arguments)
            self.body.routing.note(output)
            return model.score(output[0][0][batch.pool_tokens]).float()  # type: ignore[no-any-return]
        if getattr(model.config, "classifier_pooling", "cls") != "cls":
            raise UnsupportedError("it pools more than its first token")

        def pool(_module: nn.Module, _inputs: Any, output: Any) -> Any:
            """After its last layer, an encoder gets a batch of one-token rows, and pools them its own way."""
            if isinstance(output, tuple):
                return (output[0][0, batch.pool_tokens, None], *output[1:])
            return output[0, batch.pool_tokens, None]

        with self.body.blocks[-1].register_forward_hook(pool):
            return self.of_sequence(arguments)

    def rows(self, batch: Batch) -> Any:
        return batch.sequence_sources

    def own_logits(self, ids: Tensor, **more: Any) -> Tensor:
        return self.of_sequence({"input_ids": ids, **more})


class TagHead(Head):
    """Its states are fp32 logits [N, classes]."""

    def of_sequence(self, arguments: Arguments) -> Tensor:
        model, routing = self.body.model, self.body.routing
        # A token classifier's own output leaves out the routers' logits.
        with base_of(model).register_forward_hook(lambda _module, _inputs, output: routing.note(output)):
            return model(**arguments).logits[0].float()  # type: ignore[no-any-return]


HEADS: dict[str, type[Head]] = {"tokens": TokenHead, "classes": ClassHead, "tags": TagHead}
