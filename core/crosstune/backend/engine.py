"""What a backend provides. The core decides what is learned; an engine does the arithmetic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import attrs
from numpy.typing import NDArray

from crosstune.backend.objective import Objective
from crosstune.backend.optimization import OptimizerOptions
from crosstune.backend.vision import Vision
from crosstune.config.schema import Options, option, options
from crosstune.data.samples import Image
from crosstune.layout.batch import Batch
from crosstune.layout.memory import Budget
from crosstune.layout.rounds import LayoutOptions
from crosstune.models.adapter import Adapter
from crosstune.models.spec import ModelSpec
from crosstune.sampling.decoder import Decoder

Tensor = NDArray[Any]
Totals = dict[str, Tensor]
"""`Objective.totals`, summed over micro-batches and over all replicas."""
EXPERT_TOKENS = "expert_tokens"
"""A step's totals may also have this: [layers, experts], how many of its tokens went to each expert."""


@options
class DeviceOptions(Options):
    """Backend and devices"""

    backend: str = option(
        default="auto", help="torch, jax or a plugin's. auto: jax on a TPU, else torch.", alters_run=False
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        default="auto",
        help="Of the arithmetic; trainable weights stay fp32. auto: bf16 where the hardware is fast at it.",
    )
    gradient_checkpointing: Literal["auto"] | bool = option(
        default="auto",
        help="Recompute activations to save memory. auto: for micro-batches that need it.",
        alters_run=False,
    )
    attention: str = option(
        default="auto", help="A registered attention kernel. auto: the device's fastest.", alters_run=False
    )
    devices: int | None = option(
        default=None,
        help="Devices to use on this machine. Default: one on torch, all on jax.",
        at_least=1,
        alters_run=False,
    )
    sharding: Literal["auto", "none", "fsdp"] = option(
        default="auto",
        help="Replicate the model on every device, or shard it. auto: by its size.",
        alters_run=False,
    )
    context_parallel: int = option(
        default=1,
        help="Split each micro-batch, and so each long sequence, over this many devices.",
        at_least=1,
        alters_run=False,
        yields=True,
    )
    ddp_timeout: int = option(
        default=7200,
        help="Seconds that a process waits for the others, as while one uploads a checkpoint.",
        at_least=1,
        alters_run=False,
        yields=True,
    )
    mesh: dict[str, int] | None = option(
        default=None,
        help="jax only: sizes of the axes data, fsdp and tensor. -1 takes the remaining devices.",
        alters_run=False,
    )
    torch_compile: Literal["auto"] | bool = option(
        default="auto", help="torch only: compile each block and the head. auto: on CUDA.", alters_run=False
    )
    load_in_4bit: bool = option(default=False, help="Hold LoRA's base weights in 4 bits.")


@options
class EngineOptions(DeviceOptions, OptimizerOptions, LayoutOptions):
    """The keys an engine may read. `precision` and `learning_rate` are resolved before it sees them."""


@attrs.frozen(kw_only=True)
class Cluster:
    """The processes and devices of a run. Every process runs the whole loop on all the data."""

    description: str
    """For the user: `4 x NVIDIA H100`."""
    rank: int = 0
    processes: int = 1
    devices: int = 1
    replicas: int = 1
    """Data-parallel replicas over all processes: the number of batches in a round.

    With the feature `context_parallel`, the devices that split a batch are one replica.
    """
    device_memory: int | None = None
    """Bytes in each accelerator, free or not; None on a CPU."""
    bf16_is_fast: bool = False
    attention: str | None = None
    """The kernel that `attention: auto` tries first."""
    peak_memory: Callable[[], int | None] = lambda: None
    """The most bytes that this process has had in use on one accelerator; None on a CPU."""
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Every process calls this with a JSON value, and gets all of them, by rank."""


@attrs.frozen(kw_only=True)
class Task:
    """Everything an engine is built from."""

    model: ModelSpec
    objective: Objective
    options: EngineOptions
    frozen: Mapping[str, ModelSpec] = attrs.field(factory=dict)
    """Other models, never trained, whose logits `Objective.score_logits` gets by these names."""
    adapt_model: Callable[[Any], None] | None = None
    """To be called once with the native model, when it is loaded and before it first trains."""
    vision: Vision | None = None
    """If batches may have images. Otherwise a model's towers are frozen, and need not be loaded."""


@attrs.frozen(kw_only=True)
class Footprint:
    """The size of a task, found without loading weights."""

    parameters: int
    trainable: int
    shards: int
    """How many devices each weight is divided among."""
    budget: Budget
    compiled_bytes: int | None = None
    """The compiler's own figure for each device, when the step was compiled for a topology."""


