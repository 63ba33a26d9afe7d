"""The engine: gradients, updates, evaluation and state, for the core's loop."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor

from crosstune import UserError
from crosstune.backend import (
    EXPERT_TOKENS,
    Batch,
    Cluster,
    DecoderSizes,
    Image,
    ModelSpec,
    Task,
    Totals,
    Vision,
    check_room,
    named_rule,
)
from crosstune.backend import Tensor as Array
from crosstune_torch.attention.sdpa import without_cudnn_attention
from crosstune_torch.body import Inputs, sequence_starts
from crosstune_torch.checks import attempt, logger, out_of_memory
from crosstune_torch.cluster import (
    local_device,
    of_each_replica,
    own_replica,
    ranks_per_replica,
    replica_group,
)
from crosstune_torch.context_parallel import Part, own_tokens
from crosstune_torch.cpu import tuning
from crosstune_torch.decoder import TorchDecoder
from crosstune_torch.generate import decode, prove_cache
from crosstune_torch.heads import Demand, Frozen, TokenHead
from crosstune_torch.launcher import warn_of_short_grace
from crosstune_torch.names import Naming
from crosstune_torch.network import Network, compute_dtype, load_network
from crosstune_torch.optimizer import Updater
from crosstune_torch.probe import ordinary_ids
from crosstune_torch.tensors import placed_like, to_device
from crosstune_torch.tiles import tiling

T = TypeVar("T")

SQUARED_NORM = "crosstune.squared_norm"
"""The name under which the gradient's travels to the host, among a step's totals."""


class _Fixed(NamedTuple):
    """What takes no gradient, and so is computed before the micro-batch's own forward pass."""

    frozen: dict[str, Frozen]
    reference: dict[str, Tensor]


