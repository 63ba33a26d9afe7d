"""Runs a model's own recurrent layer on a flat batch, so that no token hears from another sample."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from crosstune.backend import Batch
from crosstune_torch.recurrent.pieces import Pieces

Calls = Literal["once", "with_state", "each_sequence"]

SHORTEST_PARENT = 32
"""Repeating fewer tokens than this in each branch costs less than one more call."""


@attrs.frozen(kw_only=True)
class Method:
    """How to call one class of layer."""

    calls: Calls
    """once: on all the sequences end to end, with their boundaries, which fused kernels take.
    with_state: on each run of a tree, from the state in which its parent ended.
    each_sequence: on each sequence, from its first token."""
    inputs: tuple[str, ...] = ()
    """Children that project the layer's input. They run once, on the whole batch."""
    output: str | None = None
    """Likewise, the child that projects its output."""

    def pieces(self, batch: Batch, device: torch.device) -> Pieces:
        return Pieces.of(batch, device, SHORTEST_PARENT if self.calls == "with_state" else math.inf)


class Carry:
    """Stands in for transformers' cache in one call of one layer, and keeps the gradient of its state."""

    def __init__(self, parent: "Carry | None") -> None:
        self.inputs: dict[int, Tensor] = dict(parent.inputs) if parent else {}
        self.states: dict[int, Tensor] = dict(parent.states) if parent else {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """The layer asks for this only to decode, in place."""

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """[1, channels, T] The same, after the earlier inputs that the convolution still reaches."""
        if state_idx in self.inputs:
            inputs = torch.cat([self.inputs[state_idx], inputs], dim=-1)
        self.inputs[state_idx] = nn.functional.pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(state_idx)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states[state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0


class Mixer:
    """One layer, which has `forward` in place of its own while a batch runs."""

    def __init__(self, module: nn.Module, method: Method) -> None:
        self.module, self.method = module, method
        # Outside compiled blocks, so that a batch's layout never causes a recompile.
        self._forward = torch.compiler.disable(self.forward)

    @contextmanager
    def running(self, pieces: Pieces) -> Iterator[None]:
        self._pieces, self._own = pieces, self.module.forward
        with replaced(self.module, self._forward):
            yield

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        pieces, method = self._pieces, self.method
        hidden = first_tensor(args, kwargs)
        lengths = [sum(pieces.lengths)] if method.calls == "once" else pieces.lengths

        def split(value: Any) -> Sequence[Any]:
            if isinstance(value, Tensor) and value.shape[:2] == hidden.shape[:2]:
                return torch.split(pieces.gathered(value), lengths, dim=1)
            return [value] * len(lengths)

        leaves, structure = tree_flatten((args, kwargs))
        calls = [tree_unflatten(each, structure) for each in zip(*map(split, leaves), strict=True)]
        projections = [getattr(self.module, name) for name in method.inputs]
        projected = {projection: split(projection(hidden)) for projection in projections}
        last = getattr(self.module, method.output) if method.output else None
        deferred: list[bool] = []

        def defer(x: Tensor) -> Tensor:
            deferred.append(True)
            return x

        results = []
        for index, ((own_args, own_kwargs), more) in enumerate(
            zip(calls, self._keywords(hidden), strict=True)
        ):
            with ExitStack() as stack:
                for projection, parts in projected.items():
                    stack.enter_context(replaced(projection, partial(_constant, parts[index])))
                if last is not None:
                    stack.enter_context(replaced(last, defer))
                results.append(self._own(*own_args, **own_kwargs | more))
        outputs = list(map(main_output, results))
        output = pieces.scattered(outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1))
        # A fused kernel may have taken the last projection's weight, and never called it.
        output = last(output) if last is not None and deferred else output
        return (output, *results[0][1:]) if isinstance(results[0], tuple) else output

    def _keywords(self, hidden: Tensor) -> Iterator[dict[str, Any]]:
        """What each call gets beside its tokens. Each is asked for when the call before it has ended."""
        pieces = self._pieces
        if self.method.calls == "once":
            bounds = np.cumsum([0, *pieces.lengths], dtype=np.int32)
            owners = np.repeat(np.arange(len(pieces.lengths), dtype=np.int32), pieces.lengths)[None]
            given = {"cu_seq_lens_q": bounds, "seq_idx": owners}
            yield {key: torch.from_numpy(x).to(hidden.device, non_blocking=True) for key, x in given.items()}
        elif any(parent is not None for parent in pieces.parents):
            carries: list[Carry] = []
            for parent in pieces.parents:
                carries.append(Carry(None if parent is None else carries[parent]))
                yield {"cache": carries[-1]}
        else:
            yield from [{}] * len(pieces.lengths)


@contextmanager
def mixing(mixers: Sequence[Mixer], batch: Batch, device: torch.device) -> Iterator[None]:
    """Inside, these layers keep the sequences of `batch` apart."""
    pieces = {method: method.pieces(batch, device) for method in {mixer.method for mixer in mixers}}
    with ExitStack() as stack:
        for mixer in mixers:
            stack.enter_context(mixer.running(pieces[mixer.method]))
        yield


def first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A layer's hidden states, or None."""
    given = (*args[:1], kwargs.get("hidden_states"), *kwargs.values())
    return next((value for value in given if isinstance(value, Tensor)), None)


def main_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _constant(value: Tensor, *_args: Any) -> Tensor:
    return value


@contextmanager
def replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if before is None:
            del module.forward
        else:
            module.forward = before
