"""`metrics.jsonl`: a line for each logged step and each evaluation."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

import attrs

from crosstune.run.state import Run, StepResult
from crosstune.storage.ownership import METRICS_FILE
from crosstune.storage.store import Store


@attrs.frozen(eq=False)
class MetricsLog:
    store: Store

    def on_step(self, run: Run, result: StepResult) -> None:
        if run.logs(result):
            self.write(result.record())

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        self.write({"step": run.step, **metrics})

    def write(self, record: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity, and a line with one would be unreadable to most tools.
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self.store.append(METRICS_FILE, json.dumps(finite).encode() + b"\n")


def lines_up_to(store: Store, step: int) -> bytes:
    """The log without the steps that a resumed run will take again, or a line that a kill cut short."""
    kept = []
    for line in (store.read(METRICS_FILE) or b"").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if json.loads(line)["step"] <= step:
                kept.append(line + b"\n")
    return b"".join(kept)
