"""Muon, Adafactor and 8-bit AdamW, written once against the array API, and which tensor gets which.

The libraries' versions don't agree with each other. torch's Muon always rounds to bf16, and optax's corrects
its momentum for bias. torch's Adafactor scales a step by the weight, and optax's would factor across a stack
of layers. optax has no 8-bit Adam, and torchao's blocks depend on the sharding.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from crosstune.backend.optimization import OptimizerOptions, decays
from crosstune.models.adapter import Adapter
from crosstune.models.initial import Shape
from crosstune.models.targets import PREFIX
from crosstune.registry import Registry

Array = Any
State = dict[str, Array]
Slots = dict[str, tuple[Shape, str]]


@attrs.frozen
class Trained:
    """A tensor as transformers holds it in memory."""

    name: str
    """As it is stored, or as any of its parts is."""
    shape: Shape
    parts: int = 0
    """For [experts, rows, columns] that is stored an expert at a time: how many matrices each expert has."""


@attrs.frozen
class Rule:
    """How one tensor is updated. This one is AdamW, for the tensors that another rule passes over."""

    tensor: Trained
    options: Any
    adapter: Adapter | None = None

    def applies(self) -> bool:
        return True

    def is_separable(self) -> bool:
        """Whether slices along the tensor's first axis can be updated apart, with those of the slots."""
        return True

    def slots(self) -> Slots:
        """The shape and dtype of each tensor of state. It starts as zeros, with the weight's own axes."""
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), (self.tensor.shape, "float32"))

    def update(self, gradient: Array, state: State, step: Any, xp: Any) -> tuple[Array, State]:
        """What to subtract at a rate of 1, before weight decay, and the new state.

        `step` counts from 1. Arrays may have more leading axes, for a stack of layers.
        """
        beta1, beta2 = self.options.adam_beta1, self.options.adam_beta2
        first = beta1 * state["exp_avg"] + (1 - beta1) * gradient
        second = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        denominator = xp.sqrt(second / (1 - beta2**step)) + self.options.adam_epsilon
        return first / (1 - beta1**step) / denominator, {"exp_avg": first, "exp_avg_sq": second}

    def _apart(self, x: Array) -> Array:
        """[..., parts * rows, columns] -> [..., parts, rows, columns]"""
        return x.reshape(*x.shape[:-2], self.tensor.parts, -1, x.shape[-1]) if self.tensor.parts > 1 else x


class Muon(Rule):
    """As `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, with which AdamW's rates carry over."""

    MOMENTUM, ITERATIONS, QUINTIC = 0.95, 5, (3.4445, -4.7750, 2.0315)

    def applies(self) -> bool:
        """To the matrices inside numbered layers, which leaves out embeddings and heads in any family."""
        name, shape = self.tensor.name, self.tensor.shape
        is_linear = len(shape) == 2 and name.endswith(".weight")
        is_experts = len(shape) == 3 and "conv" not in name
        is_hidden = re.search(r"\.\d+\.", name) is not None and "embed" not in name
        return (is_linear or is_experts) and is_hidden and decays(name, len(shape)) and min(shape[-2:]) > 1

    def is_separable(self) -> bool:
        return len(self.tensor.shape) > 2

    def slots(self) -> Slots:
        return {"momentum_buffer": (self.tensor.shape, "float32")}

    def update(self, gradient: Array, state: State, step: Any, xp: Any) -> tuple[Array, State]:
        momentum = self.MOMENTUM * state["momentum_buffer"] + (1 - self.MOMENTUM) * gradient
        x = self.MOMENTUM * momentum + (1 - self.MOMENTUM) * gradient  # Nesterov's look ahead.
        # Experts share LoRA's factors, as [experts * rank, inputs] and [outputs, rank * experts].
        if (rank := self._expert_rank("A")) is not None:
            x = self._orthogonal(x.reshape(*x.shape[:-2], -1, rank, x.shape[-1]), xp)
        elif (rank := self._expert_rank("B")) is not None:
            x = self._orthogonal(x.reshape(*x.shape[:-1], rank, -1).swapaxes(-1, -3), xp).swapaxes(-1, -3)
        else:
            x = self._orthogonal(self._apart(x), xp)
        return x.reshape(gradient.shape), {"momentum_buffer": momentum}

    def _expert_rank(self, factor: str) -> int | None:
        adapted = self.adapter.parameters if self.adapter else ()
        ranks = {f"{PREFIX}{each.holder}.lora_{factor}.weight": each.rank for each in adapted}
        return ranks.get(self.tensor.name)

    def _orthogonal(self, x: Array, xp: Any) -> Array:
        """Newton-Schulz iterations bring each matrix's singular values near 1. The result's RMS is 0.2."""
        if x.shape[-2] > x.shape[-1]:
            return self._orthogonal(x.mT, xp).mT
        x = x / xp.sqrt(xp.sum(x * x, axis=(-2, -1), keepdims=True)).clip(min=1e-7)
        x, (a, b, c) = xp.astype(x, xp.bfloat16) if self.options.precision == "bf16" else x, self.QUINTIC
        for _ in range(self.ITERATIONS):
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return 0.2 * math.sqrt(x.shape[-1]) * xp.astype(x, xp.float32, copy=False)