class TorchEngine:
    """Implements `crosstune.backend.Engine`."""

    @out_of_memory()
    def __init__(self, task: Task, cluster: Cluster) -> None:
        self._task, self._cluster, self._device = task, cluster, local_device()
        with tuning.loading(self._device), without_cudnn_attention():
            self._network = load_network(
                task.model,
                task.options,
                cluster,
                trained=True,
                adapt_model=task.adapt_model,
                vision=task.vision,
            )
            self._frozen = {
                name: load_network(
                    spec, task.options, cluster, trained=False, vision=_shared_vision(task, spec)
                )
                for name, spec in task.frozen.items()
            }
        self._networks = [self._network, *self._frozen.values()]
        self._group = replica_group(cluster, task.options)
        self._warned_of_no_split = False
        if self._group:
            _require_splitting(self._networks)
        self._naming = Naming(None if self._network.adapted else self._network.body.model)
        self._tensors = self._network.tensors()
        self._updater: Updater | None = None
        self._checkpoints: bool | None = None
        self._totals: list[dict[str, Tensor]] = []
        self.native, self.footprint = self._network.native, self._network.footprint
        self.budget = self.footprint.budget
        self.adapter = self._network.adapted.adapter if self._network.adapted else None
        self.why_no_images = self._network.why_no_images
        self.why_no_trees = next((each.why_no_trees for each in self._networks if each.why_no_trees), None)

    @out_of_memory()
    def accumulate(
        self, batches: Sequence[Batch], *, scale: float, seed: int, last: bool, balance: Array | None = None
    ) -> int:
        updater = self._started_updater()  # Its state takes its place in memory before any activations do.
        try:
            self._accumulate(batches, scale, seed, last, balance)
        except BaseException:
            # The step is lost. Freeing its gradients also makes room for saving the one before.
            self._end_step(updater)
            raise
        return sum(batch.sizes[0] for batch in batches)

    def _accumulate(
        self, batches: Sequence[Batch], scale: float, seed: int, last: bool, balance: Array | None
    ) -> None:
        inputs, body = self._inputs(batches), self._network.body
        fixed = self._fixed_outputs(inputs)
        scale *= self._cluster.processes  # DDP and FSDP average over ranks, and we want the sum.

        def work() -> Tensor:
            totals = self._totals_of(inputs, fixed, scale)
            if body.routing.experts and (load := body.routing.load(self._token_counts(inputs))) is not None:
                totals[EXPERT_TOKENS] = load
            if balance is not None:
                probabilities = body.routing.probabilities(self._token_counts(inputs))
                totals["aux_loss"] = probabilities @ to_device(balance, self._device)
                totals["loss"] = totals["loss"] + totals["aux_loss"]
            self._totals.append({name: total.detach() for name, total in totals.items()})
            return totals["loss"] * scale + (body.tower.zero() if body.tower else 0.0)

        recomputed = self.budget.recomputed_share(max(batch.sizes[0] for batch in batches))
        # The budget counts tokens of text, and a tower has many more patches than an image has tokens.
        if body.tower and not body.tower.vision.freeze_tower and any(batch.images for batch in batches):
            recomputed = 0.0 if self._task.options.gradient_checkpointing is False else 1.0
        with (
            self._training(seed, checkpoints=recomputed > 0),
            self._network.tuning.training(checkpoints=recomputed > 0),
            body.running(inputs),
            self._network.blocks.running(recomputed),
            tiling(body, inputs) if recomputed else nullcontext(),
            body.routing.keeping_logits(balance is not None),
            self._network.placement.accumulating(last=last) as run,
        ):
            run(work).backward()

    @out_of_memory()
    def route(self, batches: Sequence[Batch]) -> Array | None:
        inputs, network = self._inputs(batches), self._network
        text, routing = self._task.model.config.get_text_config(), network.body.routing
        if not (k := getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)):
            return None
        with routing.keeping_logits(True):
            self._infer(network, inputs, lambda: network.head.states(inputs))
            chosen = routing.likeliest(self._token_counts(inputs), k)
        if chosen is None:
            return None
        return self._summed(_fetched(_stacked([{EXPERT_TOKENS: chosen}])))[EXPERT_TOKENS]

    @out_of_memory()
    def update(self, learning_rate: float, loss_scale: float = 1.0) -> tuple[Totals, float]:
        updater = self._started_updater()
        # The one place in a step where the host waits for the device.
        fetched = _fetched(_stacked(self._totals) | {SQUARED_NORM: updater.squared_norm()})
        norm = math.sqrt(fetched.pop(SQUARED_NORM)) / loss_scale
        totals = self._summed(fetched)
        try:
            if math.isfinite(norm) and np.isfinite(totals["loss"]):
                updater.apply(learning_rate, norm, loss_scale)
        finally:
            self._end_step(updater)
        return totals, norm

    def _end_step(self, updater: Updater) -> None:
        updater.clear()
        self._network.blocks.end_step()
        self._totals = []

    @out_of_memory()
    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        inputs = self._inputs(batches)
        fixed = self._fixed_outputs(inputs)
        totals = self._infer(self._network, inputs, lambda: self._totals_of(inputs, fixed))
        return self._summed(_fetched(_stacked([totals])))

    @out_of_memory()
    def predict(self, batches: Sequence[Batch]) -> list[Array]:
        return of_each_replica(self._cluster, self._predictions(self._inputs(batches)).cpu().numpy())

    def generate(
        self, prompt: Sequence[int], limit: int, choose: Callable[[Array], int], images: Sequence[Image] = ()
    ) -> Iterator[int]:
        model, tower = self._network.body.model, self._network.body.tower
        of_images = (
            (lambda ids: tower.own_arguments(images, ids == images[0].token_id)) if tower and images else None
        )
        return decode(
            model, self._plainly, prompt, limit, choose, caches=self._own_cache_works, of_images=of_images
        )

    @cached_property
    def _own_cache_works(self) -> bool:
        body = self._network.body
        reason = attempt(lambda: prove_cache(body.model, self._plainly, ordinary_ids(body, 8)))
        if reason := next(filter(None, self._cluster.gather(reason)), None):
            logger.info("The model's own cache isn't used, so each token reruns its whole reply: %s.", reason)
        return not reason

    def _plainly(self, work: Callable[[], T]) -> T:
        with out_of_memory(), self._autocast():
            return self._network.placement.infer(work)

    def why_no_decoder(self) -> str | None:
        return self._proof if isinstance(self._proof, str) else None

    def decoder(self) -> TorchDecoder:
        decoder = self._new_decoder()
        assert isinstance(self._proof, DecoderSizes)
        decoder.sizes = self._proof
        return decoder

    @cached_property
    @out_of_memory()
    def _proof(self) -> DecoderSizes | str:
        """What the probe of the decoder measured, or why it failed. Only a run that samples pays for it."""
        found: list[DecoderSizes] = []
        reason = attempt(lambda: found.append(self._new_decoder().prove()))
        return next(filter(None, self._cluster.gather(reason)), None) or found[0]

    def _new_decoder(self) -> TorchDecoder:
        return TorchDecoder(self._network, self._cluster, self._device, compute_dtype(self._task.options))

    def weights(self) -> Iterator[tuple[str, Array]]:
        return self._naming.stored(self._tensors)

    def optimizer_state(self) -> Iterator[tuple[str, Array]]:
        return self._started_updater().state()

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        with torch.no_grad():
            for name, value in self._naming.loaded(self._tensors, weights):
                self._tensors[name].copy_(placed_like(value, self._tensors[name]))

    def load_optimizer_state(self, state: Mapping[str, Array], step: int) -> None:
        self._started_updater().load(state, step)

    def _started_updater(self) -> Updater:
        """An engine that only evaluates or generates never holds the optimiser's state."""
        if self._updater is None:
            trainable = {name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad}
            options = self._task.options
            if self._device.type == "cpu" and (options.optim == "adamw" or named_rule(options, "torch")):
                check_room(self.budget.state_bytes, "The weights, their gradients and the optimiser")
            if self._cluster.rank == 0:
                warn_of_short_grace(12 * sum(tensor.numel() for tensor in trainable.values()))
            self._updater = Updater(trainable, self._naming, options, self.adapter)
        return self._updater

    def _inputs(self, batches: Sequence[Batch]) -> Inputs:
        threshold = self._task.model.rope_threshold or math.inf
        apart = any(each.body.kernel is None for each in self._networks)
        apart |= any(batch.position_ids.max() >= threshold for batch in batches)
        towers = filter(None, (each.body.tower for each in self._networks))
        apart |= any(batch.images for batch in batches) and not all(tower.is_flat for tower in towers)
        passes = max(len(sequence_starts(batch)) for batch in batches) if apart else None
        batch, part = batches[own_replica(self._cluster)], None
        if self._group and not apart:
            part = Part.of(batch, self._group, self._device, pools=self._task.model.head.pools)
        elif self._group and not self._warned_of_no_split:
            self._warned_of_no_split = True
            logger.warning(
                "This model runs some micro-batches one sequence at a time, for their images or because its "
                "RoPE changes with length. `context_parallel` saves no memory on those."
            )
        return Inputs.of(batch, self._device, passes, part)

    def _token_counts(self, inputs: Inputs) -> Tensor:
        """Summed over the ranks of a replica, these count each token once."""
        counts, part = inputs.host.token_counts(), inputs.part
        own = own_tokens(counts, part.group) if part else counts / ranks_per_replica(self._cluster)
        return to_device(own, self._device)

    def _fixed_outputs(self, inputs: Inputs) -> _Fixed:
        frozen, reference = {}, {}
        for name, network in self._frozen.items():
            assert isinstance(network.head, TokenHead)
            frozen[name] = self._infer(network, inputs, partial(network.head.frozen, inputs))
        if self._task.objective.live_reference:
            with self.native.disable_adapter():
                reference["reference_logprobs"] = self._predictions(inputs)
        return _Fixed(frozen, reference)

    def _predictions(self, inputs: Inputs) -> Tensor:
        head = self._network.head
        return inputs.joined(
            self._infer(self._network, inputs, lambda: head.predictions(head.states(inputs), inputs.device))
        )

    def _totals_of(self, inputs: Inputs, fixed: _Fixed, scale: float | None = None) -> dict[str, Tensor]:
        """With `scale`, the gradient of `scale * totals["loss"]` is about to be asked for."""
        head, objective, batch = self._network.head, self._task.objective, inputs.device
        whole = inputs.part.whole if inputs.part else batch

        def totals(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
            outputs = {name: inputs.joined(output) for name, output in outputs.items()}
            found = objective.totals(whole, fixed.reference | outputs, xp)
            return {name: total / ranks_per_replica(self._cluster) for name, total in found.items()}

        loss_of = None if scale is None else lambda outputs: totals(outputs)["loss"] * scale
        demand = Demand(objective=objective, frozen=fixed.frozen, loss_of=loss_of)
        with self._autocast():
            outputs = head.outputs(head.states(inputs), batch, demand)
        with torch.autocast(self._device.type, enabled=False):
            return totals(outputs)

    def _infer(self, network: Network, inputs: Inputs, work: Callable[[], T]) -> T:
        with (
            network.tuning.inference(),
            network.body.running(inputs),
            network.blocks.running(),
            self._autocast(),
        ):
            return network.placement.infer(work)

    def _autocast(self) -> torch.autocast:
        dtype = compute_dtype(self._task.options)
        return torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32)

    @contextmanager
    def _training(self, seed: int, checkpoints: bool) -> Iterator[None]:
        """The model is in training mode only in here, so whoever else uses it finds no dropout."""
        model = self._network.body.model
        if model.supports_gradient_checkpointing and checkpoints != self._checkpoints:
            self._checkpoints = checkpoints
            # Older versions of transformers have only the second name.
            name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
            if checkpoints:
                getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
                if self._task.model.freeze:  # Or the backward pass would go on through frozen first layers.
                    model.disable_input_require_grads()
            else:
                getattr(model, f"{name}_checkpointing_disable")()
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([self._device] if self._device.type == "cuda" else []))
            torch.manual_seed(seed * self._cluster.processes + self._cluster.rank)
            model.train()
            stack.callback(model.eval)
            yield

    def _summed(self, stacked: Mapping[str, Array]) -> Totals:
        """Each is [micro-batches, ...]. Over those and over ranks, in float64."""
        local = {name: each.sum(0, np.float64) for name, each in stacked.items()}
        everyone = self._cluster.gather(local)
        return {name: np.sum([each[name] for each in everyone], axis=0) for name in local}


def _stacked(totals: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in totals]) for name in totals[0]}


def _fetched(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """All in one copy from the device."""
    joined = torch.cat([each.flatten() for each in tensors.values()]).cpu()
    parts = joined.split([each.numel() for each in tensors.values()])
    return {name: part.view(tensors[name].shape).numpy() for name, part in zip(tensors, parts, strict=True)}


def _require_splitting(networks: Sequence[Network]) -> None:
    for body in (network.body for network in networks):
        if body.mixers or body.kernel is None:
            cause = "has recurrent layers" if body.mixers else "runs one sample at a time"
            raise UserError(
                f"This {body.model.config.model_type} model {cause}, so `context_parallel` can't split its "
                "sequences. Remove that key: `sharding: fsdp` makes room for longer ones too."
            )


def _shared_vision(task: Task, other: ModelSpec) -> Vision | None:
    """Another model can read the run's pixels if its tower has the same shape."""
    ours, theirs = (getattr(spec.config, "vision_config", None) for spec in (task.model, other))
    keys = ("model_type", "image_size", "patch_size", "spatial_merge_size")
    is_alike = all(getattr(ours, key, None) == getattr(theirs, key, None) for key in keys)
    return task.vision.for_frozen_model() if task.vision and is_alike else None
