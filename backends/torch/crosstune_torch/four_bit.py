"""bitsandbytes' 4-bit layers, checked, and in a form that FSDP2 can divide. This imports bitsandbytes."""

import copy
import logging
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn.modules import Linear4bit, Params4bit
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

logger = logging.getLogger("crosstune.torch")


def warn_of_misread_widths(model: nn.Module) -> None:
    """With AVX-512, bitsandbytes 0.50 takes the wrong scales for some rows that aren't whole blocks of 64."""
    widths = {each.in_features for each in model.modules() if isinstance(each, Linear4bit)}
    for width in sorted(widths):
        # Each block is one number throughout, which 4 bits hold exactly.
        matrix = (torch.arange(64 * width) // 64 + 1.0).view(64, width)
        if not dequantize_4bit(*quantize_4bit(matrix, blocksize=64, quant_type="nf4")).allclose(matrix):
            logger.warning(
                "On this CPU, bitsandbytes unpacks 4-bit layers with %d inputs wrongly, so the adapter would "
                "learn beside a distorted model. Use a GPU or `--backend jax`, or remove `load_in_4bit`.",
                width,
            )
            return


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