class Adafactor(Rule):
    """As transformers' `Adafactor(scale_parameter=False, relative_step=False)` on each stored tensor."""

    DECAY, EPSILON = -0.8, 1e-30

    def is_separable(self) -> bool:
        return self.tensor.parts > 0

    def slots(self) -> Slots:
        if len(self.tensor.shape) < 2:
            return {"exp_avg_sq": (self.tensor.shape, "float32")}
        *others, rows, columns = self.tensor.shape
        return {
            "exp_avg_sq_row": ((*others, rows, 1), "float32"),
            "exp_avg_sq_col": ((*others, self.tensor.parts or 1, columns), "float32"),
        }

    def update(self, gradient: Array, state: State, step: Any, xp: Any) -> tuple[Array, State]:
        x, share = self._apart(gradient), step**self.DECAY

        def averaged(slot: str, new: Array) -> Array:
            return (1 - share) * self._apart(state[slot]) + share * (new + self.EPSILON)

        if "exp_avg_sq" in state:
            new = {"exp_avg_sq": averaged("exp_avg_sq", x * x)}
            x = x / xp.sqrt(new["exp_avg_sq"])
        else:
            rows = averaged("exp_avg_sq_row", xp.mean(x * x, axis=-1, keepdims=True))
            columns = averaged("exp_avg_sq_col", xp.mean(x * x, axis=-2, keepdims=True))
            new = {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}
            x = x / xp.sqrt(rows / xp.mean(rows, axis=-2, keepdims=True)) / xp.sqrt(columns)
        axes = tuple(range(-2 if self.tensor.parts else -len(self.tensor.shape), 0))
        x = x / xp.sqrt(xp.mean(x * x, axis=axes, keepdims=True)).clip(min=1.0)
        return x.reshape(gradient.shape), {slot: new[slot].reshape(state[slot].shape) for slot in state}


class AdamW8bit(Rule):
    """AdamW that keeps a byte for each moment, and a scale for each row.

    `root` is the second moment's square root, whose codes are spaced by a fourth power to span many orders of
    magnitude. `ratio` is the first moment over that, so rounding never leaves a large one over a small one.
    """

    def applies(self) -> bool:
        return len(self.tensor.shape) > 1

    def is_separable(self) -> bool:
        return self._axis == -1 or len(self.tensor.shape) > 2

    @property
    def _axis(self) -> int:
        """A narrow matrix, such as LoRA's B, has a scale for each column."""
        *_, rows, columns = self.tensor.shape
        return -2 if columns < min(rows, 32) and self.tensor.parts < 2 else -1

    def slots(self) -> Slots:
        shape, scales = self.tensor.shape, list(self.tensor.shape)
        scales[self._axis] = 1
        codes = {"ratio": (shape, "int8"), "root": (shape, "uint8")}
        return codes | {f"{slot}_scale": (tuple(scales), "float32") for slot in codes}

    def update(self, gradient: Array, state: State, step: Any, xp: Any) -> tuple[Array, State]:
        epsilon = self.options.adam_epsilon
        root = xp.square(xp.square(xp.astype(state["root"], xp.float32) * state["root_scale"]))
        first = xp.astype(state["ratio"], xp.float32) * state["ratio_scale"] * (root + epsilon)
        change, new = super().update(gradient, {"exp_avg": first, "exp_avg_sq": root * root}, step, xp)

        # A moment moves by less than a code in most steps, so rounding to the nearest would hold it still.
        # This threshold visits (0, 1) evenly, by the golden ratio, and is the same on any backend.
        dither = (step * 633 % 1024 + 0.5) / 1024

        def quantized(slot: str, x: Array, top: int) -> State:
            scale = xp.max(xp.abs(x), axis=self._axis, keepdims=True) / top
            codes = xp.floor(x / scale.clip(min=1e-30) + dither)
            return {slot: xp.astype(codes, state[slot].dtype), f"{slot}_scale": scale}

        root = xp.sqrt(new["exp_avg_sq"])
        ratio = quantized("ratio", new["exp_avg"] / (root + epsilon), 127)
        return change, ratio | quantized("root", xp.sqrt(xp.sqrt(root)), 255)


def named_rule(options: OptimizerOptions, backend: str) -> type[Rule] | None:
    """The rule that `optim` names. None for a framework's own optimiser, as AdamW and a plugin's are."""
    entry = Registry.get("optimizer", options.optim, backend=backend)
    return entry if isinstance(entry, type) and issubclass(entry, Rule) else None


def choose_rules(
    named: type[Rule], options: OptimizerOptions, tensors: Mapping[str, Trained], adapter: Adapter | None
) -> dict[str, Rule]:
    rules = {key: named(tensor, options, adapter) for key, tensor in tensors.items()}
    return {key: rule if rule.applies() else Rule(rule.tensor, options) for key, rule in rules.items()}


def optimizer_bytes(options: OptimizerOptions, backend: str, tensors: Iterable[tuple[str, Shape]]) -> int:
    """Of the state for trained tensors of these names and shapes. A plugin's is taken to be like AdamW's."""
    trained = {name: Trained(name, tuple(shape)) for name, shape in tensors}
    rules = choose_rules(named_rule(options, backend) or Rule, options, trained, None)
    slots = (slot for rule in rules.values() for slot in rule.slots().values())
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in slots)
