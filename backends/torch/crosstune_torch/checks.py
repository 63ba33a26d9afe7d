"""Compares a fast path with the plain one, and gives the reason if it can't be used."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosstune import UserError
from crosstune.backend import Sample, TokenSequence

logger = logging.getLogger("crosstune.torch")


class UnsupportedError(Exception):
    """A fast path would be wrong for this model. The message is the reason, worded for the user."""


def sample_of(ids: list[Any]) -> Sample:
    return Sample((TokenSequence(np.array(ids, np.int32), np.array([-100, *ids[1:]], np.int32)),))


def is_half(model: Any) -> bool:
    return any(parameter.dtype != torch.float32 for parameter in model.parameters())


def autocast_of(model: Any) -> torch.autocast:
    """For a probe: to the precision of the model's own half-precision weights, if it has any."""
    weights = list(model.parameters())
    dtype = torch.float16 if any(each.dtype == torch.float16 for each in weights) else torch.bfloat16
    return torch.autocast(weights[0].device.type, dtype, enabled=is_half(model))


def require_close(got: Tensor, expected: Tensor, half: bool, reason: str, floor: float = 0.0) -> None:
    """The error is a share of the largest expected value, or of `floor` if that is larger."""
    error = (got.float() - expected.float()).abs().max() / expected.float().abs().max().clamp(
        min=floor or 1e-12
    )
    if got.shape != expected.shape or not error <= (0.1 if half else 1e-3):  # NaN fails too.
        raise UnsupportedError(reason)


@contextmanager
def out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        says_so = "can't allocate memory" in text or "out of memory" in text
        if says_so or isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(text) from error
        raise


@contextmanager
def on_text_alone(model: Any) -> Iterator[None]:
    """For a first call of the model's own forward pass. If that fails, no path is left."""
    try:
        yield
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:
        if "can't allocate memory" in str(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"transformers can't run this {model.config.model_type} model on text alone "
            f"({type(error).__name__}: {cause}). Use a model that it can, or `--debug` to see where it fails."
        ) from error


def attempt(check: Callable[[], None]) -> str | None:
    """Why `check` failed, or None. A model that was not written for a flat batch may fail in any way."""
    try:
        check()
    except UnsupportedError as error:
        return str(error)
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:
        logger.debug("The probe failed.", exc_info=True)
        return f"its code doesn't take this path ({type(error).__name__})"
    return None
