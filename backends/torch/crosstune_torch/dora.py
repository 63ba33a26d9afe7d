"""PEFT's DoRA layer, without the two matrices of the weight's size or more that it makes at each call."""

from typing import Any

import torch
from peft.tuners.lora.dora import DoraLinearLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class Dora(DoraLinearLayer):  # type: ignore[misc]
    def forward(
        self,
        x: Tensor,
        *,
        lora_A: Any,
        lora_B: Any,
        scaling: float,
        base_layer: Any,
        base_result: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """What is added to the base layer's output. After dropout, there is no `base_result` for this `x`."""
        matrix = matrix_of(base_layer)
        gain = self.weight.float() / _norms(matrix, lora_A.weight, lora_B.weight, scaling)
        if base_result is None:
            base_result = nn.functional.linear(x.to(matrix.dtype), matrix)
        elif base_layer.bias is not None:
            base_result = base_result - base_layer.bias.to(base_result.dtype)
        update = lora_B(lora_A(x))
        return (gain - 1).to(update.dtype) * base_result + (scaling * gain).to(update.dtype) * update  # type: ignore[no-any-return]


def matrix_of(layer: nn.Module) -> Tensor:
    """[outputs, inputs]"""
    weight: Any = layer.weight
    if hasattr(weight, "quant_state"):  # PEFT's function would assign the weight, which a shard can't allow.
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state)
    matrix: Tensor = dequantize_module_weight(layer)
    return matrix.T if isinstance(layer, Conv1D) else matrix


@torch.no_grad()
def _norms(matrix: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of the rows of `matrix + scale * b @ a`, by expanding the square. They take no gradient."""
    with torch.autocast(matrix.device.type, enabled=False):
        cross, a, b = (matrix @ a.to(matrix.dtype).T).float(), a.float(), scale * b.float()
        own = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
        return (own.square() + ((2 * cross + b @ (a @ a.T)) * b).sum(1)).sqrt()  # type: ignore[no-any-return]