class Engine(Protocol):
    """A loaded model with its optimiser, whose state is made on first use.

    With several processes every method is collective: all call it, with the same arguments, and all get
    the same result. `batches` is a round, with one batch for each replica of the whole cluster.
    Running out of device memory raises `MemoryError`. An engine that has a `footprint` gets it printed.
    """

    @property
    def native(self) -> Any:
        """The framework's own model, with the current weights."""

    @property
    def adapter(self) -> Adapter | None:
        """What `ModelSpec.lora` resolved to."""

    @property
    def budget(self) -> Budget: ...

    @property
    def why_no_trees(self) -> str | None:
        """Why a batch can't be a prefix tree with this model and kernel; None if it can."""

    def accumulate(self, batches: Sequence[Batch], *, scale: float, seed: int, last: bool) -> int:
        """Add the gradient of `scale * totals["loss"]`, and return how many tokens were computed.

        Dropout is drawn from `seed` and the replica. `last` marks the step's final round.
        If this raises, the step's gradient is dropped, and weights and optimiser state are as they were.
        """

    def update(self, learning_rate: float) -> tuple[Totals, float]:
        """Clip, update and clear the gradient. Return the step's totals and the norm before clipping.

        If the loss or the norm isn't finite, weights and optimiser state stay as they were.
        """

    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        """The totals of one round, without dropout."""

    def predict(self, batches: Sequence[Batch]) -> list[Tensor]:
        """For each batch, without dropout: log-probabilities [N], or class logits [S, classes].

        Rows past the batch's own N or S are ignored.
        """

    def generate(self, prompt: Sequence[int], limit: int, choose: Callable[[Tensor], int]) -> Iterator[int]:
        """Yield up to `limit` tokens, each chosen by `choose` from fp32 logits [V], using a KV cache."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time, as `save_pretrained` names and lays them out; with LoRA, as PEFT does.

        A tied tensor comes once, as the input embedding. The arrays need stay valid only until the
        next update.
        """

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """Likewise, named `<weight>.<slot>`. AdamW's slots are `exp_avg` and `exp_avg_sq`."""

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """The inverse of `weights`. Each lookup reads from storage, so read one tensor at a time.

        A sharded engine can read only its own part of each, through `crosstune.backend.unread`.
        """

    def load_optimizer_state(self, state: Mapping[str, Tensor], step: int) -> None:
        """The inverse of `optimizer_state`, after `step` updates."""


class BalancingEngine(Protocol):
    """What the feature `balance` adds to an engine. Tokens count as `Batch.token_counts` says."""

    def route(self, batches: Sequence[Batch]) -> Tensor | None:
        """[layers, experts] How many tokens of one round choose each expert. None if the model has none."""

    def accumulate(
        self, batches: Sequence[Batch], *, scale: float, seed: int, last: bool, balance: Tensor | None = None
    ) -> int:
        """With `balance` [experts], add to `totals["loss"]` its product with the router's probabilities,
        summed over tokens and layers, and give that term as `totals["aux_loss"]` too.
        """


class LossScalingEngine(Protocol):
    """What the feature `fp16` adds to an engine."""

    def update(self, learning_rate: float, loss_scale: float = 1.0) -> tuple[Totals, float]:
        """The gradient is `loss_scale` times too large. Divide it before its norm is taken."""


class SamplingEngine(Protocol):
    """What the feature `batched_sampling` adds to an engine."""

    def why_no_decoder(self) -> str | None:
        """Why this model has to go through `generate`; None if it doesn't."""

    def decoder(self) -> Decoder:
        """A new one, on the engine's own weights."""


class ImageEngine(Protocol):
    """What the feature `images` adds to an engine, whose batches and passes may then have some."""

    @property
    def why_no_images(self) -> str | None:
        """Why this model can't be given any; None if it can."""

    def generate(
        self,
        prompt: Sequence[int],
        limit: int,
        choose: Callable[[Tensor], int],
        images: Sequence[Image] = (),
    ) -> Iterator[int]:
        """`prompt` has the model's own ids, and `images` one entry for each that is in it, in order."""


class Backend(Protocol):
    """An entry of the category `backend` is a class with these methods, built with no arguments.

    Its metadata may have `requires` (modules, checked without importing them), `install` (the command
    that brings them) and `priority` (a number, or a function that gives one; `auto` takes the highest).
    It should also register a collator named `default` for itself.
    """

    def launch(self, options: EngineOptions, arguments: Sequence[str]) -> int | None:
        """If `devices` needs more processes, run `python -m crosstune *arguments` in them.

        Return their exit status, or None if this process is to do the work itself.
        """

    def connect(self, options: EngineOptions) -> Cluster:
        """Join the other processes, if there are any. May be called again."""

    def load(self, task: Task, cluster: Cluster) -> Engine: ...

    def plan(self, task: Task, topology: str | None, tokens: int) -> tuple[Cluster, Footprint]:
        """Size the task on this machine or on a named topology, for sequences of up to `tokens`."""
