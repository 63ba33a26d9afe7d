"""The whole model: embeddings, the layers under `scan`, and a head. R rows of T tokens run at once."""

import itertools
import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from crosstune.backend import ADAPTER_PREFIX, Adapter, ImageTokens, Tensor, write_weights
from crosstune_jax.attention.blockwise import Blockwise
from crosstune_jax.attention.kernel import Kernel, soft_cap
from crosstune_jax.mode import Mode
from crosstune_jax.models.architecture import Architecture
from crosstune_jax.models.blocks import Embedding, Linear, Norm, through
from crosstune_jax.models.context import Context, FlatBatch, roots
from crosstune_jax.models.experts import Routing
from crosstune_jax.models.naming import Naming
from crosstune_jax.models.runs import Layers
from crosstune_jax.models.vision.encoder import ImageEncoder
from crosstune_jax.tensors import to_host
from crosstune_jax.weight import Weight, bind, weights


class Tokens(NamedTuple):
    """The fields of a `Batch` that the body reads, each [R, T]."""

    input_ids: Array
    position_ids: Array
    ends: Array
    token_type_ids: Array | None = None
    images: ImageTokens | None = None
    features: Array | None = None
    """[R, T, width] What the tokens of images have in place of an embedding."""


@attrs.define(eq=False)
class Origin:
    """Hashed by identity, so that jit accepts the module that holds it."""

    name_or_path: str = ""
    adapter: Adapter | None = None
    naming: Naming = attrs.Factory(Naming)
    stored: Mapping[str, Tensor] = attrs.Factory(dict)
    """The checkpoint's tensors, which are read on demand, if it has parts that the model doesn't hold."""
    frozen: tuple[str, ...] = ()
    """Modules of the tower and the projector that are loaded, and in which nothing trains."""
    frozen_weights: tuple[str, ...] = ()
    """The other weights that are saved and don't train: those of `freeze`."""
    why_no_images: str | None = "the model was loaded for text alone"


class HeadLayers(Protocol):
    """What a model needs of its head. See `crosstune_jax.heads`."""

    def layers(self, architecture: Architecture) -> Mapping[str, Linear]:
        """Its layers, which become attributes of the model under these names."""

    def of_sequences(self, model: "Model", hidden: Array, ids: Array, mode: Mode) -> Array:
        """Logits as transformers gives them, from hidden states [R, T, width] with a sequence in each row."""


