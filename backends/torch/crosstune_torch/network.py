"""A model made ready to run: loaded, adapted, probed and placed."""

import logging
from collections.abc import Collection
from typing import Any

import attrs
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from crosstune.backend import (
    Cluster,
    EngineOptions,
    Footprint,
    ModelSpec,
    Vision,
    check_room,
    optimizer_bytes,
    plan_budget,
    state_bytes,
)
from crosstune_torch.attention.choice import choose_kernel, named_kernel
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.blocks import Blocks
from crosstune_torch.body import Body
from crosstune_torch.cluster import local_device, ranks_per_replica
from crosstune_torch.cpu.tuning import Tuning
from crosstune_torch.freeze import freeze
from crosstune_torch.heads import HEADS, Head
from crosstune_torch.image_probe import probe_images
from crosstune_torch.images import Tower
from crosstune_torch.loading import empty_model, load_base, stays_four_bit
from crosstune_torch.lora import Adapted, add_adapter, saved_tensors
from crosstune_torch.probe import attention_usages, probe
from crosstune_torch.sharding import Placement, Strategy, cast, choose_strategy
from crosstune_torch.shared_load import load_shared
from crosstune_torch.towers import has_towers, image_parts, text_parts, towers_of

logger = logging.getLogger("crosstune.torch")

DEEP = 256
"""More layers than this are slow to build even without values, so they are first sized at one matrix each."""


