"""`metrics.jsonl`: a line for each logged step and each evaluation."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from crosstune.monitor.events import RunView, StepResult
from crosstune.storage.checkpoint import Manifest
from crosstune.storage.completions import log_completions
from crosstune.storage.ownership import METRICS_FILE
from crosstune.storage.store import Store, explaining_failure


@attrs.define(eq=False)
class MetricsLog:
    store: Store
    _unwritten: bytes = b""

    def on_step(self, run: RunView, result: StepResult) -> None:
        log_completions(self.store, result.step, result.completions)
        if run.logs(result):
            self.write(result.record())

    def on_evaluation(self, run: RunView, metrics: Mapping[str, float]) -> None:
        self.write({"step": run.step, **metrics})

    def write(self, record: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity, and a line with one would be unreadable to most tools.
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self._unwritten += json.dumps(finite).encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        """Write what is waiting. After a failure, that is the line which failed."""
        if self._unwritten:
            with explaining_failure(self.store):
                self.store.append(METRICS_FILE, self._unwritten)
            self._unwritten = b""


def lines_before(store: Store, start: Manifest, name: str = METRICS_FILE) -> bytes:
    """A log without what a run that resumes at `start` will do again."""

    def is_done(record: Mapping[str, Any]) -> bool:
        is_repeated = start.evaluation_due and "loss" not in record
        return bool(record["step"] < start.step or (record["step"] == start.step and not is_repeated))

    return b"".join(json.dumps(each).encode() + b"\n" for each in read_records(store, name) if is_done(each))


def logged_scores(store: Store) -> dict[int, Mapping[str, float]]:
    """The metrics of each evaluation in the log, by step."""
    evaluations = (record for record in read_records(store) if not {"loss", "prompt"} & record.keys())
    return {record.pop("step"): record for record in evaluations}


def read_record(text: bytes) -> dict[str, Any]:
    """A JSON object. Anything else, such as a line that a kill cut short, gives an empty one."""
    try:
        found = json.loads(text)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def read_records(store: Store, name: str = METRICS_FILE) -> Iterator[dict[str, Any]]:
    records = map(read_record, (store.read(name) or b"").splitlines())
    return (record for record in records if isinstance(record.get("step"), int))
