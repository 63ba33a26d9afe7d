"""From a `ModelSpec` to a `Model`: first its shapes, which are enough for planning, then its values."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from crosstune import UserError
from crosstune.backend import ModelSpec, Tensor, Vision
from crosstune_jax import freeze, lora, towers
from crosstune_jax.four_bit import Packed
from crosstune_jax.heads import HEADS
from crosstune_jax.models.architecture import describe
from crosstune_jax.models.blocks import named_blocks
from crosstune_jax.models.model import Model
from crosstune_jax.models.naming import naming_of
from crosstune_jax.sharding import AXES, make_mesh, weight_sharding
from crosstune_jax.tensors import fetch, to_devices
from crosstune_jax.weight import weights


def load_model(name_or_folder: str | Path, **overrides: Any) -> Model:
    """A Hugging Face model as a Flax NNX module, in fp32 on one device. Keywords change its config.

    It is a classifier if it was saved as one or if the family is an encoder, and otherwise a language model.
    """
    from transformers import AutoConfig

    source = str(name_or_folder)
    try:
        config = AutoConfig.from_pretrained(source, **overrides)
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read the config of {source}: {error}") from error
    specs = (ModelSpec(config=config, head=name, source=source) for name in HEADS)
    spec = next(each for each in specs if each.head.fits(config.architectures))
    if spec.head.predicts_tokens and not describe(config).causal:
        spec = attrs.evolve(spec, head="classes")
    model = outline(spec)
    place(model, make_mesh(dict.fromkeys(AXES, 1), jax.local_devices()[:1]), jnp.float32)
    return fill(model, spec)


def outline(spec: ModelSpec, vision: Vision | None = None, *, look_at_weights: bool = True) -> Model:
    """The model and its adapter with shapes for weights. Whatever can't be run is refused here."""
    model = _outline(spec, vision, {}, look_at_weights=look_at_weights)
    frozen = freeze.frozen_tensors(model, spec)
    if marks := freeze.layer_marks(model, frozen):
        model = _outline(spec, vision, marks, look_at_weights=look_at_weights)
    model.origin.frozen_weights = tuple(
        name for name, w in weights(model).items() if any(each in frozen for _, each in w.label.tensors())
    )
    return model


def _outline(
    spec: ModelSpec, vision: Vision | None, marks: Mapping[str, Hashable], *, look_at_weights: bool
) -> Model:
    # A class for text alone may read an image-and-text checkpoint, and its modules have other names.
    is_text_only = (spec.architecture or "").endswith("ForCausalLM")
    model = Model(describe(spec.config.get_text_config() if is_text_only else spec.config), HEADS[spec.head])
    model.origin.name_or_path = spec.source or getattr(spec.native, "name_or_path", "")
    if isinstance(spec.native, Model) and spec.native.origin.adapter is not None:
        raise UserError(
            "This model already has an adapter. Give the folder that `save_pretrained` writes as `model`."
        )
    if isinstance(spec.native, Model):
        model.origin.naming, model.origin.stored = spec.native.origin.naming, spec.native.origin.stored
    elif look_at_weights:
        model.origin.naming = naming_of(model.architecture, spec.stored)
        model.origin.stored = spec.stored if model.architecture.is_wrapped else {}
    else:
        model.origin.naming = naming_of(model.architecture, ())
    towers.attach(model, spec, vision, look_at_weights=look_at_weights)
    for owner in _with_layers(model):
        owner.layers.divide(marks.get)
    if spec.lora is not None:
        shapes, prefix = _shapes(model), model.architecture.prefix
        if isinstance(spec.native, Model):
            stored: Callable[[str], Any] = _shapes(spec.native).get
        elif look_at_weights:
            stored = lambda name: spec.stored.shapes.get(spec.stored_name(name, prefix) or "")  # noqa: E731
        else:
            stored = shapes.get
        # A grown embedding is not among these: its new rows are trained as token rows.
        missing = [name for name in shapes if spec.may_be_new(name, prefix) and stored(name) != shapes[name]]
        lora.attach(model, spec, missing)
    return model