@attrs.frozen(kw_only=True, eq=False)
class Network:
    body: Body
    blocks: Blocks
    head: Head
    placement: Placement
    adapted: Adapted | None
    why_no_trees: str | None
    why_no_images: str | None
    footprint: Footprint
    tuning: Tuning

    @property
    def native(self) -> Any:
        return self.adapted.wrapper if self.adapted else self.body.model

    def tensors(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds, under its names in memory."""
        return self.adapted.tensors if self.adapted else saved_tensors(self.body.model)


def compute_dtype(options: EngineOptions) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(options.precision, torch.float32)


def load_network(
    spec: ModelSpec,
    options: EngineOptions,
    cluster: Cluster,
    *,
    trained: bool,
    adapt_model: Any = None,
    vision: Vision | None = None,
) -> Network:
    device, dtype = local_device(), compute_dtype(options)
    four_bit = trained and options.load_in_4bit
    if spec.native is None and (device.type == "cpu" or spec.from_scratch):
        bits = 4 if four_bit or stays_four_bit(spec) else dtype.itemsize * 8
        _check_weights_fit(spec, 32 if spec.from_scratch else bits)
    kernel = named_kernel(options.attention, device)
    strategy: Strategy = "single"
    if cluster.processes > 1:
        # The stored names are known only once the model is loaded, so `freeze` is checked then.
        _, strategy = size_up(spec, options, cluster, vision, trained=trained, strict=False)

    load_dtype = dtype if spec.lora or not trained else torch.float32
    if strategy == "fsdp":
        model, missing = load_shared(spec, load_dtype, dtype, cluster, four_bit=four_bit)
    else:
        model, missing = load_base(spec, load_dtype, four_bit=four_bit)
    if getattr(model, "use_kernels", False):
        # At each `train` and `eval`, transformers would swap in layers from the Hub that no probe has seen.
        model.use_kernels = False
    if not trained:
        model.requires_grad_(False)
    if strategy != "fsdp" and has_towers(model):
        model.to(device)  # Its towers are found by running it.
    adapted, towers, tower = _choose_trained(model, spec, missing, vision)
    # What is frozen and is saved again keeps its precision.
    frozen = freeze(model, adapted, spec, strict=True)
    kept = frozen + ([] if spec.lora or not trained else towers)
    if strategy != "fsdp":
        cast(model, dtype, kept)
        model.to(device)

    body = Body(model.eval(), spec, sharded=strategy == "fsdp", tower=tower)
    head = HEADS[spec.head](body)
    why_no_trees = probe(head, SegmentAttention)
    why_no_images = probe_images(head, tower, trees=not why_no_trees) if tower else "its tower is not in use"
    if tower and not tower.is_flat:
        why_no_trees = why_no_trees or f"{model.config.model_type} runs images one sample at a time"
    if body.kernel and kernel is not SegmentAttention:
        body.kernel = choose_kernel(options.attention, attention_usages(head), device, dtype)
    if adapt_model:
        adapt_model(adapted.wrapper if adapted else model)
    worth_compiling = device.type == "cuda" and body.kernel is not None
    body.compiled = worth_compiling if options.torch_compile == "auto" else options.torch_compile
    # FSDP casts weights as it gathers them, and an adapter's are too small to matter.
    casts = dtype != torch.float32 and strategy != "fsdp" and not spec.lora
    blocks = Blocks(body, device, dtype if casts else None)
    tuning = Tuning(model, device, dtype, compiled=body.compiled, processes=cluster.processes)
    footprint = _footprint(model, frozen, spec, options, cluster, strategy)
    strategy = strategy if trained or strategy == "fsdp" else "single"
    placement = Placement(model, body.blocks, strategy, cluster, device, dtype, kept)
    return Network(
        body=body,
        blocks=blocks,
        head=head,
        placement=placement,
        adapted=adapted,
        why_no_trees=why_no_trees,
        why_no_images=why_no_images,
        footprint=footprint,
        tuning=tuning,
    )


def _choose_trained(
    model: Any, spec: ModelSpec, missing: Collection[str], vision: Vision | None
) -> tuple[Adapted | None, list[torch.Tensor], Tower | None]:
    """Add the adapter, and freeze what isn't to train, an adapter's factors there too."""
    parts, for_images, projector = text_parts(model, spec), list[str](), list[str]()
    if vision and parts is not None:
        tower, projector = image_parts(model, parts)
        for_images, projector = tower + projector, [] if vision.freeze_projector else projector
        parts += [] if vision.freeze_tower else tower
    adapted = add_adapter(model, spec, missing, parts, projector) if spec.lora else None
    frozen = towers_of(model, parts and parts + projector)
    for parameter in frozen:
        parameter.requires_grad = False
    modules = list(map(model.get_submodule, for_images))
    return adapted, frozen, Tower(model, vision, modules) if vision and modules else None


def _check_weights_fit(spec: ModelSpec, bits: int) -> None:
    text = spec.config.get_text_config()
    if (depth := getattr(text, "num_hidden_layers", 1)) > DEEP:
        check_room(depth * text.hidden_size**2 * bits // 8, f"The model's {depth:,} layers")
    count = empty_model(spec, "meta").num_parameters()
    check_room(count * bits // 8, f"The model's {count:,} weights")


def size_up(
    spec: ModelSpec,
    options: EngineOptions,
    cluster: Cluster,
    vision: Vision | None,
    *,
    trained: bool = True,
    strict: bool = True,
) -> tuple[Footprint, Strategy]:
    """From a copy of the model that has shapes and no values."""
    model = empty_model(spec, "meta").requires_grad_(trained)
    frozen = freeze(model, _choose_trained(model, spec, (), vision)[0], spec, strict=strict)
    whole = _footprint(model, frozen, spec, options, cluster, "single").budget.state_bytes
    strategy = choose_strategy(options, cluster, whole)
    return _footprint(model, frozen, spec, options, cluster, strategy), strategy


def _footprint(
    model: Any,
    frozen: Collection[torch.Tensor],
    spec: ModelSpec,
    options: EngineOptions,
    cluster: Cluster,
    strategy: Strategy,
) -> Footprint:
    """`frozen` are the tensors of `freeze`, which stay in fp32."""
    parameters = model.num_parameters()
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    shards = cluster.processes if strategy == "fsdp" else 1
    shapes = [(name, each.shape) for name, each in model.named_parameters() if each.requires_grad]
    held = state_bytes(parameters, trainable, options.precision, optimizer_bytes(options, "torch", shapes))
    if options.load_in_4bit or stays_four_bit(spec):
        packed = _packed_weights(model)
        held -= state_bytes(packed, 0, options.precision) - packed * 9 // 16  # Four bits, and a scale for 64.
    exact = sum(tensor.numel() for tensor in frozen)
    held += 4 * exact - state_bytes(exact, 0, options.precision)
    working = _working_bytes(model, trainable + exact, options, strategy) if cluster.device_memory else 0
    budget = plan_budget(
        spec.config,
        state_bytes=held // shards + working,
        device_memory=cluster.device_memory,
        precision=options.precision,
        micro_batch_tokens=options.micro_batch_tokens,
        gradient_checkpointing=options.gradient_checkpointing,
        context_parallel=ranks_per_replica(cluster),
    )
    return Footprint(parameters=parameters, trainable=trainable, shards=shards, budget=budget)


def _packed_weights(model: Any) -> int:
    """bitsandbytes packs the decoder's linear layers, and not stacked experts, embeddings or heads."""
    layers = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return sum(
        each.nx * each.nf if isinstance(each, Conv1D) else each.in_features * each.out_features
        for each in layers
        if isinstance(each, nn.Linear | Conv1D) and not each.weight.requires_grad
    )


def _working_bytes(model: Any, in_fp32: int, options: EngineOptions, strategy: Strategy) -> int:
    """What a micro-batch of any size holds from its forward pass to its backward pass.

    That is the head's own gradient, and the half-precision copy of each fp32 weight. A recomputed layer
    keeps no copy, and nor does a sharded one.
    """
    head = getattr(model.get_output_embeddings(), "weight", None)
    of_head = 4 * head.numel() if head is not None and head.requires_grad else 0
    copies = options.precision != "fp32" and strategy != "fsdp" and options.gradient_checkpointing is not True
    return of_head + (2 * in_fp32 if copies else 0)
