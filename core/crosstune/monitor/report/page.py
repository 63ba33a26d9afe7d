"""Fills in the page. It has no script and fetches nothing, and the template escapes every value."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from crosstune.console import printable
from crosstune.monitor.report import charts
from crosstune.monitor.report.rewards import before_and_after
from crosstune.monitor.report.runs import Series, StoredRun
from crosstune.monitor.scores import STANDARD_ERRORS, error_metric

_TITLES = {
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "loss": "Loss",
    "eval_loss": "Evaluation loss",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}
_NOT_CHARTED = ("epoch", "tokens", "target_tokens", "computed_tokens", "step_seconds")
COLOURS = ("#2b7bd6", "#e0701a", "#1c9e77", "#cc4f9b", "#8a6fdf", "#a88a0c", "#d6453d", "#74838f")


def render(runs: Sequence[StoredRun]) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8"))
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [_text(run.settings.get(key)) for run in runs] for key in keys}
    differing = {key: texts for key, texts in settings.items() if len(set(texts)) > 1}
    return template.render(
        runs=runs,
        colours=COLOURS,
        frame=charts,
        overview=[_overview(run) for run in runs],
        graded=[(index, each) for index, run in enumerate(runs) for each in before_and_after(run.replies)],
        charts=_charts(runs),
        differing=differing,
        shared={key: texts[0] for key, texts in settings.items() if key not in differing and texts[0]},
        generations=_generations(runs),
    )


def _charts(runs: Sequence[StoredRun]) -> list[charts.Chart]:
    def by_run(name: str | None) -> dict[int, Series]:
        return {index: run.series[name] for index, run in enumerate(runs) if name in run.series}

    logged = dict.fromkeys([*_TITLES, *(name for run in runs for name in run.series)])
    return [
        charts.chart(_TITLES.get(name, name), by_run(name), by_run(error_metric(name)))
        for name in logged
        if by_run(name) and name not in _NOT_CHARTED and STANDARD_ERRORS not in name
    ]


def _overview(run: StoredRun) -> dict[str, str]:
    def latest(name: str) -> str:
        return charts.number(run.series[name][-1][1]) if name in run.series else ""

    speeds = sorted(value for _, value in run.series.get("tokens_per_second", ()))
    done = f"{run.series['loss'][-1][0] if 'loss' in run.series else 0:,.0f}"
    return {
        "Trainer": _text(run.settings.get("trainer")),
        "Backend": _text(run.settings.get("backend")),
        "Steps": done + (f" of {run.data['total_steps']:,}" if run.data.get("total_steps") else ""),
        "Last loss": latest("loss"),
        "Last evaluation loss": latest("eval_loss"),
        "Median tokens a second": f"{speeds[len(speeds) // 2]:,.0f}" if speeds else "",
    }


def _generations(runs: Sequence[StoredRun]) -> dict[str, dict[int, dict[int, str]]]:
    """prompt -> step -> run -> reply"""
    found: dict[str, dict[int, dict[int, str]]] = {}
    for index, run in enumerate(runs):
        for each in run.generations:
            by_step = found.setdefault(str(each.get("prompt")), {})
            by_step.setdefault(each["step"], {})[index] = each["generation"]
    return found


def _text(value: Any) -> str:
    if value is None or value == []:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
