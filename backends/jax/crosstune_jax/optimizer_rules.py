"""The core's rules as an optax transformation, at a learning rate of 1."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from crosstune.backend import Rule
from crosstune_jax.weight import Values


class RuleState(NamedTuple):
    count: Array  # type: ignore[assignment]
    slots: dict[str, Values]
    """By slot, and then by weight."""


def following(rules: Mapping[str, Rule], weight_decay: float, decayed: Mapping[str, bool]) -> Any:
    def init(weights: Values) -> RuleState:
        slots: dict[str, Values] = {}
        for name, rule in rules.items():
            stack = weights[name].shape[: weights[name].ndim - len(rule.tensor.shape)]
            for slot, (shape, dtype) in rule.slots().items():
                slots.setdefault(slot, {})[name] = jnp.zeros((*stack, *shape), dtype)
        return RuleState(jnp.zeros((), jnp.int32), slots)

    def update(gradients: Values, state: RuleState, weights: Values) -> tuple[Values, RuleState]:
        changes, new = {}, RuleState(state.count + 1, {slot: {} for slot in state.slots})
        for name, rule in rules.items():
            own = {slot: state.slots[slot][name] for slot in rule.slots()}
            change, own = rule.update(gradients[name], own, new.count, jnp)
            changes[name] = -(change + weight_decay * weights[name] if decayed[name] else change)
            for slot, value in own.items():
                new.slots[slot][name] = value
        return changes, new

    return optax.GradientTransformation(init, update)
