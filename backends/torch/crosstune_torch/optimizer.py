"""Clipping and the update."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from crosstune import Registry, UserError
from crosstune.backend import (
    Adapter,
    EngineOptions,
    Trained,
    choose_rules,
    decays,
    named_rule,
    own_value,
    rate_scales,
)
from crosstune_torch.names import Naming
from crosstune_torch.optimizer_rules import RuleOptimizer, stored_form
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
    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        naming: Naming,
        options: EngineOptions,
        adapter: Adapter | None = None,
    ) -> None:
        self._parameters, self._naming, self._max_norm = parameters, naming, options.max_grad_norm
        self._sharded = any(isinstance(parameter, DTensor) for parameter in parameters.values())
        rule, scales = named_rule(options, "torch"), dict.fromkeys(parameters, 1.0)
        if rule or own_value(options, "lr_scales"):
            forms = {name: stored_form(name, weight, naming) for name, weight in parameters.items()}
            scales = rate_scales(options, {name: form.names for name, form in forms.items()})
        self._scales = {parameters[name]: scale for name, scale in scales.items()}
        groups = _groups(parameters, scales, options.weight_decay)
        self._optimizer: Any
        if rule:
            tensors = {n: Trained(f.names[0], tuple(parameters[n].shape), f.parts) for n, f in forms.items()}
            rules = choose_rules(rule, options, tensors, adapter)
            self._optimizer = RuleOptimizer(groups, parameters, rules, forms)
        else:
            self._optimizer = Registry.create("optimizer", options.optim, groups, options, backend="torch")
        held = {weight for group in self._optimizer.param_groups for weight in group["params"]}
        if lost := [name for name, scale in scales.items() if scale != 1 and parameters[name] not in held]:
            raise UserError(
                f"`lr_scales` can't reach {lost[0]}, which `optim: {options.optim}` has in none of its "
                "`param_groups`. Remove one of the two keys."
            )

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
        excess = (norm + 1e-6) / self._max_norm if self._max_norm else 1.0
        divisor, device = max(1.0, excess) * loss_scale, self._gradients()[0].device
        # On MPS, older versions of torch take `grad_scale` and ignore it.
        divides = getattr(optimizer, "_step_supports_amp_scaling", False) and device.type in ("cpu", "cuda")
        if divides and not self._sharded:
            # A fused kernel divides by this as it reads the gradient, which saves a pass.
            optimizer.grad_scale = None if divisor == 1 else torch.full((), divisor, device=device)
        elif divisor != 1:
            torch._foreach_mul_(self._gradients(), 1 / divisor)
        self._step(learning_rate)

    def _step(self, learning_rate: float) -> None:
        before: dict[Tensor, Tensor] = {}
        for group in self._optimizer.param_groups:
            scales = {weight: self._scales.get(weight, 1.0) for weight in group["params"]}
            if len(distinct := set(scales.values())) == 1:
                group["lr"] = learning_rate * distinct.pop()
            else:  # A plugin has regrouped the weights, so their steps are scaled once they are taken.
                group["lr"] = learning_rate
                before |= {weight: weight.detach().clone() for weight in scales if scales[weight] != 1}
        self._optimizer.step()
        for weight, old in before.items():
            weight.detach().lerp_(old, 1 - self._scales[weight])

    def clear(self) -> None:
        self._optimizer.zero_grad()

    def state(self) -> Iterator[tuple[str, Any]]:
        if isinstance(self._optimizer, RuleOptimizer):
            return self._optimizer.stored()
        return save_state(self._optimizer, self._parameters, self._naming)

    def load(self, stored: Mapping[str, Any], step: int) -> None:
        if isinstance(self._optimizer, RuleOptimizer):
            self._optimizer.load(stored, step)
        else:
            load_state(self._optimizer, self._parameters, self._naming, stored, step)

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]


def _groups(
    parameters: Mapping[str, Tensor], scales: Mapping[str, float], weight_decay: float
) -> list[dict[str, Any]]:
    """One for each rate and decay. Stored state may refer to their order, so those that decay come first."""
    members: dict[tuple[bool, float], list[Tensor]] = {}
    for name, parameter in parameters.items():
        members.setdefault((decays(name, parameter.ndim), scales[name]), []).append(parameter)
    return [
        {"params": members[decay, scale], "weight_decay": weight_decay if decay else 0.0}
        for decay, scale in sorted(members, reverse=True)
    ]
