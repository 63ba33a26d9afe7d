"""Folds a PEFT adapter into its base model's tensors, one tensor at a time."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from crosstune.backend.choice import installed_backends
from crosstune.backend.engine import Tensor
from crosstune.errors import UserError
from crosstune.models import initial
from crosstune.models.adapter import ROWS, Lora, holds_vocabulary
from crosstune.models.dora import MAGNITUDE, row_norms
from crosstune.models.heads import Head
from crosstune.models.names import with_unloaded_parts
from crosstune.models.spec import ModelSpec
from crosstune.models.targets import PREFIX
from crosstune.registry import Registry
from crosstune.storage.merge_experts import expert_updates, is_stacked

logger = logging.getLogger(__name__)

_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings")
_OUTPUT_LAYERS = ("lm_head", "embed_out")


@attrs.frozen
class _Change:
    """The names, in the adapter, of what it does to one tensor."""

    whole: str | None = None
    factors: str | None = None
    """The module that has them."""
    rows: str | None = None
    update: Callable[[], Tensor] | None = None
    """Gives what is added to an expert."""


def merged_weights(spec: ModelSpec, config: Any, head: Head) -> Iterator[tuple[str, Tensor]]:
    """The merged tensors. If the adapter parts a tied output layer from its embedding, `config` is untied."""
    spec = attrs.evolve(spec, head=head)
    assert spec.lora is not None and spec.lora.stored is not None
    changes = _changes(spec.lora)
    prefix = _base_prefix(changes)
    if any(".lora_" in name and ".experts." in name for name in spec.lora.stored):
        if (of_experts := expert_updates(spec)) is None:
            return _through_transformers(spec, "experts")
        changes = {name: change for name, change in changes.items() if not is_stacked(name)}
        changes |= {name: _Change(update=update) for name, update in of_experts.items()}
    is_wrapped = config.get_text_config() is not config
    if is_wrapped:
        changes = {spec.stored_name(name, prefix) or name: change for name, change in changes.items()}
    sources = {name: name for name in spec.stored}
    # A bare body is stored without its prefix, and a body saved with another head brings that head along.
    if not is_wrapped and not any(name.startswith(f"{prefix}.") for name in sources):
        sources = {f"{prefix}.{name}": name for name in sources}
    sources = {
        name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"): s
        for name, s in sources.items()
    }
    sources = {
        name: stored
        for name, stored in sources.items()
        if not head.replaces(name, prefix) or (is_wrapped and not _is(name, _OUTPUT_LAYERS))
    }

    embedding = next((name for name in sources if _is(name, _EMBEDDINGS)), None)
    output = next((name for name in (*changes, *sources) if _is(name, _OUTPUT_LAYERS)), None)
    if head.predicts_tokens and embedding and _is_tied(spec, sources[embedding], sources.get(output or "")):
        sources.pop(output or "", None)
        if _stays_tied(spec, changes.get(embedding, _Change()), changes.get(output or "", _Change())):
            changes.pop(output or "", None)
        else:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            sources[output or "lm_head.weight"] = sources[embedding]

    new = {name for name, change in changes.items() if change.whole and spec.may_be_new(name, prefix)}
    lost = [name for name in changes if name not in sources and name not in new]
    # Factors of anything but one matrix are laid out by the module that holds them.
    lost += [
        n
        for n, s in sources.items()
        if n in changes and changes[n].factors and len(spec.stored.shapes[s]) != 2
    ]
    if lost:
        return _through_transformers(spec, lost[0])
    base = {name: (lambda s=stored: spec.stored[s]) for name, stored in sources.items()}
    return (
        (name, _apply(spec, name, base.get(name), changes.get(name, _Change())))
        for name in {**sources, **changes}
    )


def _through_transformers(spec: ModelSpec, name: str) -> Iterator[tuple[str, Tensor]]:
    """For a model whose tensors transformers renames or fuses as it loads them."""
    reason = f"The adapter changes {name}, which {spec.source} doesn't store under that name"
    for backend in installed_backends():
        if merge := Registry.get("merger", "transformers", backend=backend):
            logger.info("%s, so transformers loads the model, with %s.", reason, backend)
            merged: Iterator[tuple[str, Tensor]] = iter(merge(spec))
            return (
                with_unloaded_parts(merged, spec.stored, spec.config) if spec.head.predicts_tokens else merged
            )
    raise UserError(
        f'{reason}. If it is the right base, transformers must convert it: pip install ".[torch]"'
    )


def _changes(lora: Lora) -> dict[str, _Change]:
    found: dict[str, dict[str, Any]] = {name: {"whole": stored} for name, stored in lora.whole.items()}
    beside_a = (".lora_B.weight", MAGNITUDE) if lora.dora else (".lora_B.weight",)
    for name in lora.stored or ():
        inner = name.removeprefix(PREFIX)
        if inner.endswith(".lora_A.weight"):
            module = inner.removesuffix(".lora_A.weight")
            found.setdefault(f"{module}.weight", {})["factors"] = module
            if lora.dora and f"{PREFIX}{module}{MAGNITUDE}" not in (lora.stored or ()):
                raise UserError(f"The adapter's config has `use_dora`, but {module} has no magnitude in it.")
        elif inner.endswith(ROWS):
            found.setdefault(inner.replace(ROWS, ".weight"), {})["rows"] = name
        elif ".lora_" in inner and not inner.endswith(beside_a):
            raise UserError(
                f"The adapter has {name}, which crosstune can't merge. Use PEFT's merge_and_unload."
            )
    return {name: _Change(**parts) for name, parts in found.items()}


def _base_prefix(changes: dict[str, _Change]) -> str:
    return next((name.partition(".")[0] for name in changes if name.count(".") > 2), "model")


def _is(name: str, modules: tuple[str, ...]) -> bool:
    return f".{name}".endswith(tuple(f".{module}.weight" for module in modules))


def _is_tied(spec: ModelSpec, embedding: str, output: str | None) -> bool:
    """transformers doesn't tie two stored matrices that differ, whatever the config says."""
    if not getattr(spec.config, "tie_word_embeddings", False):
        return False
    return output is None or np.array_equal(spec.stored[embedding], spec.stored[output])


