"""Between a model's tensors in memory and the names and layouts that `save_pretrained` writes.

For most models they are the same. For some, transformers renames or fuses tensors as it loads them.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from crosstune import UserError
from crosstune.backend import SHARED_FAMILIES, unread
from crosstune_torch.tensors import own_part, to_numpy, whole


@attrs.frozen(eq=False)
class Naming:
    model: Any = None
    """Whose conversions apply. None for an adapter, whose tensors are stored as they are."""

    def stored(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Any]]:
        """As numpy, one layer at a time at most, so that a sharded model is never whole on a device."""
        for names in self._groups(tensors):
            for name, tensor in self._convert({name: whole(tensors[name]) for name in names}).items():
                yield name, to_numpy(tensor)

    def parts(self, tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
        """For each of a model's tensors, the names of the stored ones that hold it."""
        found: dict[str, list[str]] = {}
        for names in self._groups(tensors):
            shapes = {name: torch.empty(tensors[name].shape, device="meta") for name in names}
            others = {id(tensor): name for name, tensor in self._convert(shapes).items()}
            found |= {name: [others.pop(id(each))] for name, each in shapes.items() if id(each) in others}
            for name in (name for name in names if name not in found):
                try:
                    found[name] = list(self._convert({name: shapes[name]}))
                except ValueError:  # It is converted only together with another.
                    found[name] = list(others.values())
        return found

    def loaded(
        self, like: Mapping[str, Tensor], stored: Mapping[str, Any], suffix: str = ""
    ) -> Iterator[tuple[str, Tensor]]:
        """The inverse of `stored`, for tensors shaped as `like`. They are sharded like them, or whole."""
        for names in self._groups(like):
            shapes = {name: torch.empty(like[name].shape, device="meta") for name in names}
            renamed = {id(tensor): name for name, tensor in self._convert(shapes).items()}
            for name in names:
                if id(shapes[name]) in renamed:
                    yield name, _read(stored, renamed[id(shapes[name])] + suffix, like[name])
            if converted := {name: like[name] for name in names if id(shapes[name]) not in renamed}:
                yield from self._reassembled(converted, stored, suffix)

    def converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """What one tensor is stored as. If only its name changes, that is the tensor itself."""
        return self._convert({name: tensor})

    def _reassembled(
        self, like: Mapping[str, Tensor], stored: Mapping[str, Any], suffix: str
    ) -> Iterator[tuple[str, Tensor]]:
        """Converting the elements' indices shows where each stored element belongs."""
        sizes = [tensor.numel() for tensor in like.values()]

        def parts(flat: Tensor) -> dict[str, Tensor]:
            return {
                name: part.view(like[name].shape) for name, part in zip(like, flat.split(sizes), strict=True)
            }

        flat = torch.empty(sum(sizes))
        for name, places in self._convert(parts(torch.arange(sum(sizes)))).items():
            flat[places] = _read(stored, name + suffix, places).float()
        yield from parts(flat).items()

    def _groups(self, tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
        if not self._converts:
            return ([name] for name in tensors)
        return (
            list(names) for _, names in groupby(tensors, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name))
        )

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self.model, tensors) if self._converts else tensors

    @property
    def _converts(self) -> bool:
        # These keep today's names even if they were loaded from older ones, so that jax can read them.
        return self.model is not None and self.model.config.model_type not in SHARED_FAMILIES


def _read(stored: Mapping[str, Any], name: str, like: Tensor) -> Tensor:
    tensor, shape = unread(stored).get(name), tuple(like.shape)
    if tensor is None or tensor.shape != shape:
        raise UserError(f"The checkpoint has no {name} of shape {shape}, so it is of another model.")
    return own_part(tensor, like)
