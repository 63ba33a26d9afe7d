"""The passes of batched sampling. The model runs unpatched on a flat batch, and attention has the cache."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import array_api_compat.torch as xp
import torch
from torch import Tensor

from crosstune.backend import PAGE, Chooser, Cluster, DecoderSizes, Draws, Pass, position_offset
from crosstune.backend import Tensor as Array
from crosstune_torch.attention.interface import attending
from crosstune_torch.attention.paged import PagedAttention, Pages
from crosstune_torch.checks import UnsupportedError, is_half, out_of_memory, require_close
from crosstune_torch.cluster import of_each_replica, own_replica
from crosstune_torch.heads import TokenHead
from crosstune_torch.network import Network
from crosstune_torch.probe import ordinary_ids
from crosstune_torch.recurrent.cached import CachedMixer, calls_of
from crosstune_torch.tensors import to_device

T = TypeVar("T")

CPU_SIZES = {"replies": 64, "prefill_tokens": 512}
ACCELERATOR_SIZES = {"replies": 256, "prefill_tokens": 4096}


class TorchDecoder:
    """Implements `crosstune.backend.Decoder`."""

    sizes: DecoderSizes

    def __init__(self, network: Network, cluster: Cluster, device: torch.device, dtype: torch.dtype) -> None:
        assert isinstance(network.head, TokenHead)
        self._network, self._head, self._body = network, network.head, network.body
        self._cluster, self._device, self._dtype = cluster, device, dtype

    def prove(self) -> DecoderSizes:
        """Compare a prefill in two parts, and two tokens after it, with the model's own forward pass."""
        if self._network.why_no_trees:
            raise UnsupportedError(self._network.why_no_trees)
        ids = ordinary_ids(self._body, PAGE + 4)
        expected = self._infer(
            lambda: self._head.own_logits(torch.tensor([[*ids, ids[0]]], device=self._device))
        )
        self.reserve(3, 3)
        for stored, stop in ((0, len(ids) - 5), (len(ids) - 5, len(ids) - 2)):
            self._run(Pass.of_sequence(ids[:stop], stored, decoding=False), lambda _: None, decoding=False)
        for at in (len(ids) - 2, len(ids) - 1):
            got = self._run(
                Pass.of_sequence(ids[: at + 1], at, decoding=True), self._head.logits, decoding=True
            )
            require_close(
                got[0], expected[at], is_half(self._body.model), "it gives other results from a cache"
            )
        return DecoderSizes(
            vocabulary=expected.shape[1],
            token_bytes=self._pages.token_bytes,
            state_bytes=sum(mixer.state_bytes for mixer in self._mixers),
            **CPU_SIZES if self._device.type == "cpu" else ACCELERATOR_SIZES,
        )

    def reserve(self, pages: int, states: int) -> None:
        self._pages = Pages(pages)
        self._mixers = [CachedMixer(mixer.module, states) for mixer in self._body.mixers]

    @out_of_memory()
    def prefill(self, passes: Sequence[Pass]) -> None:
        self._run(passes[own_replica(self._cluster)], lambda _: None, decoding=False)

    @out_of_memory()
    def decode(
        self, passes: Sequence[Pass], draws: Sequence[Draws], choose: Chooser
    ) -> Sequence[tuple[Array, Array]]:
        def chosen(states: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._head.logits(states).contiguous()
            own = draws[own_replica(self._cluster)].padded(len(logits))
            on_device = Draws._make(each if each is None else to_device(each, self._device) for each in own)
            return choose(logits, on_device, xp, lambda x, k: x.topk(k).values)

        tokens, logprobs = self._run(passes[own_replica(self._cluster)], chosen, decoding=True)
        return of_each_replica(self._cluster, (tokens.cpu().numpy(), logprobs.cpu().numpy()))

    def _run(self, step: Pass, finish: Callable[[Tensor], T], *, decoding: bool) -> T:
        """`finish` gets the last hidden states, while a sharded head is still gathered."""
        step, body, device = padded(step, self._device.type, decoding=decoding), self._body, self._device
        ids, positions, slots = (
            to_device(x, device) for x in (step.input_ids, step.position_ids, step.slots)
        )
        arguments: dict[str, Any] = {
            "input_ids": ids[None],
            "position_ids": positions[None] + position_offset(body.model.config),
            "attention_mask": torch.ones_like(ids, dtype=torch.bool)[None],
            "use_cache": False,
        }

        def attention(window: int | None) -> PagedAttention:
            whole_images = body.tower is not None and body.tower.sees_whole_images(window)
            return PagedAttention(self._pages, step.visits, device, window, whole_images)

        def work() -> T:
            with body.showing(step.images, step.image_tokens, arguments), self._network.tuning.sampling():
                return finish(self._head.of_sequence(arguments))

        self._pages.begin(slots)
        with ExitStack() as stack:
            stack.enter_context(body.with_our_attention())
            stack.enter_context(attending(attention))
            calls = calls_of(step, device, decoding=decoding) if self._mixers else []
            for mixer in self._mixers:
                stack.enter_context(mixer.running(calls))
            body.routing.clear()
            return self._infer(work)

    def _infer(self, work: Callable[[], T]) -> T:
        with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
            return self._network.placement.infer(work)


def padded(step: Pass, device: str, *, decoding: bool) -> Pass:
    """On CUDA a decode has one of a few shapes, as a graph needs. A CPU multiplies 8 rows at a time."""
    counts = [len(step.input_ids), *(len(each.queries) for each in step.visits)]
    if decoding and device == "cuda":
        counts = [max(8, 1 << (count - 1).bit_length()) for count in counts]
    elif decoding and counts[0] > 4:
        counts[0] += -counts[0] % 8
    return step.padded(max(1, counts[0]), counts[1:])
