"""Finds out at load which fast paths are right for a model, by comparing them with its own forward pass.

A list of known models would go stale. Where a check fails, a slower path takes over and says so.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosstune.backend import Batch, Reading, Sample, TokenSequence, build_batch
from crosstune_torch.attention import Kernel, Scores, UnsupportedError
from crosstune_torch.attention_segments import SegmentAttention
from crosstune_torch.body import Body, Inputs

logger = logging.getLogger("crosstune.torch")

SHARED, OTHER, OWN = 3, 9, 5
"""The probe's two sequences start with the same few tokens, then go on for this many more each."""


def probe(body: Body, kernel: type[Kernel]) -> str | None:
    """Set `body.kernel` and `body.own_head`. Return why batches can't be prefix trees, if they can't."""
    model, name = body.model, body.model.config.model_type
    model.eval()
    device = next(model.parameters()).device
    samples = _samples(body)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=_is_half(model)):
        ids = torch.from_numpy(samples[1].sequences[0].input_ids).long()[None].to(device)
        if body.spec.head == "classes":
            expected = model(input_ids=ids).logits.float()
        else:
            expected = model(input_ids=ids, use_cache=False).logits[0, :-1].float()
            if reason := _attempt(lambda: _check_head(body, samples[1], expected)):
                body.own_head = True
                logger.info(
                    "%s: %s, so every token's logits are computed, which takes more memory.", name, reason
                )

        body.kernel = kernel
        if reason := _attempt(lambda: _check_flat(body, samples, expected)):
            body.kernel = None
            logger.info("%s: %s, so samples run one at a time, which is slower.", name, reason)
            return f"{name} runs one sample at a time"
        return _attempt(lambda: _check_tree(body, samples, expected))


def checked_kernel(
    kernel: type[Kernel], device: torch.device, dtype: torch.dtype, head_size: int
) -> type[Kernel]:
    """`kernel` if it runs on this device, with the values and gradients of plain SDPA; otherwise that."""
    if kernel is SegmentAttention:
        return kernel
    generator = np.random.default_rng(0)
    prefix = generator.integers(9, size=150)
    batch = build_batch(
        [_sample([*prefix, i, *generator.integers(9, size=90)]) for i in range(3)], Reading(), share=True
    )
    inputs = generator.standard_normal((4, 1, 2, batch.sizes[0], head_size), np.float32)

    def results(which: type[Kernel]) -> list[Tensor]:
        query, key, value, upstream = (
            x.requires_grad_() for x in torch.from_numpy(inputs).to(device, dtype).unbind()
        )
        output = which(batch, device, causal=True, window=None)(
            query, key, value, Scores(scale=head_size**-0.5)
        )
        return [output, *torch.autograd.grad(output, (query, key, value), upstream.transpose(1, 2))]

    def check() -> None:
        for got, expected in zip(results(kernel), results(SegmentAttention), strict=True):
            _require_close(got, expected, dtype != torch.float32, "it disagrees with SDPA")

    if reason := _attempt(check):
        logger.warning(
            "%s can't train on this device (%s), so attention runs by segments.", kernel.__name__, reason
        )
        return SegmentAttention
    return kernel


def _check_head(body: Body, sample: Sample, expected: Tensor) -> None:
    reason = "its head is not one linear layer with a scale or a cap"
    _require_close(_logits(body, _batch(body, [sample])), expected, _is_half(body.model), reason)
    # A cap only shows on large logits, so feed some to whatever follows the output layer.
    head = body.head
    ramp = torch.linspace(-100, 100, head.vocabulary, device=expected.device)
    with body.model.get_output_embeddings().register_forward_hook(
        lambda _m, _i, out: ramp.expand_as(out).clone()
    ):
        theirs = body.model(input_ids=expected.new_zeros((1, 1), dtype=torch.long), use_cache=False).logits[
            0, 0
        ]
    _require_close(head.transform(ramp), theirs, False, reason)


def _check_flat(body: Body, samples: list[Sample], expected: Tensor) -> None:
    """A leak may be too faint for any tolerance, but it always gives the first sequence a gradient."""
    embedded: list[Tensor] = []

    def watch(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    batch = _batch(body, samples)
    with torch.enable_grad(), body.model.get_input_embeddings().register_forward_hook(watch):
        got = _logits(body, batch)[-len(expected) :]
        (gradient,) = torch.autograd.grad(got.square().sum(), embedded[:1])
    if gradient.reshape(batch.sizes[0], -1)[: batch.ends[0]].any():
        raise UnsupportedError("some of its layers would mix packed samples")
    _require_close(got, expected, _is_half(body.model), "it gives other results on packed samples")


def _check_tree(body: Body, samples: list[Sample], expected: Tensor) -> None:
    if not body.spec.causal:
        raise UnsupportedError("it is an encoder")
    tree = _batch(body, samples, share=True)
    got = _logits(body, tree)
    _require_close(
        got[-len(expected) :], expected, _is_half(body.model), "it gives other results on a prefix tree"
    )
    # A model that counts positions by itself may be only faintly wrong on a branch.
    if torch.equal(got, _logits(body, tree, position_ids=tree.position_ids * 2)):
        raise UnsupportedError("it ignores position_ids")


def _logits(body: Body, batch: Batch, position_ids: Any = None) -> Tensor:
    inputs = Inputs.of(batch, next(body.model.parameters()).device)
    if position_ids is not None:
        inputs.device.position_ids.copy_(torch.from_numpy(position_ids))
    with body.running(inputs):
        states = body.states(inputs)
    return states if body.spec.head == "classes" else body.head.logits(states)


def _batch(body: Body, samples: list[Sample], *, share: bool = False) -> Batch:
    return build_batch(
        samples, Reading(causal=body.spec.causal, classifies=body.spec.head == "classes"), share=share
    )


def _samples(body: Body) -> list[Sample]:
    """Two sequences of ordinary tokens. In a tree, the second is the later branch."""
    config = body.model.config.get_text_config()
    candidates = np.linspace(config.vocab_size // 4, config.vocab_size // 2, SHARED + OTHER + OWN).astype(int)
    ids = [i + (i == getattr(config, "pad_token_id", None)) for i in candidates.tolist()]
    return [_sample(ids[: SHARED + OTHER]), _sample(ids[:SHARED] + ids[-OWN:])]


def _sample(ids: list[Any]) -> Sample:
    return Sample((TokenSequence(np.array(ids, np.int32), np.array([-100, *ids[1:]], np.int32)),))


def _is_half(model: Any) -> bool:
    return any(parameter.dtype != torch.float32 for parameter in model.parameters())


def _require_close(got: Tensor, expected: Tensor, half: bool, reason: str) -> None:
    error = (got.float() - expected.float()).abs().max() / expected.float().abs().max().clamp(min=1e-12)
    if got.shape != expected.shape or error > (0.1 if half else 1e-3):
        raise UnsupportedError(reason)


def _attempt(check: Callable[[], None]) -> str | None:
    """Why `check` failed, or None. A model that was not written for a flat batch may fail in any way."""
    try:
        check()
    except UnsupportedError as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logger.debug("The probe failed.", exc_info=True)
        return f"its code doesn't take this path ({type(error).__name__})"
    return None
