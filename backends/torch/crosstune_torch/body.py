"""Runs an unpatched transformers model on a batch: all of it at once, or a sequence at a time."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from crosstune import UserError
from crosstune.backend import Batch, Image, ImageTokens, ModelSpec, position_offset
from crosstune_torch.attention.interface import IMPLEMENTATION, Attend, attending
from crosstune_torch.attention.kernel import Kernel, KernelBuilder
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.context_parallel import Part, SplitAttention
from crosstune_torch.experts import Routing
from crosstune_torch.images import Tower, in_order
from crosstune_torch.recurrent.mixer import Mixer, mixing
from crosstune_torch.tensors import to_device
from crosstune_torch.towers import base_of

Arguments = dict[str, Any]
"""Of a transformers model's `forward`."""


@attrs.frozen(eq=False)
class Inputs:
    """One micro-batch, on the host for planning and on the device for computing."""

    host: Batch
    device: Batch
    passes: int | None = None
    """If set, run a sequence at a time, this many times: sharded ranks must all make the same calls."""
    part: Part | None = None
    """If set, `device` has only this rank's tokens and outputs."""

    @classmethod
    def of(
        cls, batch: Batch, device: torch.device, passes: int | None = None, part: Part | None = None
    ) -> "Inputs":
        own = part.batch if part else batch
        return cls(batch, own.map(lambda array: to_device(array, device)), passes, part)

    def joined(self, output: torch.Tensor) -> torch.Tensor:
        """A head's output for the whole batch."""
        return self.part.joined(output) if self.part else output


@attrs.define(eq=False, slots=False)
class Body:
    """A model, and the two ways to call it. What is made of its output is up to a `Head`."""

    model: Any
    spec: ModelSpec
    kernel: KernelBuilder | None = None
    """None if the model can't keep the sequences of a flat batch apart."""
    compiled: bool = False
    sharded: bool = False
    mixers: list[Mixer] = attrs.field(factory=list)
    """The layers that would mix the sequences of a flat batch, if they were called as the model does."""
    routing: Routing = attrs.Factory(lambda self: Routing.watching(self.model), takes_self=True)
    tower: Tower | None = None
    """If batches may have images."""

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The transformer's layers. A tower's are left out if it runs, since ranks run it unequally often."""
        apart = {inner for module in (self.tower.modules if self.tower else ()) for inner in module.modules()}
        found = [
            m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer) and m not in apart
        ]
        lists = [m for m in self.model.modules() if isinstance(m, nn.ModuleList)]
        return found or list(max(lists, key=lambda m: len(list(m.parameters())), default=[]))

    @contextmanager
    def running(self, inputs: Inputs) -> Iterator[None]:
        """Must span the backward pass too, which recomputes checkpointed layers."""
        if not self.is_flat(inputs):
            yield
            return
        with self.with_our_attention(), mixing(self.mixers, inputs.host, inputs.device.input_ids.device):
            yield

    @contextmanager
    def with_our_attention(self) -> Iterator[None]:
        config = self.model.config
        # Setting it on a config sets it on those inside too.
        inner = filter(None, (getattr(config, name, None) for name in config.sub_configs))
        own = [(each, each._attn_implementation) for each in (config, *inner)]
        towers_own = self.tower and config.vision_config._attn_implementation
        config._attn_implementation = IMPLEMENTATION
        if self.tower:
            config.vision_config._attn_implementation = towers_own
        try:
            yield
        finally:
            for each, name in own:
                each._attn_implementation = name

    def is_flat(self, inputs: Inputs) -> bool:
        return self.kernel is not None and inputs.passes is None

    @contextmanager
    def flat(self, inputs: Inputs) -> Iterator[Arguments]:
        """Gives the model's arguments for the whole batch, whose sequences attention keeps apart in here."""
        batch = inputs.device
        arguments = self._arguments(batch, slice(None))
        # With a mask of ones, transformers doesn't go looking for packed sequences by itself.
        arguments["attention_mask"] = torch.ones_like(arguments["input_ids"], dtype=torch.bool)
        arguments["position_ids"] = batch.position_ids[None] + position_offset(self.model.config)
        host, part, device, tower = inputs.host, inputs.part, batch.input_ids.device, self.tower

        def kernel(window: int | None) -> Kernel:
            if host.images and tower and tower.sees_whole_images(window):
                return SegmentAttention(host, device, causal=True, window=window, whole_images=True)
            assert self.kernel is not None
            return self.kernel(host, device, causal=self.spec.causal, window=window)

        def attend(window: int | None) -> Attend:
            return SplitAttention(kernel(window), part.group, host.sizes[0]) if part else kernel(window)

        image_tokens = (part.batch if part else host).image_tokens
        with attending(attend, self.spec.causal), self.showing(host.images, image_tokens, arguments):
            yield arguments

    def showing(
        self, images: Sequence[Image], tokens: ImageTokens | None, arguments: Arguments
    ) -> AbstractContextManager[None]:
        return nullcontext() if tokens is None else self._tower().showing(images, tokens, arguments)

    def each_sequence(self, inputs: Inputs) -> Iterator[Arguments]:
        """The model's arguments for each sequence. A sharded rank repeats its first, to keep in step."""
        spans = [slice(start, int(inputs.host.ends[start])) for start in sequence_starts(inputs.host)]
        repeats = (inputs.passes or 0) - len(spans) if self.sharded else 0
        for span in spans + spans[:1] * repeats:
            _forget_longest_sequence(self.model)
            arguments = self._arguments(inputs.device, span)
            if "mm_token_type_ids" in self._parameters:  # Some won't train until told that all is text.
                arguments["mm_token_type_ids"] = torch.zeros_like(arguments["input_ids"])
            tokens, on_device = inputs.host.image_tokens, inputs.device.image_tokens
            if tokens and on_device and (images := in_order(inputs.host.images, tokens.rows[span])):
                arguments |= self._tower().own_arguments(images, on_device.rows[None, span] >= 0)
            yield arguments

    def _tower(self) -> Tower:
        if self.tower is None:
            name = self.spec.source or self.model.config.model_type
            raise UserError(f"{name} can't be given the run's images. Use a model that has the same tower.")
        return self.tower

    def _arguments(self, batch: Batch, span: slice) -> Arguments:
        ids = batch.input_ids[None, span]
        arguments: Arguments = {"input_ids": ids}
        if self.spec.causal:
            arguments["use_cache"] = False
        if self.routing.wants_logits:
            arguments["output_router_logits"] = True
        types = batch.token_type_ids
        if "token_type_ids" in self._parameters and (types is not None or not self.spec.causal):
            arguments["token_type_ids"] = torch.zeros_like(ids) if types is None else types[None, span]
        return arguments

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(base_of(self.model).forward).parameters)


def sequence_starts(batch: Batch) -> list[int]:
    """Where each real sequence of a batch with no shared prefixes begins. Padding follows them."""
    starts: list[int] = np.flatnonzero(batch.position_ids == 0).tolist()
    return starts[: int(batch.sequence_sources.max()) + 1]


def _forget_longest_sequence(model: nn.Module) -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, which would make order matter."""
    for module in model.modules():
        state = vars(module)
        is_dynamic = state.get("rope_type") == "dynamic"
        if is_dynamic and state["max_seq_len_cached"] != state["original_max_seq_len"]:
            state["max_seq_len_cached"] = state["original_max_seq_len"]
            module.inv_freq = module.original_inv_freq
