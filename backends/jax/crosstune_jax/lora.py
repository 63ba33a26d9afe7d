"""Attaches LoRA factors, token rows and trained copies to a model, under the names that PEFT gives them."""

import itertools
from collections.abc import Callable, Collection, Hashable, Sequence

import attrs
from flax import nnx

from crosstune import UserError
from crosstune.backend import (
    ADAPTER_MAGNITUDE,
    ADAPTER_PREFIX,
    ADAPTER_ROWS,
    Adapter,
    ModelSpec,
    Modules,
    Tensor,
)
from crosstune_jax.models.architecture import refuse
from crosstune_jax.models.blocks import Embedding, Factors, Linear, Rows, named_blocks
from crosstune_jax.models.dora import Dora
from crosstune_jax.models.experts import ExpertFactors, ExpertLinear, Router
from crosstune_jax.models.model import Model
from crosstune_jax.models.runs import Layers
from crosstune_jax.sharding import FSDP, TENSOR
from crosstune_jax.weight import Label, Stack, Weight, declare, in_layer, weights


def attach(model: Model, spec: ModelSpec, missing: Collection[str]) -> None:
    """Declare the adapter's weights. `missing` names the base tensors that the stored weights lack."""
    lora = spec.lora
    assert lora is not None
    modules = _modules(model, spec, missing)
    model.origin.adapter = adapter = lora.resolve(modules)
    if lora.dora or lora.has_patterns:
        _divide_runs(model, adapter, is_native=isinstance(spec.native, Model))

    blocks = {block.name: block for block in named_blocks(model) if isinstance(block, Linear | Embedding)}
    base, embedding, output = (
        weights(model),
        blocks[modules.embedding],
        blocks.get(modules.output_layer or ""),
    )
    if output is not None and modules.tied and not adapter.modules.tied:
        label = attrs.evolve(embedding.weight.label, name=f"{output.name}.weight")
        output.weight = base[label.name] = declare(label, embedding.weight.tensor_shape)

    for block in named_blocks(model):
        if isinstance(block, Linear):
            _adapt_linear(block, adapter)
        elif isinstance(block, Router | ExpertLinear):
            _adapt_parameter(block, adapter)
    for name in adapter.row_modules:
        label = Label(f"{ADAPTER_PREFIX}{name}{ADAPTER_ROWS}", (None, None), in_adapter=True)
        values = declare(label, (len(lora.token_ids), model.architecture.width))
        blocks[name].rows = Rows(lora.token_ids, values)
    if output is not None and adapter.modules.tied:
        output.rows = embedding.rows
    model.copies.extend(copy for weight in base.values() if (copy := _copy(weight, adapter)) is not None)


def starting_value(
    model: Model, spec: ModelSpec, name: str, shape: tuple[int, ...], base: Callable[[str], Tensor]
) -> Tensor:
    """Of one tensor of the adapter. `base` reads a tensor of the base model."""
    assert spec.lora is not None and model.origin.adapter is not None
    inner = name.removeprefix(ADAPTER_PREFIX)
    if name.endswith((".lora_A.weight", ".lora_B.weight")):
        return spec.adapter_tensor(name, shape, model.origin.adapter.rank_of(name))
    if name.endswith(ADAPTER_MAGNITUDE):
        module = inner.removesuffix(ADAPTER_MAGNITUDE)
        is_transposed = model.architecture.transposed and module.startswith(model.architecture.layer_prefix)
        matrix = base(f"{module}.weight")
        return spec.adapter_tensor(name, matrix.T if is_transposed else matrix)
    if name.endswith(ADAPTER_ROWS):
        return spec.adapter_tensor(
            name, base(f"{inner.removesuffix(ADAPTER_ROWS)}.weight")[list(spec.lora.token_ids)]
        )
    return spec.adapter_tensor(name, base(inner))


def _modules(model: Model, spec: ModelSpec, missing: Collection[str]) -> Modules:
    blocks = {block.name: block for block in named_blocks(model) if isinstance(block, Linear | Embedding)}
    linears = [block for block in blocks.values() if isinstance(block, Linear)]
    base, parts = weights(model), model.architecture.parts
    embedding, output = blocks[parts["embed_tokens"]], blocks.get(parts.get("lm_head", ""))
    bare = [block for block in named_blocks(model) if isinstance(block, Router | ExpertLinear)]
    body = embedding.name.rpartition(".")[0]
    head = [name for name in blocks if not name.startswith(f"{model.architecture.prefix}.")]
    encoder, frozen = model.image_encoder, model.origin.frozen
    tower, projector = (encoder.tower_modules, [encoder.projector.name]) if encoder else ((), [])
    trained_tower = [name for name in tower if name not in frozen]
    return Modules(
        tensors=[name for w in base.values() if not w.label.is_buffer for _, name in w.label.tensors()],
        linear=[
            name
            for block in linears
            for _, name in attrs.evolve(block.weight.label, name=block.name).tensors()
        ],
        parameters=_parameters(bare),
        text_parts=sorted([body, *head, *trained_tower]) if model.architecture.is_wrapped else None,
        projector=[name for name in projector if name not in frozen],
        embedding=embedding.name,
        output_layer=None if output is None else output.name,
        tied=output is not None and output.weight is embedding.weight,
        base_prefix=model.architecture.prefix,
        fresh=missing,
        head=spec.head,
        transposed=model.architecture.transposed,
    )


