"""The public names for authors of backends. A backend imports nothing else from the core but `crosstune`."""

from crosstune.backend.allocator import tune_malloc
from crosstune.backend.engine import (
    EXPERT_TOKENS,
    Backend,
    BalancingEngine,
    Cluster,
    Engine,
    EngineOptions,
    Footprint,
    ImageEngine,
    LossScalingEngine,
    SamplingEngine,
    Task,
    Tensor,
    Totals,
)
from crosstune.backend.objective import Objective
from crosstune.backend.optimization import decays, rate_scales
from crosstune.backend.rules import Rule, Trained, choose_rules, named_rule, optimizer_bytes
from crosstune.backend.vision import Vision
from crosstune.config.schema import own_value
from crosstune.data.cache.home import cache_home
from crosstune.data.samples import Image, PlacedImage, Sample, TokenSequence
from crosstune.layout.batch import Batch
from crosstune.layout.build import Reading, build_batch
from crosstune.layout.images import ImageTokens
from crosstune.layout.memory import Budget, layer_setting, plan_budget, state_bytes
from crosstune.models.adapter import ROWS as ADAPTER_ROWS
from crosstune.models.adapter import Adapter, Lora
from crosstune.models.configs import position_offset
from crosstune.models.dora import MAGNITUDE as ADAPTER_MAGNITUDE
from crosstune.models.expert_lora import ParameterLora
from crosstune.models.initial import SHARED_FAMILIES
from crosstune.models.modules import Modules
from crosstune.models.parts import unread
from crosstune.models.room import check_room
from crosstune.models.spec import ModelSpec
from crosstune.models.targets import PREFIX as ADAPTER_PREFIX
from crosstune.models.weights import write_weights
from crosstune.sampling.choice import Chooser, Draws
from crosstune.sampling.decoder import Decoder, DecoderSizes
from crosstune.sampling.passes import Pass, Visits
from crosstune.sampling.spans import PAGE

__all__ = [
    "ADAPTER_MAGNITUDE",
    "ADAPTER_PREFIX",
    "ADAPTER_ROWS",
    "EXPERT_TOKENS",
    "PAGE",
    "SHARED_FAMILIES",
    "Adapter",
    "Backend",
    "BalancingEngine",
    "Batch",
    "Budget",
    "Chooser",
    "Cluster",
    "Decoder",
    "DecoderSizes",
    "Draws",
    "Engine",
    "EngineOptions",
    "Footprint",
    "Image",
    "ImageEngine",
    "ImageTokens",
    "Lora",
    "LossScalingEngine",
    "ModelSpec",
    "Modules",
    "Objective",
    "ParameterLora",
    "Pass",
    "PlacedImage",
    "Reading",
    "Rule",
    "Sample",
    "SamplingEngine",
    "Task",
    "Tensor",
    "TokenSequence",
    "Totals",
    "Trained",
    "Vision",
    "Visits",
    "build_batch",
    "cache_home",
    "check_room",
    "choose_rules",
    "decays",
    "layer_setting",
    "named_rule",
    "optimizer_bytes",
    "own_value",
    "plan_budget",
    "position_offset",
    "rate_scales",
    "state_bytes",
    "tune_malloc",
    "unread",
    "write_weights",
]
