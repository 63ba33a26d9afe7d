"""A model made ready to run: loaded, adapted, probed and placed."""

import logging
from collections.abc import Collection
from typing import Any

import attrs
import torch

from crosstune.backend import (
    Cluster,
    EngineOptions,
    Footprint,
    ModelSpec,
    Vision,
    check_room,
    plan_budget,
    state_bytes,
)
from crosstune_torch.attention.choice import choose_kernel
from crosstune_torch.attention.segments import SegmentAttention
from crosstune_torch.body import Body
from crosstune_torch.cluster import local_device
from crosstune_torch.cpu.tuning import Tuning
from crosstune_torch.heads import HEADS, Head
from crosstune_torch.image_probe import probe_images
from crosstune_torch.images import Tower
from crosstune_torch.loading import empty_model, load_base, stays_four_bit
from crosstune_torch.lora import Adapted, add_adapter, saved_tensors
from crosstune_torch.probe import probe
from crosstune_torch.sharding import Placement, Strategy, cast, choose_strategy
from crosstune_torch.towers import has_towers, image_parts, text_parts, towers_of

logger = logging.getLogger("crosstune.torch")

DEEP = 256
"""More layers than this are slow to build even without values, so they are first sized at one matrix each."""


@attrs.frozen(kw_only=True, eq=False)
class Network:
    body: Body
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
    return torch.bfloat16 if options.precision == "bf16" else torch.float32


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
    kernel = choose_kernel(options.attention, spec.config, device, dtype)
    strategy = (
        size_up(spec, options, cluster, vision, trained=trained)[1] if cluster.processes > 1 else "single"
    )

    # A model that will be sharded waits on the host, where its stored dtype lets all ranks share the files.
    as_stored = strategy == "fsdp" and spec.source is not None and spec.stored.dtypes == {"BF16"}
    load_dtype = torch.bfloat16 if as_stored else dtype if spec.lora or not trained else torch.float32
    model, missing = load_base(spec, load_dtype, four_bit=device if four_bit else None)
    if not trained:
        model.requires_grad_(False)
    if strategy != "fsdp" and has_towers(model):
        model.to(device)  # Its towers are found by running it.
    adapted, towers, tower = _choose_trained(model, spec, missing, vision)
    # What is frozen and is saved again keeps its precision.
    kept = [] if spec.lora or not trained else towers
    if strategy != "fsdp":
        cast(model, dtype, kept)
        model.to(device)

    body = Body(model.eval(), spec, sharded=strategy == "fsdp", tower=tower)
    head = HEADS[spec.head](body)
    why_no_trees = probe(head, SegmentAttention)
    why_no_images = probe_images(head, tower, trees=not why_no_trees) if tower else "its tower is not in use"
    if tower and not tower.is_flat:
        why_no_trees = why_no_trees or f"{model.config.model_type} runs images one sample at a time"
    body.kernel = body.kernel and kernel
    if adapt_model:
        adapt_model(adapted.wrapper if adapted else model)
    worth_compiling = device.type == "cuda" and body.kernel is not None
    if worth_compiling if options.torch_compile == "auto" else options.torch_compile:
        body.compiled = True
        for block in body.blocks:
            block.compile(dynamic=True)
    tuning = Tuning(model, device, dtype, compiled=body.compiled, processes=cluster.processes)
    footprint = _footprint(model, spec, options, cluster, strategy)
    strategy = strategy if trained or strategy == "fsdp" else "single"
    placement = Placement(model, body.blocks, strategy, cluster, device, dtype, kept)
    return Network(
        body=body,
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
    spec: ModelSpec, options: EngineOptions, cluster: Cluster, vision: Vision | None, *, trained: bool = True
) -> tuple[Footprint, Strategy]:
    """From a copy of the model that has shapes and no values."""
    model = empty_model(spec, "meta").requires_grad_(trained)
    _choose_trained(model, spec, (), vision)
    whole = _footprint(model, spec, options, cluster, "single").budget.state_bytes
    strategy = choose_strategy(options, cluster, whole, four_bit=options.load_in_4bit or stays_four_bit(spec))
    return _footprint(model, spec, options, cluster, strategy), strategy


def _footprint(
    model: Any, spec: ModelSpec, options: EngineOptions, cluster: Cluster, strategy: Strategy
) -> Footprint:
    parameters = model.num_parameters()
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    shards = cluster.processes if strategy == "fsdp" else 1
    held = state_bytes(parameters, trainable, options.precision)
    if options.load_in_4bit or stays_four_bit(spec):
        packed = model.num_parameters(exclude_embeddings=True) - trainable
        held -= state_bytes(packed, 0, options.precision) - packed * 9 // 16  # Four bits, and a scale for 64.
    budget = plan_budget(
        spec.config,
        state_bytes=held // shards,
        device_memory=cluster.device_memory,
        precision=options.precision,
        micro_batch_tokens=options.micro_batch_tokens,
        gradient_checkpointing=options.gradient_checkpointing,
    )
    return Footprint(parameters=parameters, trainable=trainable, shards=shards, budget=budget)
