"""Tiny image-and-text models, and images that are only pixels, so that no processor is needed."""

from copy import deepcopy
from types import SimpleNamespace

import attrs
import numpy as np
from transformers import AutoConfig

from crosstune.backend import Image, PlacedImage, Sample, Vision
from crosstune.backend.vision import KeptFeatures
from crosstune_jax.backend import JaxBackend
from tests.jax_backend import cases

TOKEN = 2
SIGLIP = cases.TOWER | {"num_hidden_layers": 2, "patch_size": 2, "image_size": 13}
QWEN = cases.QWEN_TOWER | {"depth": 2, "patch_size": 2, "num_position_embeddings": 9}
SECTIONS = {
    "rope_type": "default",
    "rope_theta": 20.0,
    "partial_rotary_factor": 1.0,
    "mrope_section": [2, 1, 1],
}
CONFIGS = {
    "idefics3": cases.wrapped(cases.FAMILIES["llama"], vision_config=SIGLIP, scale_factor=2),
    "gemma3": cases.wrapped(cases.FAMILIES["gemma3_text"], vision_config=SIGLIP, mm_tokens_per_image=9),
    "qwen3_5_moe": cases.wrapped(
        cases.TEXTS["qwen3_5_moe_text"] | {"rope_parameters": SECTIONS}, vision_config=QWEN
    ),
}
CONFIGS["smolvlm"] = CONFIGS["idefics3"]


def config_of(family):
    token = "image_token_index" if family == "gemma3" else "image_token_id"
    return AutoConfig.for_model(family, **deepcopy(CONFIGS[family]), **{token: TOKEN})


def image_of(family, number):
    """Its `source` is its pixels. Its size grows with `number`, where the family allows."""
    rng, grid = np.random.default_rng(number), None
    if family == "gemma3":
        tokens, pixels = 9, {"pixel_values": rng.standard_normal((1, 3, 13, 13), np.float32)}
    elif family == "qwen3_5_moe":
        grid, tokens = (3, 6 * number - 4), 18 * number - 12
        values = rng.standard_normal((4 * tokens, 24), np.float32)
        pixels = {"pixel_values": values, "image_grid_thw": np.array([[1, 2 * grid[0], 2 * grid[1]]])}
    else:
        mask = np.ones((1, number, 13, 13), bool)
        mask[0, 0, 7:] = mask[0, 0, :, 9:] = False
        values = rng.standard_normal((1, number, 3, 13, 13), np.float32)
        tokens, pixels = 9 * number, {"pixel_values": values, "pixel_attention_mask": mask}
    return Image(source=pixels, key=-number, size=(0, 0), token_id=TOKEN, tokens=tokens, grid=grid)


def sample_of(*parts):
    """From images and lists of ids."""
    ids, placed = [], []
    for part in parts:
        if isinstance(part, Image):
            placed.append(PlacedImage(part, len(ids), len(ids) + part.tokens))
        ids += [TOKEN] * part.tokens if isinstance(part, Image) else [3 if i == TOKEN else i for i in part]
    (sequence,) = cases.sample(ids).sequences
    sequence.labels[sequence.input_ids == TOKEN] = -100
    return Sample((attrs.evolve(sequence, images=tuple(placed)),))


def samples_of(family):
    """Two that share an image, one with two of them, one of which spans two blocks of attention, and text."""
    one, two = image_of(family, 1), image_of(family, 3)
    a, b, c, d, e = cases.random_ids(59, 7, 9, 4, 12)
    return [sample_of(a, one, b), sample_of(a, one, c), sample_of(d, two, b, one, c), sample_of(e)]


def vision_of(*, freeze_tower=False, freeze_projector=False):
    """Its processor lists in `asked` the key of each image that it decodes."""

    def pixels(images):
        processor.asked.append(images[0].key)
        return images[0].source

    processor = SimpleNamespace(pixels=pixels, asked=[])
    return Vision(
        processor=processor,
        freeze_tower=freeze_tower,
        freeze_projector=freeze_projector,
        kept=KeptFeatures(2**20),
    )


def engine_of(spec, vision, *arguments, **options):
    task, backend = attrs.evolve(cases.make_task(spec, *arguments, **options), vision=vision), JaxBackend()
    return backend.load(task, backend.connect(task.options))