def place(model: Model, mesh: Mesh, frozen_dtype: Any, *, trains: bool = True) -> None:
    """Give each weight of an outline its sharding and its dtype, which is fp32 if it is trained."""
    # So is a frozen part that is saved again, which must come out as it went in.
    trained = {name for name, weight in model.saved().items() if trains and not weight.label.is_buffer}
    for name, weight in weights(model).items():
        shape = weight.get_value().shape
        dtype = jnp.float32 if name in trained or weight.label.always_fp32 else frozen_dtype
        weight.set_value(
            jax.ShapeDtypeStruct(shape, dtype, sharding=weight_sharding(mesh, weight.label, shape))
        )


def fill(model: Model, spec: ModelSpec) -> Model:
    """Read the starting values of a placed outline straight into their shards."""
    shapes, prefix = _shapes(model), model.architecture.prefix
    own = weights(spec.native).values() if isinstance(spec.native, Model) else ()
    held = {name: (weight, index) for weight in own for index, name in weight.label.tensors()}

    parts = model.architecture.parts
    stored = model.origin.naming.loaded(model.origin.stored if held else spec.stored)
    values = {name: w.get_value() for w in weights(model).values() for _, name in w.label.tensors()}
    packed = {name: value for name, value in values.items() if isinstance(value, Packed)}
    of_images = _shapes(model.image_encoder) if model.image_encoder else {}

    def plain(name: str) -> Tensor:
        if model.config.tie_word_embeddings and name == f"{parts.get('lm_head')}.weight":
            name = f"{parts['embed_tokens']}.weight"  # The adapter has parted the two, which start alike.
        if name in stored and (not held or (name not in held and name in of_images)):
            return spec.fitted(name, shapes[name], stored[name], prefix)
        if not held:
            return spec.tensor(name, shapes[name], prefix)
        old = fetch(held[name][0].get_value(), held[name][1]) if name in held else None
        return spec.fitted(name, shapes[name], old, prefix)

    def base(name: str) -> Tensor:
        """As the model holds it."""
        return packed[name].rounded(plain(name)) if name in packed else plain(name)

    def adapter(name: str) -> Tensor:
        return lora.starting_value(model, spec, name, shapes[name], base)

    for weight in weights(model).values():
        label, like = weight.label, weight.get_value()
        read = adapter if label.in_adapter else plain
        weight.set_value(
            like.filled(label, read) if isinstance(like, Packed) else to_devices(label, like, read)
        )
    return model


def move_into(native: Model, loaded: Model) -> Model:
    """Make the user's own module the one that trains, keeping whatever they have wrapped its blocks in."""
    for own, new in zip(_with_layers(native), _with_layers(loaded), strict=False):
        if own.layers.patterns != new.layers.patterns:
            if not _module_types(own.layers) <= _module_types(new.layers):
                raise UserError(
                    "`freeze` divides this model's layers into other runs, which would lose the modules that "
                    "you have put in them. Give `model` by name, and add those in `adapt_model`."
                )
            own.layers = new.layers
    blocks = {block.name: block for block in named_blocks(loaded)}
    for block in named_blocks(native):
        if block.name in blocks:
            _renew(block, blocks[block.name])
    _renew(native, loaded)
    return native


def _renew(own: nnx.Module, new: nnx.Module) -> None:
    """Take the attributes of `new`, but for the parts that both have, whose blocks are renewed in place."""
    for name, value in vars(new).items():
        part = vars(own).get(name)
        stays = isinstance(part, nnx.Module) and value is not None and not isinstance(part, nnx.List)
        if not name.startswith("_") and not stays:
            setattr(own, name, nnx.data(value) if isinstance(value, nnx.Module | nnx.Variable) else value)


def _with_layers(model: Model) -> list[Any]:
    return [model, model.image_encoder.tower] if model.image_encoder else [model]


def _module_types(module: nnx.Module) -> set[type]:
    return {type(node) for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)}


def _shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: w.tensor_shape for w in weights(model).values() for _, name in w.label.tensors()}
