"""Gives the outline of a model its tower and projector, if a run needs them, and says which are frozen."""

from crosstune import UserError
from crosstune.backend import ADAPTER_PREFIX, ModelSpec, Vision
from crosstune_jax.models.model import Model
from crosstune_jax.models.vision.encoder import ImageEncoder
from crosstune_jax.weight import weights

OTHER_BACKEND = "Use `--backend torch`"


def attach(model: Model, spec: ModelSpec, vision: Vision | None, *, look_at_weights: bool) -> None:
    """Without `vision`, they are loaded only so as to keep what an earlier run trained in them."""
    origin, is_held = model.origin, isinstance(spec.native, Model) and spec.native.image_encoder is not None
    if vision is None and not is_held and not (spec.lora and (spec.lora.stored or spec.lora.resumed)):
        return
    try:
        encoder = _build(model, spec)
    except UserError as error:
        origin.why_no_images = str(error).rstrip(".").replace("The", "the", 1)
        return
    if vision is None and not is_held and not _adapter_reaches(spec, encoder):
        return
    if look_at_weights and not is_held:
        naming = origin.naming.with_modules([encoder.tower.name, encoder.projector.name], origin.stored)
        stored = naming.loaded(origin.stored)
        names = (name for weight in weights(encoder).values() for _, name in weight.label.tensors())
        if missing := next((name for name in names if name not in stored), None):
            origin.why_no_images = f"its weights lack {missing}. Use a checkpoint that has its tower"
            return
        origin.naming = naming
    model.image_encoder = encoder
    if vision is not None:
        origin.why_no_images = None
    if vision is None or vision.freeze_tower:
        origin.frozen += encoder.tower_modules
    if vision is None or vision.freeze_projector:
        origin.frozen += (encoder.projector.name,)


def _build(model: Model, spec: ModelSpec) -> ImageEncoder:
    a = model.architecture
    if a.image_encoder is None:
        raise UserError(f"the jax backend has no tower for {a.config.model_type}. {OTHER_BACKEND}")
    if spec.from_scratch:
        raise UserError(f"the jax backend can't start a tower from scratch. {OTHER_BACKEND}")
    encoder: ImageEncoder = a.image_encoder.build(a.config)
    return encoder


def _adapter_reaches(spec: ModelSpec, encoder: ImageEncoder) -> bool:
    assert spec.lora is not None
    inside = tuple(f"{ADAPTER_PREFIX}{module}." for module in encoder.modules)
    return any(name.startswith(inside) for name in spec.lora.stored or spec.lora.resumed or ())
