"""The vocabulary projection, on target positions only and a chunk at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from crosstune.backend import Batch
from crosstune_torch.compiling import run_compiled
from crosstune_torch.cpu.matmul import add_product, linear

CHUNK_LOGITS = {"cuda": 2**28}
DEFAULT_CHUNK_LOGITS = 2**24


@attrs.frozen
class LogitTransform:
    """What a model does to its output layer's result."""

    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """The usual spellings. The probe checks the guess."""
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(text, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits


@attrs.frozen(eq=False)
class Targets:
    ids: Tensor
    temperatures: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch) -> "Targets":
        return cls(batch.target_ids, batch.temperatures)

    def __getitem__(self, part: slice) -> "Targets":
        return Targets(self.ids[part], None if self.temperatures is None else self.temperatures[part])

    def split(self, rows: int) -> list["Targets"]:
        return [self[start : start + rows] for start in range(0, len(self.ids), rows)]

    def named(self, logprobs: Tensor, entropies: Tensor) -> dict[str, Tensor]:
        """Only targets that have a temperature have entropies."""
        return {"logprobs": logprobs} | ({} if self.temperatures is None else {"entropies": entropies})


@attrs.frozen(eq=False)
class Projection:
    """From hidden states to the vocabulary."""

    layer: nn.Module | None
    """None where the body's states are logits already."""
    transform: LogitTransform
    vocabulary: int
    compiled: bool = False

    def logits(self, states: Tensor) -> Tensor:
        """[C, width] -> fp32 [C, V]"""
        return self.transform(states if self.layer is None else self.layer(states))

    def logprobs(
        self, states: Tensor, targets: Targets, coefficients: Tensor | None = None
    ) -> dict[str, Tensor]:
        """[N, width] -> each [N]. Given d(loss)/d(logprobs), the gradient is found in the same pass."""
        if type(self.layer) is nn.Linear and not self.layer._forward_hooks:
            arguments = states, self.layer.weight, self.layer.bias, targets, coefficients, self
            return targets.named(*_Logprobs.apply(*arguments))  # type: ignore[no-untyped-call]
        return self.chunked(lambda part, wanted: pick(self.logits(part), wanted), states, targets)

    def chunked(self, function: Callable[..., dict[str, Tensor]], *inputs: Any) -> dict[str, Tensor]:
        """`function` of each chunk of the inputs' rows, joined. The backward pass computes each again."""
        chunks = zip(*(each.split(self.chunk_rows(inputs[0].device)) for each in inputs), strict=True)
        results = [checkpoint(function, *chunk, use_reentrant=False) for chunk in chunks]
        return {name: torch.cat([each[name] for each in results]) for name in results[0]}

    def chunk_rows(self, device: torch.device) -> int:
        return max(1, CHUNK_LOGITS.get(device.type, DEFAULT_CHUNK_LOGITS) // self.vocabulary)


def pick(logits: Tensor, targets: Targets) -> dict[str, Tensor]:
    """[C, V] -> each [C]"""
    if targets.temperatures is None:
        return {"logprobs": logits.log_softmax(-1).gather(1, targets.ids[:, None])[:, 0]}
    every = (logits / targets.temperatures[:, None]).log_softmax(-1)
    entropies = torch.special.entr(every.detach().exp()).sum(1)
    return targets.named(every.gather(1, targets.ids[:, None])[:, 0], entropies)


class _Logprobs(torch.autograd.Function):
    """A plain linear head, whose weight gradient is summed in place and not made anew for each chunk."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        coefficients: Tensor | None,
        projection: Projection,
    ) -> tuple[Tensor, Tensor]:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        context.settings = targets, projection, dtype, context.needs_input_grad
        logprobs, entropies, context.gradients = _sweep(states, weight, bias, coefficients, *context.settings)
        if coefficients is None:
            context.save_for_backward(states, weight, bias)
        context.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(context: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Where the gradients are known, `upstream` is the coefficients that they were made from.
        arguments: Any = (*context.saved_tensors, upstream, *context.settings)
        gradients = context.gradients or _sweep(*arguments)[2]
        context.gradients = None
        return *gradients, None, None, None


def _sweep(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    coefficients: Tensor | None,
    targets: Targets,
    projection: Projection,
    dtype: torch.dtype,
    needed: tuple[bool, ...],
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Log-probabilities, entropies and, given coefficients, the gradients of states, weight and bias."""
    logprobs, entropies = (states.new_empty(len(states), dtype=torch.float32) for _ in range(2))
    gradients = (
        []
        if coefficients is None
        else [
            torch.empty_like(x, dtype=torch.float32) if x is not None and wanted else None
            for x, wanted in zip((states, weight, bias), needed, strict=False)
        ]
    )
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    softmax = partial(run_compiled, _softmax) if projection.compiled else _softmax
    # Equal chunks, so that the last is never a sliver that reads the whole weight for a few rows.
    rows = -(-len(states) // -(-len(states) // projection.chunk_rows(states.device)))

    def add_chunk(part: slice) -> None:
        """Its logits are freed before the next chunk's are made."""
        inputs = states[part].to(dtype)
        logits = linear(inputs, weight, bias)
        wanted, factors = targets[part], None if coefficients is None else coefficients[part]
        logprobs[part], entropies[part], derivative = softmax(
            logits, wanted.ids, wanted.temperatures, factors, projection.transform
        )
        if derivative is None:
            return
        # The scale of each row goes on the small matrices, which spares a pass over the large one.
        slopes, row_scale = derivative
        of_states, of_weight, of_bias = gradients
        if of_states is not None:
            of_states[part] = linear(slopes, weight.T) * row_scale
        if of_weight is not None:
            add_product(of_weight, slopes.T, (inputs * row_scale).to(dtype), first=part.start == 0)
        if of_bias is not None:
            add_product(of_bias[:, None], slopes.T, row_scale.to(dtype), first=part.start == 0)

    with torch.autocast(states.device.type, enabled=False):
        for start in range(0, len(states), rows):
            add_chunk(slice(start, start + rows))
    return logprobs, entropies, gradients


def _softmax(
    raw: Tensor,
    target_ids: Tensor,
    temperatures: Tensor | None,
    coefficients: Tensor | None,
    transform: LogitTransform,
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Log-probabilities, entropies and, given coefficients, the gradient of `raw`: slopes [C, V] x a scale.

    `raw` is overwritten. Without temperatures, the entropies are 0.
    """
    logits, targets = transform(raw), target_ids[:, None]
    cap_slope = 1 - (logits / transform.soft_cap) ** 2 if transform.soft_cap else None
    shifted = logits.sub_(logits.amax(1, keepdim=True))
    if temperatures is None:
        picked = shifted.gather(1, targets)
        slopes = shifted.exp_()
        total = slopes.sum(1, keepdim=True)
        entropies, row_scale = torch.zeros_like(total), -transform.scale / total
    else:
        picked = shifted.div_(temperatures[:, None]).gather(1, targets)
        slopes = shifted.exp()
        total = slopes.sum(1, keepdim=True)
        entropies = total.log() - shifted.mul_(slopes).sum(1, keepdim=True) / total
        row_scale = -transform.scale / (total * temperatures[:, None])
    logprobs = (picked - total.log())[:, 0]
    if coefficients is None:
        return logprobs, entropies[:, 0], None
    if torch.compiler.is_compiling():  # A scatter would split the kernel, and write the slopes out in fp32.
        slopes = torch.where(torch.arange(raw.shape[1], device=raw.device) == targets, slopes - total, slopes)
    else:
        slopes.scatter_add_(1, targets, -total)
    if cap_slope is not None:
        slopes.mul_(cap_slope)
    row_scale = row_scale * coefficients[:, None]
    if raw.dtype == torch.float16:
        # The slopes alone reach the vocabulary's size, an overflow that no lower loss scale would cure.
        slopes, row_scale = slopes.mul_(row_scale), torch.ones_like(row_scale)
    return logprobs, entropies[:, 0], (slopes.to(raw.dtype), row_scale)