def _stays_tied(spec: ModelSpec, embedding: _Change, output: _Change) -> bool:
    assert spec.lora is not None and spec.lora.stored is not None
    stored = spec.lora.stored
    if output.factors or bool(embedding.whole) != bool(output.whole):
        return False
    return not (embedding.whole and output.whole) or np.array_equal(
        stored[embedding.whole], stored[output.whole]
    )


def _apply(spec: ModelSpec, name: str, read_base: Any, change: _Change) -> Tensor:
    lora = spec.lora
    assert lora is not None and lora.stored is not None
    tensor: Tensor = lora.stored[change.whole] if change.whole else read_base()
    vocabulary = spec.config.get_text_config().vocab_size
    if holds_vocabulary(name.replace(".bias", ".weight")):
        if len(tensor) < vocabulary:
            tensor = initial.grown(spec.config, spec.seed, name, tensor, vocabulary)
        tensor = tensor[: lora.vocabulary_size]  # Resizing to the tokenizer may have cut off spare rows.
    if change.rows:
        tensor = tensor.astype(np.float32)
        tensor[list(lora.token_ids)] = lora.stored[change.rows]
    if change.update:
        tensor = tensor.astype(np.float32) + change.update()
    if change.factors:
        transposed = spec.config.model_type in ("gpt2", "openai-gpt", "imagegpt") and not _is(
            name, _OUTPUT_LAYERS
        )
        matrix = _adapted(lora, change.factors, tensor.T if transposed else tensor)
        tensor = np.ascontiguousarray(matrix.T) if transposed else matrix
    return tensor


def _adapted(lora: Lora, module: str, matrix: Tensor) -> Tensor:
    """[outputs, inputs], in fp32."""
    assert lora.stored is not None
    down, up = (lora.stored[f"{PREFIX}{module}.lora_{x}.weight"].astype(np.float32) for x in "AB")
    if len(down) != (rank := lora.rank_of(module)):
        raise UserError(f"The adapter's config gives {module} rank {rank}, but its factors have {len(down)}.")
    matrix = matrix.astype(np.float32) + lora.scale_of(module) * (up @ down)
    if lora.dora:
        magnitude = lora.stored[f"{PREFIX}{module}{MAGNITUDE}"].astype(np.float32)
        matrix *= (magnitude / row_norms(module, matrix))[:, None]
    return matrix
