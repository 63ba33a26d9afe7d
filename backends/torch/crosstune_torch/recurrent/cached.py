"""Runs a model's own recurrent layer while sampling, with each sequence's state kept in a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from crosstune.backend import Pass
from crosstune_torch.checks import UnsupportedError
from crosstune_torch.recurrent.mixer import Carry, first_tensor, main_output, replaced
from crosstune_torch.tensors import to_device


class Call(NamedTuple):
    """These tokens of a pass, as B sequences of one length."""

    tokens: slice
    states_before: Tensor
    """[B]"""
    states_after: Tensor
    """[B]"""


def calls_of(step: Pass, device: torch.device, *, decoding: bool) -> list[Call]:
    """All at once when each sequence has one token, and otherwise each in its turn."""
    before, after = (to_device(each, device) for each in (step.states_before, step.states_after))
    if decoding:
        return [Call(slice(None), before, after)]
    cuts = [0, *(np.flatnonzero(np.diff(step.states_after)) + 1).tolist(), len(after)]
    return [Call(slice(a, b), before[a : a + 1], after[a : a + 1]) for a, b in pairwise(cuts)]


class CachedMixer:
    def __init__(self, module: nn.Module, states: int) -> None:
        self._module, self._states = module, states
        # As a `Carry` has them, with a row for each state. They are made when the layer first runs.
        self._tables: tuple[dict[int, Tensor], ...] = ({}, {})

    @property
    def state_bytes(self) -> int:
        return sum(table[0].nbytes for tables in self._tables for table in tables.values())

    @contextmanager
    def running(self, calls: list[Call]) -> Iterator[None]:
        own = self._module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            results = [self._call(own, call, args, kwargs) for call in calls]
            output = torch.cat([main_output(each).flatten(0, 1) for each in results])[None]
            return (output, *results[0][1:]) if isinstance(results[0], tuple) else output

        with replaced(self._module, forward):
            yield

    def _call(self, forward: Any, call: Call, args: Any, kwargs: Any) -> Any:
        flat = first_tensor(args, kwargs).shape[:2]

        def as_sequences(value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:2] == flat:
                return value[0, call.tokens].unflatten(0, (len(call.states_before), -1))
            return value

        carry = Carry(None)
        for carried, tables in zip((carry.inputs, carry.states), self._tables, strict=True):
            carried.update({key: table[call.states_before] for key, table in tables.items()})
        args, kwargs = tree_map(as_sequences, (args, kwargs))
        result = forward(*args, **kwargs | {"cache": carry})
        if not carry.inputs and not carry.states:
            raise UnsupportedError("its recurrent layers keep their state in a way of their own")
        for carried, tables in zip((carry.inputs, carry.states), self._tables, strict=True):
            for key, value in carried.items():
                if key not in tables:
                    tables[key] = value.new_zeros(self._states, *value.shape[1:])
                tables[key][call.states_after] = value
        return result
