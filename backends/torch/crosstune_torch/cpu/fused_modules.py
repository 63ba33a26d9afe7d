"""Fused forward passes for RMSNorms, SwiGLU MLPs, delta nets, and linear and LoRA layers, for fp32 on a CPU.

On a GPU the compiler does this. Here a model's module is recognised by what it computes, never by its class,
and has the fused forward only while a micro-batch runs. Any other module is left as it is.
"""

import inspect
import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers.activations import ACT2FN

from crosstune_torch.cpu import matmul
from crosstune_torch.cpu.delta_net import CHUNK, delta_net
from crosstune_torch.cpu.fused_functions import rms_norm, swiglu
from crosstune_torch.recurrent.mixer import Carry

logger = logging.getLogger("crosstune.torch")

Forward = Callable[..., Tensor]
SILUS = (nn.SiLU, type(ACT2FN["silu"]))
SWIGLU = [
    ("gate_proj", ["input"]),
    ("act_fn", ["gate_proj"]),
    ("up_proj", ["input"]),
    (operator.mul, ["act_fn", "up_proj"]),
    ("down_proj", [operator.mul]),
    ("output", ["down_proj"]),
]
"""Each step of the forward pass, with the steps that feed it."""


def fused_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    found = {}
    for module in model.modules():
        try:
            forward = (
                _fused_norm(module)
                or _fused_mlp(module)
                or _fused_delta_net(module)
                or _fused_lora(module)
                or _fused_linear(module)
            )
            if forward:
                found[module] = forward
        except Exception:  # It only looked like one of them, and may fail in any way.
            logger.debug("%s keeps its own forward pass.", type(module).__name__, exc_info=True)
    return found


def linear_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    return {module: partial(_linear, module) for module in model.modules() if type(module) is nn.Linear}


@contextmanager
def using(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    """Must span the backward pass too, which recomputes checkpointed layers."""
    swapped = [module for module in forwards if "forward" not in vars(module)]
    for module in swapped:
        module.forward = forwards[module]
    try:
        yield
    finally:
        for module in swapped:
            del module.forward


def _fused_norm(module: Any) -> Forward | None:
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if not epsilon or list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(shapes["weight"], generator=random).requires_grad_()
    x, upstream = torch.randn(2, 1, 3, len(weight), generator=random)
    # The rows are sized to show the epsilon, and any clamp.
    x = (x * torch.tensor([[epsilon**0.5], [1.0], [1e4]])).requires_grad_()

    def results(output: Tensor) -> tuple[Tensor, ...]:
        return output, *torch.autograd.grad(output, (x, weight), upstream)

    def close(got: Tensor, expected: Tensor) -> bool:
        return bool(((got - expected).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all())

    with torch.enable_grad():
        expected = results(torch.func.functional_call(module, {"weight": weight}, (x,)))
        for offset in (0.0, 1.0):  # Gemma stores the gain less one.
            if all(map(close, results(rms_norm(x, weight + offset, epsilon)), expected)):
                return partial(_norm, module, offset, epsilon)
    return None


def _fused_mlp(module: Any) -> Forward | None:
    if type(getattr(module, "act_fn", None)) not in SILUS or not hasattr(module, "gate_proj"):
        return None

    def name(node: Any) -> Any:
        return "input" if node.op == "placeholder" else node.target

    was_training, module.training = module.training, True  # Or a dropout might not show.
    try:
        _, *nodes = _ChildrenAsSteps().trace(module).nodes
    finally:
        module.training = was_training
    steps = [(name(node), [name(each) for each in (*node.args, *node.kwargs.values())]) for node in nodes]
    return partial(_mlp, module) if steps == SWIGLU else None


def _fused_delta_net(module: Any) -> Forward | None:
    if not hasattr(module, "in_proj_qkv") or not hasattr(module, "A_log"):
        return None
    shape, random = (2, 1, CHUNK + 8, module.hidden_size), torch.Generator().manual_seed(0)
    x, upstream = torch.randn(shape, generator=random)
    with torch.enable_grad():
        outputs = delta_net(module, x.requires_grad_(), None), module(x)
        gradients = [torch.autograd.grad(output, x, upstream)[0] for output in outputs]
    same = all((got - own).abs().max() <= 1e-4 * own.abs().max() for got, own in (outputs, gradients))
    return partial(_delta_net, module, type(module.norm)) if same else None


def _fused_lora(module: Any) -> Forward | None:
    if not hasattr(module, "lora_B"):
        return None
    from peft.tuners.lora import Linear

    return partial(_lora, module) if type(module) is Linear and not module.lora_variant else None


def _fused_linear(module: Any) -> Forward | None:
    return partial(_linear, module) if type(module) is nn.Linear and matmul.prefers_onednn() else None


def _linear(module: Any, input: Tensor) -> Tensor:
    return matmul.linear(input, module.weight, module.bias)


def _norm(module: Any, offset: float, epsilon: float, x: Tensor) -> Tensor:
    return rms_norm(x, module.weight + offset if offset else module.weight, epsilon)


def _mlp(module: Any, x: Tensor) -> Any:
    if not _can_skip(module.act_fn, SILUS):
        return type(module).forward(module, x)
    gate, up, down = module.gate_proj(x), module.up_proj(x), module.down_proj
    if _can_skip(down, (nn.Linear,)) and down.bias is None:
        return swiglu(gate, up, down.weight)
    return down(swiglu(gate, up, None))


def _delta_net(module: Any, norm: type, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A mask, boundaries or transformers' own cache is left to the module."""
    given = [value for value in kwargs.values() if not isinstance(value, Carry | int | None)]
    is_plain = _can_skip(module.conv1d, (nn.Conv1d,)) and _can_skip(module.norm, (norm,))
    if given or args or len(hidden_states) > 1 or not is_plain:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    return delta_net(module, hidden_states, kwargs.get("cache"))


def _lora(module: Any, x: Tensor) -> Any:
    """Adds the update in place. PEFT makes four arrays of the output's size, which fragment the heap."""
    base, up = module.base_layer, module.lora_B["default"]
    is_plain = module.active_adapters == ["default"] and not module.disable_adapters and not module.merged
    both_linear = _can_skip(base, (nn.Linear,)) and _can_skip(up, (nn.Linear,))
    if not (is_plain and both_linear and up.bias is None):
        return type(module).forward(module, x)
    low = module.lora_A["default"](module.lora_dropout["default"](x))
    output = matmul.linear(x.flatten(0, -2), base.weight, base.bias)
    output.addmm_(low.flatten(0, -2), up.weight.T, alpha=module.scaling["default"])
    return output.unflatten(0, x.shape[:-1])


def _can_skip(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether calling it would do only what its class does. Asked at each call: hooks may be added later."""
    hooks = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    replaced = "forward" in vars(module) and getattr(module.forward, "func", None) is not _linear
    return type(module) in kinds and not replaced and not any(getattr(module, name) for name in hooks)


class _ChildrenAsSteps(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True
