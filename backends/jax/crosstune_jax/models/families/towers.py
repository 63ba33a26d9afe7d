"""The towers and projectors of image-and-text families, each from the config of the whole checkpoint."""

import math
from typing import Any

from crosstune_jax.models.architecture import refuse, refuse_if_set
from crosstune_jax.models.blocks import Linear, Norm
from crosstune_jax.models.rope import Rope
from crosstune_jax.models.vision import patches
from crosstune_jax.models.vision.encoder import ImageEncoder
from crosstune_jax.models.vision.projectors import Merger, PixelShuffle, Pooling
from crosstune_jax.models.vision.tower import Tower, tower_architecture
from crosstune_jax.weight import Label, declare

SIGLIP_LAYER = {
    "attention_norm": "layer_norm1",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "attention_out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
QWEN_LAYER = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "attention_out": "attn.proj",
    "mlp_norm": "norm2",
    "up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}


def idefics3(config: Any) -> ImageEncoder:
    tower, width = _siglip("model.vision_model", config.vision_config), config.text_config.hidden_size
    projector = PixelShuffle("model.connector", tower.architecture, width, config.scale_factor)
    return ImageEncoder(config, patches.idefics3_tiles, tower, projector)


def gemma3(config: Any) -> ImageEncoder:
    own, width = config.vision_config, config.text_config.hidden_size
    side, left_over = divmod(own.image_size // own.patch_size, math.isqrt(config.mm_tokens_per_image))
    if own.model_type != "siglip_vision_model":
        refuse(f"the tower {own.model_type!r}")
    if left_over:
        refuse(f"`mm_tokens_per_image: {config.mm_tokens_per_image}`, which doesn't divide the patches")
    tower = _siglip("model.vision_tower", own)
    if getattr(own, "vision_use_head", True):
        tower.idle.extend(_pooling_head(tower))
    projector = Pooling("model.multi_modal_projector", tower.architecture, width, side)
    return ImageEncoder(config, patches.siglip_tiles, tower, projector)


def qwen3_5(config: Any) -> ImageEncoder:
    own, name = config.vision_config, "model.visual"
    refuse_if_set(own, "head_dim")
    theta = (getattr(own, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
    half_head = own.hidden_size // own.num_heads // 2
    architecture = tower_architecture(
        own,
        heads=own.num_heads,
        depth=own.depth,
        rope=Rope(settings={"rope_type": "default", "rope_theta": theta}, head_size=half_head, longest=0),
        prefix=name,
        parts={"embed_patches": f"{name}.patch_embed.proj", "embed_positions": f"{name}.pos_embed"},
        layer_prefix=f"{name}.blocks",
        layer_parts=QWEN_LAYER,
    )
    patch = own.in_channels, own.temporal_patch_size, own.patch_size, own.patch_size
    return ImageEncoder(
        config,
        patches.qwen_image,
        Tower(architecture, patch, own.num_position_embeddings),
        Merger(f"{name}.merger", architecture, own.out_hidden_size, own.spatial_merge_size),
        tower_modules=[f"{name}.{child}" for child in ("blocks", "patch_embed", "pos_embed")],
        any_size=True,
    )


def _siglip(name: str, config: Any) -> Tower:
    architecture = tower_architecture(
        config,
        heads=config.num_attention_heads,
        depth=config.num_hidden_layers,
        rope=None,
        prefix=name,
        parts={
            "embed_patches": f"{name}.embeddings.patch_embedding",
            "embed_positions": f"{name}.embeddings.position_embedding",
            "norm": f"{name}.post_layernorm",
        },
        layer_prefix=f"{name}.encoder.layers",
        layer_parts=SIGLIP_LAYER,
    )
    size = config.patch_size
    return Tower(architecture, (config.num_channels, size, size), (config.image_size // size) ** 2)


def _pooling_head(tower: Tower) -> list[Any]:
    a, name, width = tower.architecture, f"{tower.name}.head", tower.architecture.width
    bare = {
        "probe": (1, 1, width),
        "attention.in_proj_weight": (3 * width, width),
        "attention.in_proj_bias": (3 * width,),
    }
    return [
        *(declare(Label(f"{name}.{part}", (None,) * len(shape)), shape) for part, shape in bare.items()),
        Linear(f"{name}.attention.out_proj", width, width, bias=True),
        Norm(f"{name}.layernorm", width, a),
        Linear(f"{name}.mlp.fc1", width, a.inner, bias=True),
        Linear(f"{name}.mlp.fc2", a.inner, width, bias=True),
    ]
