"""Finds the checkpoint to continue from, and refuses to continue a different run."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import xxhash

from crosstune.config.schema import changed
from crosstune.errors import UserError
from crosstune.feeds.options import DEFAULT_BATCH_SIZE
from crosstune.models.adapter import WEIGHTS_STEM
from crosstune.models.weights import Weights
from crosstune.run.options import TrainerConfig
from crosstune.run.prepare import Job
from crosstune.run.session import Session
from crosstune.storage.checkpoint import OPTIMIZER_STEM, Checkpoint, Progress, open_checkpoint, open_newest
from crosstune.storage.ownership import holds_a_run, is_weights
from crosstune.storage.store import Store

logger = logging.getLogger(__name__)

# The length may grow, and inputs that have paths are compared by their fingerprints.
_COMPARED_OTHERWISE = ("max_steps", "num_train_epochs", "tokenizer", "chat_template")
_DIFFERENCES = {
    "data": "the training data is not the same (its rows, their order or how they are tokenised)",
    "tokenizer": "the tokenizer or its chat template is not the same",
    "model": "the weights of `model` are not the same",
}


@contextlib.contextmanager
def starting_point(config: TrainerConfig, store: Store) -> Iterator[Checkpoint | None]:
    """The checkpoint that `resume` asks for. Refuses an `output_dir` whose contents would be lost."""
    with contextlib.ExitStack() as stack:
        found = None
        if config.resume is True:
            found = stack.enter_context(open_newest(store))
        elif config.resume:
            found = stack.enter_context(open_checkpoint(config.resume))
        continues_here = found is not None and is_inside(found, store)
        unfinished = config.resume is True and holds_a_run(store) and not any(map(is_weights, store.names()))
        if store.names() and not (config.overwrite_output_dir or continues_here or unfinished):
            way_on = " and has no checkpoint to resume" if config.resume is True else ""
            resume = "`--resume` to continue that run, " if not config.resume and holds_a_run(store) else ""
            raise UserError(
                f"The output_dir {store.url} is not empty{way_on}. Add {resume}`--overwrite-output-dir` to "
                "replace crosstune's files in it, or choose another `--output-dir`."
            )
        yield found


def is_inside(checkpoint: Checkpoint, store: Store) -> bool:
    if "://" in checkpoint.url:
        return checkpoint.url.rstrip("/").rpartition("/")[0] == store.url
    with store.local("") if "://" not in store.url else contextlib.nullcontext() as root:
        return root is not None and checkpoint.folder.resolve().parent == root.resolve()


def replica_batch_size(config: TrainerConfig) -> int | None:
    per_device, accumulation = config.per_device_train_batch_size, config.gradient_accumulation_steps
    if config.batch_size or not (per_device or accumulation):
        return None
    return (per_device or DEFAULT_BATCH_SIZE) * (accumulation or 1)


def with_kept_settings(config: TrainerConfig, progress: Progress) -> TrainerConfig:
    """What was resolved from the first machine's devices stays as it was."""
    if config.precision == "auto":
        config = changed(config, precision=progress.config["precision"])
    if progress.replica_batch_size and replica_batch_size(config) == progress.replica_batch_size:
        size = progress.config["batch_size"]
        config = changed(
            config, batch_size=size, per_device_train_batch_size=None, gradient_accumulation_steps=None
        )
    return config


def fingerprints(job: Job) -> dict[str, str]:
    assert job.data.train is not None
    tokenizer = [sorted(job.tokenizer.get_vocab().items()), job.tokenizer.chat_template]
    found = {
        "data": job.data.train.fingerprint,
        "tokenizer": xxhash.xxh3_128_hexdigest(json.dumps(tokenizer, sort_keys=True).encode()),
    }
    return found | ({"model": job.spec.stored.digest()} if job.spec.source else {})


def check_same_run(
    job: Job, settings: Mapping[str, Any], prints: Mapping[str, str], checkpoint: Checkpoint
) -> None:
    progress, total = checkpoint.progress, job.total_steps or 0
    fields = attrs.fields(type(job.config))
    keys = [
        f.name for f in fields if f.metadata.get("alters_run", True) and f.name not in _COMPARED_OTHERWISE
    ]
    changes = [
        f"`{key}` was {progress.config[key]!r} and is now {settings[key]!r}"
        for key in keys
        if key in progress.config and progress.config[key] != settings[key]
    ]
    changes += [
        text
        for key, text in _DIFFERENCES.items()
        if prints.get(key) != progress.fingerprints.get(key, prints.get(key))
    ]
    if total < progress.total_steps and not changes:
        changes.append(
            f"`max_steps` or the epochs made it {progress.total_steps} steps and now {total}; it may only "
            "grow"
        )
    if changes:
        raise UserError(
            f"{checkpoint.url} is of a different run: {'; '.join(changes)}.\nResume with that run's "
            f"run.yaml, or start a new run from its weights with `--model {checkpoint.url}` and another "
            "`--output-dir`."
        )
    logger.info("Resuming from %s.", checkpoint.url)
    if total > progress.total_steps:
        logger.info(
            "The run grows from %d to %d steps, so the remaining learning rates are re-planned for the new "
            "length.",
            *(progress.total_steps, total),
        )


def load_weights(session: Session, checkpoint: Checkpoint) -> None:
    stem = WEIGHTS_STEM if session.engine.adapter else "model"
    session.engine.load_weights(Weights.in_folder(checkpoint.folder, stem))


def restore(session: Session, checkpoint: Checkpoint) -> None:
    load_weights(session, checkpoint)
    state = Weights.in_folder(checkpoint.folder, OPTIMIZER_STEM)
    session.engine.load_optimizer_state(state, checkpoint.progress.step)
