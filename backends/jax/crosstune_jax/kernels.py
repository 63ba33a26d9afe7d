"""Chooses the attention kernel."""

from typing import Any

from crosstune import Registry, UserError
from crosstune_jax.attention import Kernel
from crosstune_jax.models.architecture import Architecture


def choose_kernel(name: str, architecture: Architecture, platform: str, dtype: Any, *, check: bool) -> Kernel:
    kernel: Kernel = Registry.create(
        "attention", "blockwise" if name == "auto" else name, architecture, backend="jax"
    )
    if reason := kernel.why_not(platform):
        raise UserError(f"`attention: {name}` can't be used: {reason}. Use `attention: auto`.")
    return kernel
