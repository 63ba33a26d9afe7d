"""Clipping and the update."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from crosstune import Registry
from crosstune.backend import EngineOptions, decays
from crosstune_torch.names import Naming
from crosstune_torch.optimizer_state import load_state, save_state


def adamw(groups: list[dict[str, Any]], options: EngineOptions) -> torch.optim.Optimizer:
    """An `optimizer` entry gets parameter groups with their `weight_decay`. The rate is set at each step."""
    betas = (options.adam_beta1, options.adam_beta2)
    optimizer = torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=options.adam_epsilon, fused=True)
    # Left to itself, torch makes the moments after the first step, and a run too large fails in its second.
    for parameter in (parameter for group in groups for parameter in group["params"]):
        moments = {slot: torch.zeros_like(parameter) for slot in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = moments | {"step": torch.zeros((), device=parameter.device)}
    return optimizer


class Updater:
    def __init__(self, parameters: Mapping[str, Tensor], naming: Naming, options: EngineOptions) -> None:
        self._parameters, self._naming, self._max_norm = parameters, naming, options.max_grad_norm
        groups = [
            {
                "params": [p for name, p in parameters.items() if decays(name, p.ndim) == decay],
                "weight_decay": rate,
            }
            for decay, rate in ((True, options.weight_decay), (False, 0.0))
        ]
        filled = [group for group in groups if group["params"]]
        self._optimizer = Registry.get_or_raise("optimizer", options.optim, backend="torch")(filled, options)
        self._sharded = any(isinstance(parameter, DTensor) for parameter in parameters.values())

    def squared_norm(self) -> Tensor:
        """Of the whole gradient. It stays on the device, so the host doesn't wait here."""
        gradients = [g.to_local() if isinstance(g, DTensor) else g for g in self._gradients()]
        if gradients[0].is_cpu:
            # Summing millions of squares in one fp32 pass loses digits on a CPU. Row by row doesn't.
            squares = [torch.linalg.vector_norm(g, dim=-1).double().square().sum() for g in gradients]
        else:
            squares = [norm.square() for norm in torch._foreach_norm(gradients)]
        total = torch.stack(squares).sum()
        if self._sharded:
            dist.all_reduce(total)
        return total

    def apply(self, learning_rate: float, norm: float, loss_scale: float = 1.0) -> None:
        """`norm` is that of the true gradient, which is the one held divided by `loss_scale`."""
        optimizer = self._optimizer
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        excess = (norm + 1e-6) / self._max_norm if self._max_norm else 1.0
        divisor, device = max(1.0, excess) * loss_scale, self._gradients()[0].device
        # On MPS, older versions of torch take `grad_scale` and ignore it.
        divides = getattr(optimizer, "_step_supports_amp_scaling", False) and device.type in ("cpu", "cuda")
        if divides and not self._sharded:
            # A fused kernel divides by this as it reads the gradient, which saves a pass.
            optimizer.grad_scale = None if divisor == 1 else torch.full((), divisor, device=device)
        elif divisor != 1:
            torch._foreach_mul_(self._gradients(), 1 / divisor)
        optimizer.step()

    def clear(self) -> None:
        self._optimizer.zero_grad()

    def state(self) -> Iterator[tuple[str, Any]]:
        return save_state(self._optimizer, self._parameters, self._naming)

    def load(self, stored: Mapping[str, Any], step: int) -> None:
        load_state(self._optimizer, self._parameters, self._naming, stored, step)

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
