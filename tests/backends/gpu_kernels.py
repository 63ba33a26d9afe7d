"""Lets the CUDA step run on a CPU: dense arithmetic stands in for the kernels, and all above them is real."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import flex_attention

from crosstune_torch import compiling
from crosstune_torch.attention import choice


def _dense(query, key, value, bounds, causal, scale, window_size_left, window_size_right):
    """Flash attention as it is documented. Each tensor is [T, heads, D]."""
    assert bounds.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
    index = torch.arange(len(query))
    owners, back = torch.bucketize(index, bounds, right=True), index[:, None] - index
    seen = owners[:, None] == owners
    if window_size_left >= 0:
        seen &= back <= window_size_left
    if causal or window_size_right >= 0:
        seen &= -back <= max(0, window_size_right)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * scale
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return weights, key.float(), value.float()


def _forward(query, key, value, bounds, _bounds, longest, _longest, _dropout, causal, _debug, **given):
    assert longest == bounds.diff().max()
    window = given["window_size_left"], given["window_size_right"]
    weights, _, value = _dense(query, key, value, bounds, causal, given["scale"], *window)
    with torch.autocast("cpu", enabled=False):
        output = torch.einsum("hqk,khd->qhd", weights, value).to(query.dtype).contiguous()
    return output, weights.new_zeros(weights.shape[:2]), *(torch.empty(0) for _ in range(3))


def _backward(upstream, query, key, value, _output, _lse, bounds, *others, **given):
    window, scale = (given["window_size_left"], given["window_size_right"]), given["scale"]
    weights, keys, values = _dense(query, key, value, bounds, others[4], scale, *window)
    of_weights = torch.einsum("qhd,khd->hqk", upstream.float(), values)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
    of_query = torch.einsum("hqk,khd->qhd", of_scores, keys)
    of_key, of_value = (
        torch.einsum("hqk,qhd->khd", left, right.float()).unflatten(1, (key.shape[1], -1)).sum(2)
        for left, right in ((of_scores, query), (weights, upstream))
    )
    return tuple(x.to(query.dtype).contiguous() for x in (of_query, of_key, of_value))


@contextmanager
def tracing(backend="eager"):
    """Gives the list of the graphs that are traced inside, by the name of the function. None is optimised."""
    graphs, compile_for_real = {}, torch.compile

    def compile_and_note(function, **options):
        def note(graph, inputs):
            graphs.setdefault(function.__name__, []).append(graph)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        return compile_for_real(function, **{"backend": note, **options})

    torch.compiler.reset()
    compiling._compiled.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "compile", compile_and_note)
            # With pytest's handlers on it, torch would print every graph to its structured log.
            patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
            yield graphs
    finally:
        compiling._compiled.cache_clear()


@contextmanager
def as_on_a_gpu(backend="eager"):
    """As `tracing`, and `attention: auto` gets the kernels of an H100."""
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.library._scoped_library("aten", "IMPL") as library,
        tracing(backend) as graphs,
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        # The unfused FlexAttention has a backward pass on any device. Only its check says otherwise.
        patch.setattr(flex_attention, "_validate_device", lambda *_: None)
        patch.setattr(choice, "fastest_attention", lambda _: "flex")
        patch.setattr(choice, "has_flash_attention", lambda _: True)
        yield graphs
