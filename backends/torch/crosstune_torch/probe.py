"""Finds out at load which fast paths are right for a model, by comparing them with its own forward pass.

A list of known models would go stale. Where a check fails, a slower path takes over and says so.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from crosstune import UserError
from crosstune.backend import Batch, Reading, Sample, build_batch
from crosstune_torch.attention.choice import Usage
from crosstune_torch.attention.kernel import Kernel, Scores
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.body import Body, Inputs
from crosstune_torch.checks import (
    UnsupportedError,
    attempt,
    autocast_of,
    is_half,
    on_text_alone,
    require_close,
    sample_of,
)
from crosstune_torch.heads import Head
from crosstune_torch.recurrent.search import find_mixers, probe_batch

logger = logging.getLogger("crosstune.torch")

SHARED, OTHER, OWN = 3, 9, 5
"""The probe's two sequences start with the same few tokens, then go on for this many more each."""


class _LeakError(UnsupportedError):
    pass


def probe(head: Head, kernel: type[Kernel]) -> str | None:
    """Set the body's kernel and the head's shortcuts. Return why batches can't be prefix trees, if so."""
    body = head.body
    model, name = body.model, body.model.config.model_type
    device = next(model.parameters()).device
    samples = _samples(body)
    with leaving_no_trace(model, device), torch.no_grad(), autocast_of(model):
        with on_text_alone(model):
            expected = _own_logits(head, samples[1])
            _refuse_looking_ahead(head, samples[1], expected)
        head.probe(lambda: logits_of(head, batch_of(body, samples[1:])), expected)
        body.kernel = kernel
        if reason := attempt(lambda: _make_flat(head, samples, expected)):
            body.kernel, body.mixers = None, []
            logger.info("%s: %s, so samples run one at a time, which is slower.", name, reason)
            return f"{name} runs one sample at a time"
        return attempt(lambda: _check_tree(head, samples, expected))


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Evaluation mode, after which modes, buffers and random generators are as they were.

    A copy of the weights would double the memory, so a change to them is found and refused.
    """

    def corners() -> dict[str, Tensor]:
        return {name: p.data.flatten()[:64].clone() for name, p in model.named_parameters() if p.ndim > 1}

    modes = {module: module.training for module in model.modules()}
    buffers = [(m, name, each, each.clone()) for m in modes for name, each in m.named_buffers(recurse=False)]
    before = corners()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        model.eval()
        yield
    for module, training in modes.items():
        module.training = training
    for module, name, buffer, values in buffers:
        setattr(module, name, buffer)
        buffer.data.copy_(values)
    for name, corner in corners().items():
        if not torch.equal(corner.view(torch.uint8), before[name].view(torch.uint8)):
            raise UserError(
                f"This model rewrites {name} when it is evaluated, so what is saved would not be what was "
                "trained. If its config has a setting for that, turn it off with `model_overrides`."
            )


@contextmanager
def _watching_embedding(model: Any) -> Iterator[list[Tensor]]:
    """Gradients are on, and can be asked for at the embedding's output, whether or not it is frozen."""
    embedded: list[Tensor] = []

    def watch(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(watch):
        yield embedded


def _own_logits(head: Head, sample: Sample) -> Tensor:
    device = next(head.body.model.parameters()).device
    return head.own_logits(torch.from_numpy(sample.sequences[0].input_ids).long()[None].to(device))


def _refuse_looking_ahead(head: Head, sample: Sample, expected: Tensor) -> None:
    """With its last token changed or gone, a language model must make the same of the tokens before it."""
    if not head.body.spec.head.predicts_tokens:
        return
    *ids, last = sample.sequences[0].input_ids.tolist()
    for other, fault in (
        ([*ids, last // 2], "sees the token that it is to predict, so it would learn nothing of use"),
        (ids, "scores a token by how many follow it, which it can't know when it generates"),
    ):
        got, model = _own_logits(head, sample_of(other)), head.body.model
        if attempt(partial(require_close, got, expected[: len(got)], is_half(model), fault)):
            raise UserError(f"This {model.config.model_type} model {fault}. Use a causal language model.")


def _own_gradient(head: Head, sample: Sample) -> Tensor:
    """[T, width] At the embedding's output. A linear layer that passes no gradient on is an error.

    A kernel for inference may have none, and then every path is wrong alike, so comparing them can't show it.
    """
    model = head.body.model
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    calls: list[tuple[str, Tensor, Tensor]] = []

    def before(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(each.view_as(each) for each in inputs)  # Its gradient is that through this layer alone.

    def after(module: nn.Linear, inputs: tuple[Tensor, ...], output: Any) -> None:
        if torch.is_grad_enabled() and inputs and inputs[0].requires_grad and isinstance(output, Tensor):
            calls.append((names[module], inputs[0], output))

    with ExitStack() as stack:
        embedded = stack.enter_context(_watching_embedding(model))
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(before))
            stack.enter_context(module.register_forward_hook(after))
        loss = _size(_own_logits(head, sample))
    blocked = [name for name, _, output in calls if not output.requires_grad]
    if not blocked:
        ends = [each for _, *pair in calls for each in pair]
        gradient, *found = torch.autograd.grad(loss, [embedded[0], *ends], allow_unused=True)
        passes = zip(calls, found[::2], found[1::2], strict=True)
        blocked = [name for (name, *_), below, above in passes if below is None and above is not None]
    if blocked:
        raise UserError(
            f"{blocked[0]} passes no gradient back, so the layers before it would not learn. A 4-bit model "
            "becomes so once it has been run on some CPUs. Pass the model's name, or load it again."
        )
    return gradient.flatten(0, -2)


def _size(logits: Tensor) -> Tensor:
    """A loss whose gradient has length 1 for any vocabulary, and so stays within fp16's range."""
    return logits.square().sum().clamp(min=1e-12).sqrt()


def _make_flat(head: Head, samples: list[Sample], expected: Tensor) -> None:
    """If packed samples leak into each other, look for the layers that let them, and call those apart."""
    try:
        _check_flat(head, samples, expected)
    except _LeakError:
        if not head.body.spec.causal:
            raise
        batch = probe_batch(np.unique(samples[0].sequences[0].input_ids)[:4].tolist())
        head.body.mixers = find_mixers(head.body.blocks, batch, lambda: logits_of(head, batch))
        _check_flat(head, samples, expected)


def _check_flat(head: Head, samples: list[Sample], expected: Tensor) -> None:
    """A leak may be too faint for any tolerance, but it always gives the first sequence a gradient."""
    body, own_gradient = head.body, _own_gradient(head, samples[1])
    batch = batch_of(body, samples)
    with _watching_embedding(body.model) as embedded:
        got = logits_of(head, batch)[-len(expected) :]
        (gradient,) = torch.autograd.grad(_size(got), embedded[:1])
    first, second = gradient.reshape(batch.sizes[0], -1).float().tensor_split([int(batch.ends[0])])
    if first.any():
        raise _LeakError("some of its layers would mix packed samples")
    require_close(got, expected, is_half(body.model), "it gives other results on packed samples")
    error = (second - own_gradient[: len(second)]).norm()
    if not error <= (0.5 if is_half(body.model) else 1e-2) * own_gradient.norm():
        raise UnsupportedError("it gives other gradients on packed samples")


def _check_tree(head: Head, samples: list[Sample], expected: Tensor) -> None:
    body = head.body
    if not body.spec.causal:
        raise UnsupportedError("it is an encoder")
    tree = batch_of(body, samples, share=True)
    got = logits_of(head, tree)
    require_close(
        got[-len(expected) :], expected, is_half(body.model), "it gives other results on a prefix tree"
    )
    # A model that counts positions by itself may be only faintly wrong on a branch. It shows in its queries.
    packed = batch_of(body, samples)
    for queries, _ in _attention_calls(head, packed):
        first, again = (queries[:, :, start : start + SHARED] for start in (0, int(packed.ends[0])))
        require_close(again, first, is_half(body.model), "it ignores position_ids")


def attention_usages(head: Head) -> list[Usage]:
    """The distinct ways in which the model's layers call their kernel."""
    body, model = head.body, head.body.model
    with leaving_no_trace(model, next(model.parameters()).device), torch.no_grad(), autocast_of(model):
        return sorted({usage for _, usage in _attention_calls(head, batch_of(body, _samples(body)))})


def _attention_calls(head: Head, batch: Batch) -> list[tuple[Tensor, Usage]]:
    """Each attention layer's queries [1, heads, T, D], and what it asks of a kernel."""
    found: list[tuple[Tensor, Usage]] = []

    class Recording(SegmentAttention):
        def __init__(self, batch: Batch, device: torch.device, *, causal: bool, window: int | None) -> None:
            super().__init__(batch, device, causal=causal, window=window)
            self.mask = causal, window is not None

        def __call__(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
            sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
            found.append((query, Usage(*sizes, *self.mask, bool(scores.soft_cap), scores.sinks is not None)))
            return super().__call__(query, key, value, scores)

    kernel, head.body.kernel = head.body.kernel, Recording
    try:
        logits_of(head, batch)
    finally:
        head.body.kernel = kernel
    return found


def logits_of(head: Head, batch: Batch) -> Tensor:
    inputs = Inputs.of(batch, next(head.body.model.parameters()).device)
    with head.body.running(inputs):
        return head.logits(head.states(inputs))


def batch_of(body: Body, samples: list[Sample], *, share: bool = False) -> Batch:
    return build_batch(
        samples, Reading(causal=body.spec.causal, classifies=body.spec.head.pools), share=share
    )


def _samples(body: Body) -> list[Sample]:
    """Two sequences. In a tree, the second is the later branch."""
    ids = ordinary_ids(body, SHARED + OTHER + OWN)
    return [sample_of(ids[: SHARED + OTHER]), sample_of(ids[:SHARED] + ids[-OWN:])]


def ordinary_ids(body: Body, count: int) -> list[int]:
    config = body.model.config.get_text_config()
    candidates = np.linspace(config.vocab_size // 4, config.vocab_size // 2, count).astype(int)
    return [i + 1 if i == getattr(config, "pad_token_id", None) else i for i in candidates.tolist()]
