"""Readies `output_dir` for a run, once nothing is left that could refuse it."""

import json
from pathlib import Path
from typing import Any

from crosstune.errors import UserError
from crosstune.run.metrics import lines_up_to
from crosstune.run.prepare import Job
from crosstune.run.record import PATH_KEYS, run_yaml
from crosstune.run.resume import is_inside
from crosstune.storage.checkpoint import Checkpoint, checkpoint_name, checkpoint_steps
from crosstune.storage.ownership import DATA_FILE, METRICS_FILE, RUN_FILE, back_up, holds_a_run
from crosstune.storage.store import Store, open_store


def check_inputs_survive(store: Store, settings: dict[str, Any], checkpoint: Checkpoint | None) -> None:
    doomed = {Path(settings["output_dir"], name).resolve() for name in _old_checkpoints(store, checkpoint)}
    for key in PATH_KEYS:
        if (
            isinstance(path := settings[key], str)
            and Path(path).is_absolute()
            and Path(path).resolve() in doomed
        ):
            raise UserError(
                f"`{key}` is {path}, which a new run in {store.url} would delete. Use `--resume` to continue "
                "from it, or choose another `--output-dir`."
            )


def start_folder(
    store: Store, settings: dict[str, Any], checkpoint: Checkpoint | None, job: Job
) -> dict[str, Any]:
    """Write `run.yaml`, and return the settings as written: an input that will be replaced is its copy."""
    root = Path(settings["output_dir"])

    def kept(value: Any) -> Any:
        is_path = isinstance(value, str) and Path(value).is_absolute()
        return str(back_up(Path(value), root) or value) if is_path else value

    settings = {key: kept(value) if key in PATH_KEYS else value for key, value in settings.items()}
    if not holds_a_run(store):
        back_up(root / RUN_FILE, root)
        back_up(root / DATA_FILE, root)
    for name in _old_checkpoints(store, checkpoint):
        store.remove(name)
    store.write(RUN_FILE, run_yaml(settings))
    history = b"" if checkpoint is None else lines_up_to(store_of(checkpoint), checkpoint.progress.step)
    store.write(METRICS_FILE, history)
    store.write(DATA_FILE, _data_summary(job))
    return settings


def _data_summary(job: Job) -> bytes:
    """What `crosstune report` shows of the data. Of a stream, that is its first window."""
    summary = {
        "total_steps": job.total_steps,
        "packing_fill": job.data.train.packing_fill if job.data.train else None,
        "sources": [{"summary": each.summary(), "warnings": each.warnings()} for each in job.data.reports],
    }
    return json.dumps(summary, indent=1).encode()


def store_of(checkpoint: Checkpoint) -> Store:
    """The folder of the run that wrote a checkpoint."""
    remote = "://" in checkpoint.url
    return open_store(
        checkpoint.url.rstrip("/").rpartition("/")[0] if remote else str(checkpoint.folder.absolute().parent)
    )


def _old_checkpoints(store: Store, checkpoint: Checkpoint | None) -> list[str]:
    """Those of an earlier run of ours, which a later `resume` must not take for this one's."""
    if not holds_a_run(store) or (checkpoint and is_inside(checkpoint, store)):
        return []
    return [checkpoint_name(step) for step in checkpoint_steps(store)]
