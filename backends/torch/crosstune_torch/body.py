"""Runs an unpatched transformers model on a batch: all of it at once, or a sequence at a time."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from crosstune.backend import Batch, ModelSpec, position_offset
from crosstune_torch.attention.interface import IMPLEMENTATION, attending
from crosstune_torch.attention.kernel import Kernel
from crosstune_torch.experts import Routing
from crosstune_torch.recurrent.mixer import Mixer, mixing
from crosstune_torch.tensors import to_device

Arguments = dict[str, Any]
"""Of a transformers model's `forward`."""


@attrs.frozen(eq=False)
class Inputs:
    """One micro-batch, on the host for planning and on the device for computing."""

    host: Batch
    device: Batch
    passes: int | None = None
    """If set, run a sequence at a time, this many times: sharded ranks must all make the same calls."""

    @classmethod
    def of(cls, batch: Batch, device: torch.device, passes: int | None = None) -> "Inputs":
        return cls(batch, batch.map(lambda array: to_device(array, device)), passes)


@attrs.define(eq=False, slots=False)
class Body:
    """A model, and the two ways to call it. What is made of its output is up to a `Head`."""

    model: Any
    spec: ModelSpec
    kernel: type[Kernel] | None = None
    """None if the model can't keep the sequences of a flat batch apart."""
    compiled: bool = False
    sharded: bool = False
    mixers: list[Mixer] = attrs.field(factory=list)
    """The layers that would mix the sequences of a flat batch, if they were called as the model does."""
    routing: Routing = attrs.Factory(lambda self: Routing.watching(self.model), takes_self=True)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The transformer's layers."""
        found = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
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
        config._attn_implementation = IMPLEMENTATION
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
        assert self.kernel is not None
        batch = inputs.device
        arguments = self._arguments(batch, slice(None))
        # With a mask of ones, transformers doesn't go looking for packed sequences by itself.
        arguments["attention_mask"] = torch.ones_like(arguments["input_ids"], dtype=torch.bool)
        arguments["position_ids"] = batch.position_ids[None] + position_offset(self.model.config)
        kernel = partial(self.kernel, inputs.host, batch.input_ids.device, causal=self.spec.causal)
        with attending(lambda window: kernel(window=window), self.spec.causal):
            yield arguments

    def each_sequence(self, inputs: Inputs) -> Iterator[Arguments]:
        """The model's arguments for each sequence. A sharded rank repeats its first, to keep in step."""
        spans = [slice(start, int(inputs.host.ends[start])) for start in sequence_starts(inputs.host)]
        repeats = (inputs.passes or 0) - len(spans) if self.sharded else 0
        for span in spans + spans[:1] * repeats:
            _forget_longest_sequence(self.model)
            arguments = self._arguments(inputs.device, span)
            if "mm_token_type_ids" in self._parameters:  # Some won't train until told that all is text.
                arguments["mm_token_type_ids"] = torch.zeros_like(arguments["input_ids"])
            yield arguments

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


def base_of(model: Any) -> Any:
    """The model without its head."""
    if model.base_model is not model:
        return model.base_model
    # Some image-and-text models hold a whole language model, with its head.
    inner = [getattr(model, name) for name in ("language_model", "text_model") if hasattr(model, name)]
    return base_of(inner[0]) if inner else getattr(model, "model", model)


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