def _divide_runs(model: Model, adapter: Adapter, *, is_native: bool) -> None:
    """Layers share a stack only if their adapters have the same targets, ranks and scales."""
    forms = {name: (adapter.lora.rank_of(name), adapter.lora.scale_of(name)) for name in adapter.targets}
    forms |= {each.parameter: (each.rank, each.scale) for each in adapter.parameters}

    def form(layer: str) -> Hashable:
        own = (name for name in forms if name.startswith(f"{layer}."))
        return frozenset((name.removeprefix(layer), forms[name]) for name in own)

    for layers in [node for _, node in nnx.iter_graph(model) if isinstance(node, Layers)]:
        if layers.divide(form) and is_native:
            raise UserError(
                "This adapter differs from layer to layer, and a loaded module's layers are stacked already. "
                "Give the model's name or folder as `model`."
            )


def _adapt_linear(block: Linear, adapter: Adapter) -> None:
    lora, label = adapter.lora, _adapted(attrs.evolve(block.weight.label, name=block.name), adapter.targets)
    if label is None:
        return
    _, name = next(label.tensors())  # The layers of a stack are alike.
    outputs, inputs = block.weight.tensor_shape[:: -1 if block.transposed else 1]
    pair = _pair(block.name, label.stack, block.axes, (outputs, lora.rank_of(name), inputs))
    factors = Factors(*pair, lora.scale_of(name), lora.dropout)
    if lora.dora:
        own = Label(f"{ADAPTER_PREFIX}{block.name}{ADAPTER_MAGNITUDE}", (None,), label.stack, in_adapter=True)
        block.dora = Dora(factors, declare(own, (outputs,)))
    else:
        block.factors = factors


def _parameters(blocks: Sequence[Router | ExpertLinear]) -> dict[str, tuple[int, ...]]:
    """Their shapes, with outputs before inputs, and in transformers' order: each `down_proj` last."""
    shapes: dict[str, tuple[int, ...]] = {}
    for block in blocks:
        shape = block.weight.tensor_shape if isinstance(block, Router) else block.shape
        shapes |= {name: shape for _, name in block.weight.label.tensors()}
    return dict(sorted(shapes.items(), key=lambda each: (each[0].rpartition(".")[0], "down_proj" in each[0])))


def _adapt_parameter(block: Router | ExpertLinear, adapter: Adapter) -> None:
    names = {name for _, name in block.weight.label.tensors()}
    own = {each.parameter: each for each in adapter.parameters if each.parameter in names}
    if (label := _adapted(block.weight.label, own)) is None:
        return
    # PEFT keeps the factors in the parameter's module, or in a wrapper around it.
    forms = {(p.holder.removeprefix(name.rpartition(".")[0]), p.rank, p.scale) for name, p in own.items()}
    if len(forms) > 1:
        refuse(f"LoRA that differs from layer to layer in its rank or its neighbours, as on {min(own)}")
    wrapper, rank, scale = forms.pop()
    holder = label.name.rpartition(".")[0] + wrapper
    if isinstance(block, Router):
        experts, width = block.weight.tensor_shape
        block.factors = Factors(*_pair(holder, label.stack, (None, None), (experts, rank, width)), scale, 0.0)
    else:
        experts, outputs, inputs = block.shape
        pair = _pair(holder, label.stack, (TENSOR, FSDP), (outputs, experts * rank, inputs))
        block.factors = ExpertFactors(*pair, scale)


def _pair(
    holder: str, stack: Stack | None, axes: tuple[str | None, str | None], sizes: tuple[int, int, int]
) -> tuple[Weight, Weight]:
    """`lora_A` and `lora_B`, for these outputs, rank and inputs. `axes` divide the first and the last."""
    (outputs, rank, inputs), name = sizes, f"{ADAPTER_PREFIX}{holder}.lora_"
    return (
        declare(Label(f"{name}A.weight", (None, axes[1]), stack, in_adapter=True), (rank, inputs)),
        declare(Label(f"{name}B.weight", (axes[0], None), stack, in_adapter=True), (outputs, rank)),
    )


def _adapted(label: Label, targets: Collection[str]) -> Label | None:
    """`label` with only the layers in which it is a target; None if there are none.

    The other layers hold zeros in both factors. Each then has no gradient, so they stay zero.
    """
    if not any(name in targets for _, name in label.tensors()):
        return None
    if label.stack is None:
        return label
    layers = tuple(i if in_layer(label.name, i) in targets else None for i in label.stack.layers)
    return attrs.evolve(label, stack=attrs.evolve(label.stack, layers=layers))


def _copy(weight: Weight, adapter: Adapter) -> Weight | None:
    label, stack = weight.label, weight.label.stack
    trained = [adapter.trains_whole(name) for _, name in label.tensors()]
    if label.is_buffer or not any(trained):
        return None
    if stack is not None and not all(trained):
        stack = Stack(tuple(itertools.compress(stack.layers, trained)))
    name = f"{ADAPTER_PREFIX}{label.name}"
    copy = attrs.evolve(label, name=name, stack=stack, in_adapter=True, replaces=label.name)
    return declare(copy, weight.tensor_shape)
