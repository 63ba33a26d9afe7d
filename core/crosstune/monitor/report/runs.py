"""Reads what a run wrote, whether it is finished or not."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from crosstune.config.files import read_config
from crosstune.config.secrets import shareable
from crosstune.errors import UserError
from crosstune.monitor.metrics import read_record
from crosstune.monitor.replies import ScoredReply, read_replies
from crosstune.storage.ownership import DATA_FILE, METRICS_FILE, RUN_FILE
from crosstune.storage.store import open_store

logger = logging.getLogger(__name__)

Series = list[tuple[float, float]]
"""(step, value), in order of step."""


@attrs.frozen
class StoredRun:
    name: str
    settings: dict[str, Any]
    data: dict[str, Any]
    """Empty if the run has no summary of its data."""
    series: dict[str, Series]
    generations: list[dict[str, Any]]
    replies: list[ScoredReply]


def read_runs(urls: Sequence[str]) -> list[StoredRun]:
    absolute = (url.rstrip("/") if "://" in url else str(Path(url).expanduser().resolve()) for url in urls)
    distinct = list(dict.fromkeys(absolute))
    return list(map(_read, distinct, _short_names(distinct)))


def _short_names(urls: list[str]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    urls = shareable(urls)
    parts = [url.replace("\\", "/").split("/") for url in urls]
    endings = (["/".join(each[-count:]) for each in parts] for count in range(1, max(map(len, parts))))
    return next((names for names in endings if len(set(names)) == len(urls)), urls)


def _read(url: str, name: str) -> StoredRun:
    store = None if Path(url).is_file() else open_store(url)
    if store is None or (log := store.read(METRICS_FILE)) is None:
        raise UserError(f"{url} has no {METRICS_FILE}. Give the `output_dir` of a run.")
    lines = [read_record(line) for line in log.splitlines() if line.strip()]
    records = [line for line in lines if _is_number(line.get("step"))]
    if unreadable := len(lines) - len(records):
        logger.warning("%s/%s: lines left out as unreadable: %d.", url, METRICS_FILE, unreadable)
    series: dict[str, Series] = {}
    for record in sorted(records, key=lambda record: record["step"]):
        if _is_number(record.get("tokens")) and _is_number(seconds := record.get("step_seconds")) and seconds:
            record["tokens_per_second"] = record["tokens"] / seconds
        for key, value in record.items():
            if key != "step" and _is_number(value):
                series.setdefault(key, []).append((record["step"], value))
    return StoredRun(
        name=name,
        settings=shareable(read_config(f"{url}/{RUN_FILE}")) if RUN_FILE in store.names() else {},
        data=shareable(read_record(store.read(DATA_FILE) or b"")),
        series=series,
        generations=[record for record in records if "generation" in record],
        replies=read_replies(store),
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