class Model(nnx.Module):
    """A body and a head. A part that the family or the head doesn't have is None."""

    lm_head: Linear | None
    pooler: Linear | None
    classifier: Linear | None

    def __init__(self, architecture: Architecture, head: HeadLayers) -> None:
        a, config, names = architecture, architecture.text, architecture.parts

        def embedding(part: str, key: str, padding_id: int | None = None) -> Embedding | None:
            return (
                Embedding(names[part], getattr(config, key), a.width, padding_id) if part in names else None
            )

        def norm(part: str) -> Norm | None:
            return Norm(names[part], a.width, a) if part in names else None

        self.architecture, self.head, self.origin = a, head, Origin()
        self.kernel: Kernel = Blockwise(a)
        self.embed_tokens = Embedding(
            names["embed_tokens"], config.vocab_size, a.width, a.padding_id, a.embedding_scale
        )
        padding = a.padding_id if a.positions_skip_padding else None
        self.embed_positions = embedding("embed_positions", "max_position_embeddings", padding)
        self.embed_types = embedding("embed_types", "type_vocab_size")
        self.embed_norm = norm("embed_norm")
        self.layer_inputs = None if a.layer_inputs is None else a.layer_inputs.build(a)
        self.layers = Layers(a)
        self.norm = norm("norm")
        # A user's module may be trained with another head, whose None then takes the place of the old part.
        absent = dict.fromkeys(("lm_head", "pooler", "classifier"))
        for part, layer in {**absent, **head.layers(a)}.items():
            setattr(self, part, nnx.data(layer))
        if self.lm_head is not None and a.config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        self.image_encoder: ImageEncoder | None = nnx.data(None)
        self.copies: nnx.List[Weight] = nnx.List()
        """An adapter's trained copies of whole weights. The originals stay, for the reference model."""

    @property
    def config(self) -> Any:
        return self.architecture.config

    @property
    def name_or_path(self) -> str:
        return self.origin.name_or_path

    def __call__(self, input_ids: Any, token_type_ids: Any = None) -> Array:
        """Unpadded sequences [..., T] -> logits [..., T, vocabulary], or [..., classes]. No dropout."""
        *rows, length = np.shape(input_ids)
        extra = -length % self.kernel.multiple

        def padded(array: Any) -> Array:
            return jnp.pad(jnp.asarray(array).reshape(-1, length), ((0, 0), (0, extra)))

        ids, place = padded(input_ids), jnp.arange(length + extra)
        positions, ends = jnp.where(place < length, place, 0), jnp.maximum(place + 1, length)
        types = None if token_type_ids is None else padded(token_type_ids)
        tokens = Tokens(ids, jnp.broadcast_to(positions, ids.shape), jnp.broadcast_to(ends, ids.shape), types)
        model, mode = self.with_copies(), Mode()
        with jax.default_matmul_precision("highest"):
            hidden = model.body(tokens, mode)[:, :length]
            logits = self.head.of_sequences(model, hidden, ids[:, :length], mode)
        return logits.reshape(*rows, *logits.shape[1:])

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a folder that transformers loads; with an adapter, one that PEFT loads."""
        folder, adapter = Path(folder), self.origin.adapter
        folder.mkdir(parents=True, exist_ok=True)
        trained, naming, stored = self.trained(), self.origin.naming, self.origin.stored
        tensors = [self.tensors()]
        if adapter is None:
            tensors.append((name, stored[name]) for name in stored if naming.is_beside_text(name))
        if adapter is not None and adapter.modules.tied and adapter.modules.embedding in adapter.saved:
            # PEFT looks for a tied matrix that it trains whole under both of its names.
            tied = trained[f"{ADAPTER_PREFIX}{adapter.modules.embedding}.weight"]
            twin = f"{ADAPTER_PREFIX}{adapter.modules.output_layer}.weight"
            tensors.append(to_host(attrs.evolve(tied.label, name=twin), tied.get_value()))
        write_weights(folder, itertools.chain(*tensors), "model" if adapter is None else "adapter_model")
        if adapter is None:
            config = deepcopy(self.config)
            vars(config).pop("quantization_config", None)  # The weights were dequantised as they were read.
            config.save_pretrained(folder)
        else:
            fields = {
                "peft_type": "LORA",
                "base_model_name_or_path": self.name_or_path,
                **adapter.peft_fields(),
            }
            (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2), encoding="utf-8")

    def saved(self) -> dict[str, Weight]:
        """The adapter's weights if there is one, and otherwise all."""
        adapted = self.origin.adapter is not None
        return {name: w for name, w in weights(self).items() if w.label.in_adapter == adapted}

    def trained(self) -> dict[str, Weight]:
        saved, frozen = self.saved().items(), self.origin.frozen
        free = ((name, w) for name, w in saved if name not in self.origin.frozen_weights)
        return {name: w for name, w in free if not w.label.is_buffer and not w.label.is_in(frozen)}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Of the saved weights, under the names and in the layouts of the checkpoint."""
        for weight in self.saved().values():
            yield from self.origin.naming.stored(to_host(weight.label, weight.get_value()))

    def with_copies(self) -> "Model":
        """This model with the adapter's trained copies in place of their originals."""
        originals, values = weights(self), {}
        for copy in self.copies:
            assert copy.label.replaces is not None
            original, value = originals[copy.label.replaces], copy.get_value()
            if (own := copy.label.stack) and (whole := original.label.stack) and own != whole:
                places = np.unravel_index([whole.layers.index(layer) for layer in own.layers], whole.shape)
                value = original[...].astype(value.dtype).at[places].set(value)
            values[copy.label.replaces] = value
        return bind(self, values) if values else self

    def body(self, tokens: Tokens, mode: Mode) -> Array:
        """The last hidden states [R, T, width]."""
        context = FlatBatch.of(
            self.architecture, self.kernel, tokens.position_ids, tokens.ends, tokens.images
        )
        return through(self.norm, self.run_layers(tokens, context, mode), mode)

    def routed_body(self, tokens: Tokens, token_counts: Array, mode: Mode) -> tuple[Array, Routing]:
        """`body` for a model with experts, and what its routers did. `token_counts` is [R, T]."""
        a, experts = self.architecture, self.layers.experts()
        context = FlatBatch.of(a, self.kernel, tokens.position_ids, tokens.ends, tokens.images)
        context.token_counts, count = token_counts, max(experts.values())
        context.carried["routing"] = Routing(jnp.zeros((a.depth, count)), jnp.zeros(count))
        hidden = through(self.norm, self.run_layers(tokens, context, mode), mode)
        chosen, probabilities = context.carried["routing"]
        return hidden, Routing(chosen[np.array(list(experts))], probabilities)

    def run_layers(self, tokens: Tokens, context: Context, mode: Mode) -> Array:
        """The last layer's output [R, T, width]. What the layers leave behind is in `context.carried`."""
        a = self.architecture
        if a.placeholder_ids:
            is_placeholder = jnp.isin(tokens.input_ids, jnp.array(a.placeholder_ids))
            tokens = tokens._replace(input_ids=jnp.where(is_placeholder, a.padding_id or 0, tokens.input_ids))
        x = self.embed(tokens, mode)
        if self.layer_inputs is not None:
            context.layer_inputs = self.layer_inputs(tokens.input_ids, x, mode)
        return self.layers(x, context, mode)

    def embed(self, tokens: Tokens, mode: Mode) -> Array:
        a, (ids, positions, _, types, images, features) = self.architecture, tokens
        x = self.embed_tokens(ids, mode)
        if images is not None and features is not None:
            x = jnp.where(images.rows[..., None] >= 0, features, x)
        if self.embed_types is not None:
            x += self.embed_types(jnp.zeros_like(ids) if types is None else types, mode)
        elif a.types_are_tokens and types is not None:
            x += self.embed_tokens(types, mode)
        if a.positions_skip_padding:
            is_text = ids != (a.padding_id or 0)
            counts = is_text.astype(jnp.int32)
            before = jnp.cumsum(counts, axis=1) - counts
            earlier = before - jnp.take_along_axis(before, roots(positions), axis=1)
            positions = jnp.where(is_text, earlier + 1, 0) + (a.padding_id or 0)
        if self.embed_positions is not None:
            x += self.embed_positions(positions, mode)
        return mode.dropout(through(self.embed_norm, x, mode), a.dropouts.embedding)

    def logits(self, hidden: Array, mode: Mode) -> Array:
        """[R, C, width] -> fp32 [R, C, vocabulary]"""
        return soft_cap(through(self.lm_head, hidden, mode).astype(jnp.float32), self.architecture.logit_cap)
