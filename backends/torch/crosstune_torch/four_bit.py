"""bitsandbytes' 4-bit layers in a form that FSDP2 can divide. Importing this needs bitsandbytes."""

import copy
from typing import Any

import torch
from bitsandbytes.nn.modules import Linear4bit, Params4bit
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class ShardedLinear4bit(Linear4bit):
    """FSDP2 gathers only plain float parameters, so the bytes of codes and scales are held as two of those.

    They have the dtype of the arithmetic, and so are copied and never cast.
    """

    codes: nn.Parameter
    scales: nn.Parameter
    quant_state: Any
    """Its `absmax` has a shape and no values."""

    @property
    def weight(self) -> Params4bit:  # type: ignore[override]
        """A view of the gathered parameters. It is empty while they are sharded."""
        if isinstance(self.codes, DTensor):
            return Params4bit(bnb_quantized=True)
        state = copy.copy(self.quant_state)
        state.absmax = self.scales.detach().view(state.absmax.dtype)[: len(state.absmax)]
        codes = self.codes.detach().view(torch.uint8)[: (state.shape.numel() + 1) // 2, None]
        return Params4bit(codes, quant_state=state, quant_type=state.quant_type, bnb_quantized=True)

    def __setattr__(self, name: str, value: Any) -> None:
        # On a CPU, PEFT assigns the weight back to its layer after dequantising it for DoRA.
        if name != "weight" or value.data_ptr() != self.codes.data_ptr():
            super().__setattr__(name, value)


def make_shardable(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Change each 4-bit layer in place, since an adapter's layer may hold it."""
    layers: list[Any] = [each for each in module.modules() if type(each) is Linear4bit]
    for layer in layers:
        weight, state = layer.weight, layer.weight.quant_state
        del layer.weight
        layer.codes, layer.scales = _as_floats(weight.data, dtype), _as_floats(state.absmax, dtype)
        state.to(device)
        state.absmax = state.absmax.to("meta")
        layer.quant_state, layer.__class__ = state, ShardedLinear4bit


def _as_floats(tensor: Tensor, dtype: torch.dtype) -> nn.Parameter:
    raw = tensor.flatten().view(torch.uint8)
    return nn.Parameter(nn.functional.pad(raw, (0, -len(raw) % 4)).view(dtype), requires_grad=False)
