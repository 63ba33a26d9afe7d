"""`crosstune plan`"""

from collections.abc import Sequence
from itertools import islice

import attrs

from crosstune import api
from crosstune.backend.choice import choose_backend
from crosstune.backend.engine import Cluster, Footprint
from crosstune.backend.features import require_features
from crosstune.cli.configs import run_values
from crosstune.cli.tables import print_table
from crosstune.config.schema import changed
from crosstune.config.values import convert
from crosstune.layout.memory import GIB
from crosstune.registry import Registry
from crosstune.run.devices import Devices, connect
from crosstune.run.plan import Plan
from crosstune.trainers.base import plan_for

ABOUT = """\
Sizes a run without loading weights. With `--backend jax --topology v5e:2x4`, compiles the
training step for that TPU slice, with no TPU present, and says whether it fits."""


def command(arguments: Sequence[str]) -> None:
    values = run_values(arguments, "plan", ABOUT)
    topology = convert("topology", values.pop("topology", None), str | None)
    trainer = api.make_trainer(None, values)
    given = trainer.config
    devices = _absent_tpu(given.backend) if topology else connect(changed(given, devices=None))

    def plan_with(replicas: int) -> Plan:
        cluster = attrs.evolve(devices.cluster, replicas=replicas)
        return plan_for(trainer, attrs.evolve(devices, cluster=cluster))

    # The backend works out from a plan how many replicas there will be, and they may change its batch size.
    plan = plan_with(1)
    require_features(plan.config.backend, plan.needs)
    longest = _longest(plan)
    cluster, footprint = devices.backend.plan(plan.task(), topology, longest)
    if cluster.replicas > 1:
        plan = plan_with(cluster.replicas)
    print_table(_rows(plan, cluster, footprint, longest).items())


def _absent_tpu(backend: str) -> Devices:
    """Every TPU is fast at bf16, and asking this machine's devices would say nothing about one."""
    name = choose_backend(backend)
    return Devices(name, Registry.create("backend", name), Cluster(description="", bf16_is_fast=True))


def _longest(plan: Plan) -> int:
    """The tokens of the longest sample, which may be a pair of sequences."""
    feed, limit = plan.data.train, plan.config.max_length or 0
    if feed is None or feed.sample_count is None:
        return limit
    reply = plan.recipe.online.max_new_tokens if plan.recipe.online else 0
    return min(max(sample.token_count for sample in islice(feed.samples(), 1_000_000)) + reply, 2 * limit)


def _rows(plan: Plan, cluster: Cluster, footprint: Footprint, longest: int) -> dict[str, str]:
    config, budget, feed = plan.config, footprint.budget, plan.data.train
    tokens = max(longest, budget.micro_batch_tokens)
    activations = budget.activation_bytes(tokens)
    needed = footprint.compiled_bytes or budget.state_bytes + activations
    source = "by the compiler" if footprint.compiled_bytes else "estimated"
    checkpointing = ", with gradient checkpointing" if budget.checkpoints(tokens) else ""
    rows = {
        "devices": f"{cluster.description}, {config.backend}, {config.precision}",
        "parameters": f"{footprint.parameters:,}, of which {footprint.trainable:,} are trained",
        "sharding": f"over {footprint.shards} devices" if footprint.shards > 1 else "none",
        "micro-batch": f"up to {tokens:,} tokens{checkpointing}",
        "weights and optimiser": f"{budget.state_bytes / GIB:.2f} GiB a device",
        "activations": f"about {activations / GIB:.2f} GiB a device",
        "memory": f"{needed / GIB:.2f} GiB a device, {source}",
    }
    if cluster.device_memory:
        verdict = "fits" if needed <= cluster.device_memory else "does NOT fit"
        rows["verdict"] = f"{verdict} in {cluster.device_memory / GIB:.2f} GiB"
    rows["batch size"] = f"{config.batch_size} {'rows' if config.packing else 'samples'}"
    if online := plan.recipe.online:
        rows["rollouts"] = str(online)
    elif feed and feed.token_count and feed.steps_per_epoch:
        rows["tokens"] = (
            f"{feed.token_count:,} an epoch, about {feed.token_count // feed.steps_per_epoch:,} a step"
        )
    if plan.total_steps:
        rows["steps"] = f"{plan.total_steps:,}"
    return rows
