"""Tries before step 1 what would otherwise first fail at an evaluation, a save or the end."""

import contextlib
import json
import logging
import math
import shutil
import tempfile
from pathlib import Path

from crosstune.backend.optimization import schedule
from crosstune.config.schema import own_value
from crosstune.data.sources.entries import check_entries
from crosstune.errors import UserError
from crosstune.layout.memory import GIB, state_bytes
from crosstune.models.base import BASE_CONFIG
from crosstune.models.room import check_room, total_memory
from crosstune.run.devices import Devices
from crosstune.run.evaluation import metric_name, score_losses
from crosstune.run.grading import reward_metrics
from crosstune.run.learner import Learner
from crosstune.run.options import TrainerConfig
from crosstune.run.output import Writer
from crosstune.run.plan import Plan
from crosstune.run.processes import on_main
from crosstune.run.sampling import as_spoken, prompt_tokens
from crosstune.storage.base_digest import DIGEST_KEY
from crosstune.storage.checkpoint import Checkpoint
from crosstune.storage.completions import check_completions
from crosstune.storage.disk import DiskStore
from crosstune.storage.store import Store, explaining_failure

logger = logging.getLogger(__name__)


def check_config(config: TrainerConfig) -> None:
    if config.dataset is None:
        raise UserError("No `dataset` is given. Name a file, such as `--dataset train.jsonl`.")
    check_entries(config.dataset)
    if config.streaming and config.max_steps is None:
        raise UserError("A stream's length isn't known, so `streaming` needs `max_steps`.")
    comparing = ("load_best_model_at_end", "early_stopping_patience")
    for key in (*comparing, "eval_reward_funcs"):
        if own_value(config, key) and config.eval_dataset is None:
            raise UserError(f"`{key}` needs evaluation data. Set `eval_dataset` to a file or a fraction.")
    for key in comparing:
        if getattr(config, key) and config.eval_steps is None:
            raise UserError(f"`{key}` compares evaluations. Set `eval_steps` to a number, or to epoch.")


def check_plan(plan: Plan, store: Store) -> None:
    config = plan.config
    if not plan.total_steps:
        raise UserError(
            f"`num_train_epochs: {config.num_train_epochs}` gives no step. Raise it, or set `max_steps`."
        )
    rate = schedule(config, plan.total_steps)
    if plan.total_steps == 1 and config.learning_rate and not rate(0):
        logger.warning("The only step has a rate of 0, so nothing is learned. Remove `warmup_steps`.")
    elif config.warmup_steps > plan.total_steps:
        logger.warning(
            "`warmup_steps` is %d and the run has %d steps, so it never reaches `learning_rate`.",
            *(config.warmup_steps, plan.total_steps),
        )
    if plan.recipe.online:
        check_completions(store)
    if config.sample_prompts:
        plan.spec.head.require_tokens("generate", "Remove `sample_prompts`.")
    for prompt in config.sample_prompts:
        prompt_tokens(plan, as_spoken(plan, prompt))
    if config.eval_steps and not plan.data.evaluation and not config.sample_prompts:
        logger.info("`eval_steps` is set, but there is no `eval_dataset`, so nothing is evaluated.")
    if isinstance(store, DiskStore) and plan.spec.source and not plan.spec.lora:
        _warn_of_little_space(plan, store)


def check_memory(plan: Plan, devices: Devices) -> None:
    """Refuse a full fine-tune on the CPU whose weights would load, but leave no room for AdamW."""
    spec, memory = plan.spec, total_memory()
    trains_all = plan.config.optim == "adamw" and not (spec.lora or plan.recipe.adapt_model)
    if not (memory and trains_all) or spec.native is not None or devices.cluster.device_memory is not None:
        return
    text = spec.config.get_text_config()
    roughly = text.hidden_size * (
        12 * getattr(text, "num_hidden_layers", 1) * text.hidden_size + text.vocab_size
    )
    # An exact count builds every layer's shapes. Far below the limit that is wasted, and far above it the
    # backend refuses the weights themselves.
    if memory / 4 < state_bytes(roughly, roughly, "fp32") < memory * 16 and hasattr(devices.backend, "plan"):
        with contextlib.suppress(NotImplementedError):
            _, size = devices.backend.plan(plan.task(), None, 1)
            check_room(size.budget.state_bytes, "The weights, their gradients and the optimiser")


def check_learner(learner: Learner, store: Store, start: Checkpoint | None) -> None:
    _check_metric(learner)
    on_main(learner.cluster, lambda: _rehearse_saving(learner.writer, store))
    if start and learner.engine.adapter:
        on_main(learner.cluster, lambda: _check_same_base(learner.writer.files.base_digest, start))


def _check_same_base(digest: str | None, start: Checkpoint) -> None:
    """The manifest's fingerprint covers only the last row of each tensor."""
    recorded = json.loads((start.folder / BASE_CONFIG).read_bytes()).get(DIGEST_KEY)
    if digest and recorded and digest != recorded:
        raise UserError(
            f"{start.url} is of a different run: the weights of `model` are not the same. Put the earlier "
            f"ones back, or start a new run with `--model {start.url}` and another `--output-dir`."
        )


def _check_metric(learner: Learner) -> None:
    """A trainer's metrics are known only by running it, so one batch of each set is evaluated."""
    plan, asked = learner.plan, learner.plan.config.metric_for_best_model
    # A trainer's loss may use what its `on_start` sets up. Then the first evaluation is the check.
    if asked is None or not plan.data.evaluation or "on_start" in plan.recipe.hooks:
        return
    if plan.recipe.online:  # Its rewards would see a batch twice: a new run starts by evaluating.
        return
    rewards = reward_metrics(plan)
    try:
        metric_name(asked, [*score_losses(learner, most_batches=1), *rewards])
    except UserError:
        metric_name(asked, [*score_losses(learner), *rewards])  # A metric may be reported only for some rows.


def _rehearse_saving(writer: Writer, store: Store) -> None:
    with explaining_failure(store), tempfile.TemporaryDirectory(prefix="crosstune-") as folder:
        writer.files.write(Path(folder), [], "fp32")


def _warn_of_little_space(plan: Plan, store: DiskStore) -> None:
    """Only a warning: network file systems misreport, and the user may be about to free some."""
    weights = 4 * sum(map(math.prod, plan.spec.stored.shapes.values()))
    checkpoint = 3 * weights if plan.config.save_steps != 0 else 0  # AdamW has two moments.
    needed = checkpoint + (weights if plan.config.save_dtype == "fp32" else weights // 2)
    if (free := shutil.disk_usage(store.root).free) < needed:
        logger.warning(
            "%s has %.1f GiB free, and this run will write at least %.1f GiB there.",
            *(store.url, free / GIB, needed / GIB),
        )
