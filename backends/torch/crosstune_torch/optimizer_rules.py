"""The core's rules as a torch optimiser, on whole or sharded weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import array_api_compat.torch as xp
import attrs
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, zeros

from crosstune.backend import Rule
from crosstune_torch.names import Naming
from crosstune_torch.tensors import placed_like, whole

CPU_PIECE, ACCELERATOR_PIECE = 2**17, 2**26
"""How many values to update at once, where a rule lets us choose. This bounds its temporaries."""


@attrs.frozen
class StoredForm:
    """How a checkpoint holds one weight."""

    names: list[str]
    parts: int = 0
    """As `Trained.parts`."""
    of_state: Naming = attrs.Factory(Naming)
    """State can follow a new name, and experts that part. Through any other conversion it stays as it is."""


def stored_form(name: str, weight: Tensor, naming: Naming) -> StoredForm:
    empty = torch.empty(weight.shape, device="meta")
    try:
        stored = naming.converted(name, empty)
    except ValueError:  # It is converted only together with another weight.
        return StoredForm([name])
    if weight.ndim == 3 and (parts := len(stored) // len(empty)):
        _, rows, columns = weight.shape
        if all(each.shape == (rows // parts, columns) for each in stored.values()):
            return StoredForm(list(stored), parts, naming)
    is_renamed = any(each is empty for each in stored.values())
    return StoredForm(list(stored), 0, naming if is_renamed else Naming())


class RuleOptimizer(torch.optim.Optimizer):
    def __init__(
        self,
        groups: list[dict[str, Any]],
        parameters: Mapping[str, Tensor],
        rules: Mapping[str, Rule],
        forms: Mapping[str, StoredForm],
    ) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._parameters, self._steps = parameters, 0
        self._namings = {name: form.of_state for name, form in forms.items()}
        self._rules = {parameters[name]: rule for name, rule in rules.items()}
        for weight, rule in self._rules.items():
            self.state[weight] = {slot: _zeros(weight, *form) for slot, form in rule.slots().items()}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._steps += 1
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                update = self._update_own_rows if self._rules[weight].is_separable() else self._update_whole
                update(weight, group["lr"])

    def _update_own_rows(self, weight: Any, rate: float) -> None:
        rule, slots = self._rules[weight], self.state[weight]
        local = [torch.atleast_1d(_local(each)) for each in (weight, weight.grad, *slots.values())]
        if not local[0].numel():
            return
        rows = max(1, (CPU_PIECE if weight.is_cpu else ACCELERATOR_PIECE) // local[0][0].numel())
        for piece, gradient, *held in zip(*(each.split(rows) for each in local), strict=True):
            change, new = rule.update(gradient, dict(zip(slots, held, strict=True)), self._steps, xp)
            piece.sub_(change, alpha=rate)
            for slot, value in zip(slots, held, strict=True):
                value.copy_(new[slot])

    def _update_whole(self, weight: Any, rate: float) -> None:
        """If it is sharded, every rank computes all of the update, and keeps its own part."""
        slots = self.state[weight]
        gathered = {slot: whole(value) for slot, value in slots.items()}
        change, new = self._rules[weight].update(whole(weight.grad), gathered, self._steps, xp)
        weight.sub_(placed_like(change, weight), alpha=rate)
        for slot, value in slots.items():
            value.copy_(placed_like(new[slot], value))

    def stored(self) -> Iterator[tuple[str, Any]]:
        for name, weight in self._parameters.items():
            for slot, value in self.state[weight].items():
                yield from (
                    (f"{key}.{slot}", part) for key, part in self._namings[name].stored({name: value})
                )

    def load(self, stored: Mapping[str, Any], step: int) -> None:
        self._steps = step
        for name, weight in self._parameters.items():
            for slot, value in self.state[weight].items():
                for _, read in self._namings[name].loaded({name: value}, stored, f".{slot}"):
                    value.copy_(placed_like(read, value))


def _zeros(weight: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
    if isinstance(weight, DTensor):
        mesh, placements = weight.device_mesh, weight.placements
        return zeros(shape, dtype=getattr(torch, dtype), device_mesh=mesh, placements=placements)
    return weight.new_zeros(shape, dtype=getattr(torch, dtype))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
