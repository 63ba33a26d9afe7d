"""Finds the checkpoint to continue from, and brings a run to where it was."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import attrs
import xxhash

from crosstune.backend.engine import Cluster
from crosstune.config.secrets import shareable
from crosstune.data.feeds.stream import StreamChangedError, StreamFeed
from crosstune.errors import UserError
from crosstune.models.adapter import WEIGHTS_STEM
from crosstune.run.changes import DATA_VERSION, accepted_changes, correction_hint
from crosstune.run.evaluation import Best
from crosstune.run.learner import Learner, Position
from crosstune.run.options import TrainerConfig
from crosstune.run.plan import Plan
from crosstune.run.processes import dealt_out
from crosstune.run.record import settings
from crosstune.run.rollouts import Drawn
from crosstune.storage.checkpoint import (
    OPTIMIZER_STEM,
    ROLLOUTS_FILE,
    Checkpoint,
    DamagedError,
    Manifest,
    Map,
    checkpoint_name,
    checkpoint_steps,
    open_checkpoint,
    open_newest,
)
from crosstune.storage.disk import DiskStore
from crosstune.storage.ownership import METRICS_FILE, holds_a_run, is_weights
from crosstune.storage.store import Store

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def starting_point(
    config: TrainerConfig, store: Store, cluster: Cluster | None = None
) -> Iterator[Checkpoint | None]:
    """The checkpoint that `resume` asks for. Refuses an `output_dir` whose contents would be lost."""
    check_by: Map = partial(dealt_out, cluster) if cluster else map
    with contextlib.ExitStack() as stack:
        found = None
        if config.resume is True:
            found = stack.enter_context(open_newest(store, check_by))
        elif config.resume:
            found = stack.enter_context(open_checkpoint(config.resume, check_by, fetch_model=False))
        continues_here = found is not None and found.is_in(store)
        if store.names() and not (
            config.overwrite_output_dir or continues_here or _is_unsaved(config, store)
        ):
            detail = " and has no checkpoint to resume" if config.resume is True else ""
            resume = "`--resume` to continue that run, " if not config.resume and holds_a_run(store) else ""
            raise UserError(
                f"The output_dir {store.url} is not empty{detail}. Add {resume}`--overwrite-output-dir` to "
                "replace crosstune's files in it, or choose another `--output-dir`."
            )
        yield found


def _is_unsaved(config: TrainerConfig, store: Store) -> bool:
    """Whether the folder is of a run that saved nothing: one that is resumed, or that took no step."""
    if not holds_a_run(store) or checkpoint_steps(store) or any(map(is_weights, store.names())):
        return False
    # In an object store, the log of a run that is still going is empty until its first checkpoint.
    return config.resume is True or (isinstance(store, DiskStore) and store.read(METRICS_FILE) == b"")


def starting_manifest(plan: Plan, replica_batch_size: int | None, checkpoint: Checkpoint | None) -> Manifest:
    """Where the run stands before its next step. Refuses the checkpoint of a different run."""
    assert plan.total_steps is not None
    start = Manifest(
        step=0,
        total_steps=plan.total_steps,
        data_position={},
        random_state={"seed": plan.config.seed},
        config=settings(plan),
        replica_batch_size=replica_batch_size,
        fingerprints=_fingerprints(plan),
        best={},
        data_version=DATA_VERSION,
    )
    if checkpoint is None:
        return start
    old, changes = checkpoint.manifest, accepted_changes(plan, start.config, start.fingerprints, checkpoint)
    position, corrected = old.data_position, any(change.key == "data" for change in changes)
    if isinstance(feed := plan.data.train, StreamFeed):
        try:
            position = (
                feed.resume(position, verify=not corrected) if old.step < start.total_steps else position
            )
        except StreamChangedError as error:
            raise StreamChangedError(f"{error}{correction_hint(old)}") from None
    elif old.data_version == 1 and not corrected:
        _check_position(plan, checkpoint)
    start = attrs.evolve(
        start,
        step=old.step,
        data_position=position,
        replica_batch_size=replica_batch_size or old.replica_batch_size,
        best=old.best,
        evaluation_due=old.evaluation_due,
        changes=[*old.changes, *map(attrs.asdict, changes)],
    )
    return _with_valid_best(start, plan, checkpoint)


def _with_valid_best(start: Manifest, plan: Plan, checkpoint: Checkpoint) -> Manifest:
    """`start`, without the checkpoint's best score if later ones can't be compared with it."""
    if start.best.get("step") is None or (reason := _why_best_is_stale(start, plan, checkpoint)) is None:
        return start
    if plan.data.evaluation:
        logger.warning("The best evaluation so far is forgotten, because %s.", reason)
    return attrs.evolve(start, best={}, evaluation_due=True)


def _why_best_is_stale(start: Manifest, plan: Plan, checkpoint: Checkpoint) -> str | None:
    old, config = checkpoint.manifest, plan.config
    if "evaluation" in old.fingerprints:
        same_data = old.fingerprints["evaluation"] == start.fingerprints["evaluation"]
    else:
        same_data = _file_names(old.config["eval_dataset"]) == _file_names(start.config["eval_dataset"])
    if not same_data:
        return "`eval_dataset` has changed"
    if not Best(**old.best).is_by(config, old.config["greater_is_better"]):
        return "`metric_for_best_model` or `greater_is_better` has changed"
    if config.load_best_model_at_end and old.best["step"] != old.step:
        url = f"{checkpoint.home.url}/{checkpoint_name(old.best['step'])}"
        try:
            with open_checkpoint(url, checkpoint.checked_by, fetch_model=False):
                pass
        except DamagedError:
            return f"step {old.best['step']}, which scored it, has no whole checkpoint to output"
    return None


def _file_names(setting: Any) -> Any:
    """A dataset setting without its folders, since files may move."""
    if isinstance(setting, Mapping):
        return {key: _file_names(value) for key, value in setting.items()}
    if isinstance(setting, list):
        return list(map(_file_names, setting))
    return PurePath(shareable(setting)).name if isinstance(setting, str) else setting


def _check_position(plan: Plan, checkpoint: Checkpoint) -> None:
    """A manifest of the first release has no checksum, but its place in the data follows from its step."""
    manifest, feed = checkpoint.manifest, plan.data.train
    assert feed is not None and feed.steps_per_epoch and plan.config.batch_size
    epoch, steps = divmod(manifest.step, feed.steps_per_epoch)
    if manifest.data_position != {"epoch": epoch, "offset": steps * plan.config.batch_size}:
        raise DamagedError(
            f"{checkpoint.url} is damaged: its step and its place in the data disagree. Name an earlier "
            "checkpoint with `--resume PATH`."
        )


def _fingerprints(plan: Plan) -> dict[str, str]:
    def digest(value: Any) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())

    feed = plan.data.train
    assert feed is not None
    found = {
        "data": feed.fingerprint,
        "evaluation": digest({name: each.fingerprint for name, each in plan.data.evaluation.items()}),
        "tokenizer": digest([sorted(plan.tokenizer.get_vocab().items()), plan.tokenizer.chat_template]),
    }
    if isinstance(feed, StreamFeed):
        found["stream"] = feed.head_fingerprint
    if plan.spec.source:
        found["model"] = plan.spec.stored.digest()
    return found


def load_weights(learner: Learner, checkpoint: Checkpoint) -> None:
    stem = WEIGHTS_STEM if learner.engine.adapter else "model"
    learner.engine.load_weights(checkpoint.tensors(stem))


def go_back_to(learner: Learner, url: str) -> None:
    """Take the weights of an earlier checkpoint, and nothing else of it."""
    with open_checkpoint(url, partial(dealt_out, learner.cluster), fetch_model=False) as checkpoint:
        load_weights(learner, checkpoint)


def restore(learner: Learner, checkpoint: Checkpoint, start: Manifest) -> None:
    load_weights(learner, checkpoint)
    learner.engine.load_optimizer_state(checkpoint.tensors(OPTIMIZER_STEM), start.step)
    drawn = Drawn()
    if learner.plan.recipe.online:
        drawn = Drawn.from_json((checkpoint.folder / ROLLOUTS_FILE).read_bytes())
    learner.position = Position(start.step, start.data_position, drawn=drawn)
