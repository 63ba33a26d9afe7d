"""Finds out at load how a model reads an image in a flat batch, by comparing with its own forward pass."""

import logging
from typing import get_args

import attrs
import numpy as np
import torch
from torch import Tensor

from crosstune import UserError
from crosstune.backend import Image, PlacedImage, Sample
from crosstune_torch.checks import attempt, autocast_of, is_half, require_close, sample_of
from crosstune_torch.heads import Head
from crosstune_torch.images import Tower, WholeImages
from crosstune_torch.probe import batch_of, leaving_no_trace, logits_of, ordinary_ids

logger = logging.getLogger("crosstune.torch")

EXACT = 1e-6
"""No other way of attending could come closer than this."""


def probe_images(head: Head, tower: Tower, *, trees: bool) -> str | None:
    """Set how the tower's images are attended to. Return why the model can't take any, if so."""
    model, vision = head.body.model, tower.vision
    with leaving_no_trace(model, model.device), torch.no_grad(), autocast_of(model):
        try:
            tower.vision, image, ids = vision.for_probe()
            samples = _samples(head, image, ids)
            own_ids = torch.from_numpy(samples[1].sequences[0].input_ids).long()[None].to(model.device)
            expected = head.own_logits(own_ids, **tower.own_arguments([image], own_ids == image.token_id))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The processor and the model may each fail in any way.
            logger.debug("The probe failed.", exc_info=True)
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            return cause if isinstance(error, UserError) else f"transformers fails on one ({cause})"
        else:
            if head.body.kernel and (
                reason := attempt(lambda: _match(head, tower, samples, expected, trees))
            ):
                tower.is_flat = False
                logger.info(
                    "%s: %s, so samples with images run one at a time, which is slower.",
                    *(model.config.model_type, reason),
                )
        finally:
            tower.vision = vision
    return None


def _match(head: Head, tower: Tower, samples: list[Sample], expected: Tensor, trees: bool) -> None:
    """A wrong way of attending may pass a tolerance, so the closest one is taken."""
    batch, tried = batch_of(head.body, samples, share=trees), {}
    for way in get_args(WholeImages):
        tower.whole_images = way
        got = logits_of(head, batch)[-len(expected) :]
        tried[way] = float((got - expected).abs().max() / expected.abs().max()), got
        if tried[way][0] < EXACT:
            break
    tower.whole_images = min(tried, key=lambda way: tried[way][0])
    half = is_half(head.body.model)
    require_close(tried[tower.whole_images][1], expected, half, "it gives other results on packed images")


def _samples(head: Head, image: Image, ids: list[int]) -> list[Sample]:
    """A text, and then one that starts like it and goes on with the image."""
    text = ordinary_ids(head.body, 12)
    (sequence,) = sample_of([*text[:3], *ids, *text[-4:]]).sequences
    labels = np.where(sequence.labels == image.token_id, text[0], sequence.labels).astype(np.int32)
    placed = (PlacedImage(image, 3, 3 + len(ids)),)
    return [sample_of(text[:8]), Sample((attrs.evolve(sequence, labels=labels, images=placed),))]
