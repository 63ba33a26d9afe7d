"""Readies `output_dir` for a run. What is in the way is moved aside, and nothing is deleted."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from crosstune.config.secrets import shareable
from crosstune.config.values import map_strings, strings_in
from crosstune.errors import UserError
from crosstune.monitor.metrics import lines_before
from crosstune.run.changes import Change
from crosstune.run.plan import Plan
from crosstune.run.record import PATH_KEYS, run_yaml
from crosstune.storage.checkpoint import (
    Checkpoint,
    Manifest,
    checkpoint_name,
    copy_checkpoint,
    open_checkpoint,
    sealed_steps,
)
from crosstune.storage.completions import start_completions
from crosstune.storage.disk import DiskStore
from crosstune.storage.ownership import (
    DATA_FILE,
    KEPT,
    METRICS_FILE,
    OLD_CHECKPOINTS,
    OLD_MODEL,
    RECORDS,
    REPLIES_FILE,
    RUN_FILE,
    back_up,
    holds_a_run,
    is_weights,
    replaceable_model,
    set_aside,
)
from crosstune.storage.store import Store, explaining_failure

logger = logging.getLogger(__name__)


def check_inputs_survive(
    store: Store, plan: Plan, settings: Mapping[str, Any], start: Checkpoint | None
) -> None:
    """Refuse a run that reads what it would move or replace, unless a copy of that is kept."""
    if not isinstance(store, DiskStore):
        return
    root, base = store.root.resolve(), plan.base.name
    leaving = [*_checkpoints_in_the_way(store, start)]
    leaving += [name for name in store.names() if name.startswith((OLD_CHECKPOINTS, OLD_MODEL))]
    frozen = plan.recipe.frozen_models
    inputs = [(f"`{key}`", path) for key in PATH_KEYS for path in _paths(settings[key])]
    models = [(f"The {name}", Path(path).resolve()) for name, path in frozen.items()]
    if base and plan.spec.lora and settings["model"] != str(Path(base).absolute()):
        models.append(("The adapter's base", Path(base).resolve()))
    for what, path in inputs + models:
        is_replaced = (what, path) in models and path == root and any(map(is_weights, store.names()))
        if is_replaced or any(path.is_relative_to(root / name) for name in leaving):
            raise UserError(
                f"{what} is {path}, which a new run in {store.url} would delete. Use `--resume` to continue "
                "from a checkpoint, or choose another `--output-dir`."
            )


def start_folder(store: Store, plan: Plan, start: Manifest, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Write `run.yaml`, and return the settings as written: an input that will be replaced is its copy.

    Afterwards the newest checkpoint in `store` is the one that the run starts from, if it has one.
    """
    history = lines_before(checkpoint.home, start) if checkpoint else b""
    replies = lines_before(checkpoint.home, start, REPLIES_FILE) if checkpoint else b""
    with explaining_failure(store), _advising_a_second_try():
        settings, in_use = _with_backups(store, plan, start.config)
        _clear_the_way(store, checkpoint, in_use, rewinding=isinstance(plan.config.resume, str))
        store.write(RUN_FILE, run_yaml(settings, [str(Change(**each)) for each in start.changes]))
        if any(shareable(settings[key]) != settings[key] for key in ("dataset", "eval_dataset")):
            logger.warning(
                "%s has the data's whole URL. If that holds a secret, don't share the file.", RUN_FILE
            )
        store.write(METRICS_FILE, history)
        if replies or REPLIES_FILE in store.names():
            store.write(REPLIES_FILE, replies)
        if plan.recipe.online:
            start_completions(store, checkpoint.home if checkpoint else None, start.step)
        store.write(DATA_FILE, _data_summary(plan))
        if checkpoint:
            best_step = start.best.get("step") if plan.config.load_best_model_at_end else None
            _copy_checkpoints(store, checkpoint, best_step)
    return settings


@contextlib.contextmanager
def _advising_a_second_try() -> Iterator[None]:
    try:
        yield
    except BaseException:
        logger.warning("Nothing was trained. Give the same command again, with `--overwrite-output-dir`.")
        raise


def _with_backups(store: Store, plan: Plan, settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings with a copy in place of each input that the output replaces, and those inputs' names."""
    if not isinstance(store, DiskStore):
        return settings, []
    root = store.root.absolute()
    if not holds_a_run(store):
        for name in RECORDS:
            back_up(root / name, root)
    paths = [path for key in PATH_KEYS for path in _paths(settings[key])]
    folders = [Path(name).resolve() for name in (plan.base.name, plan.base.tokenizer) if name]
    if root.resolve() in (*folders, *_paths(settings["tokenizer"])):
        in_use = store.names()
    else:
        in_use = [path.name for path in paths if path.parent == root.resolve()]

    def copy_of(text: str) -> str:
        return str(back_up(Path(text), root) or Path(text)) if _is_path(text) else text

    return settings | {key: map_strings(copy_of, settings[key]) for key in PATH_KEYS}, in_use


def _clear_the_way(store: Store, start: Checkpoint | None, in_use: list[str], *, rewinding: bool) -> None:
    checkpoints = _checkpoints_in_the_way(store, start)
    model = [name for name in replaceable_model(store) if name not in in_use]
    if start and start.is_in(store):
        if checkpoints:
            folder = set_aside(store, model + checkpoints if rewinding else checkpoints, KEPT)
            logger.info("What came after step %d is now in %s.", start.manifest.step, folder)
        return
    # The model goes first: if the run is killed here, it is never left beside another run's record.
    moves = [(model, OLD_MODEL), (checkpoints, OLD_CHECKPOINTS if holds_a_run(store) else KEPT)]
    if folders := [set_aside(store, names, kind) for names, kind in moves if names]:
        logger.info(
            "Until this run has saved its own, the earlier one's files are in %s.", " and ".join(folders)
        )


def _checkpoints_in_the_way(store: Store, start: Checkpoint | None) -> list[str]:
    """The checkpoints in `store` that a later `resume` would mistake for this run's."""
    after = start.manifest.step if start and start.is_in(store) else 0
    return [checkpoint_name(step) for step in sealed_steps(store) if step > after]


def _copy_checkpoints(store: Store, start: Checkpoint, best_step: int | None) -> None:
    """A run that continues in a new folder must need nothing of the old one."""
    present = sealed_steps(store)
    if best_step and best_step not in (*present, start.manifest.step):
        with open_checkpoint(f"{start.home.url}/{checkpoint_name(best_step)}", fetch_model=False) as best:
            copy_checkpoint(best, store)
    if start.manifest.step not in present:
        copy_checkpoint(start, store)


def _paths(setting: Any) -> Iterator[Path]:
    """The files and folders that a setting names."""
    return (Path(text).resolve() for text in strings_in(setting) if _is_path(text))


def _is_path(text: str) -> bool:
    return Path(text).is_absolute() and os.path.exists(text)


def _data_summary(plan: Plan) -> bytes:
    """What `crosstune report` shows of the data. Of a stream, that is its first window."""
    summary = {
        "total_steps": plan.total_steps,
        "packing_fill": plan.data.train.packing_fill if plan.data.train else None,
        "sources": [{"summary": each.summary(), "warnings": each.warnings()} for each in plan.data.reports],
    }
    return json.dumps(shareable(summary), indent=1).encode()
