"""The geometry of a line chart, in the units of its SVG."""

import math
from collections.abc import Callable, Mapping

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.monitor.report.runs import Series

WIDTH, HEIGHT = 520, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 504, 10, 226
MOST_POINTS = 400
_FEW_POINTS, _TOOLTIPS = 25, 40

Floats = NDArray[np.float64]


@attrs.frozen
class Line:
    run: int
    points: str
    dots: list[tuple[float, float]]
    """Marks the points of a sparse line, which may have only one."""
    spread: str
    """The outline of a standard error each way, or of the least and greatest of steps that are averaged."""


@attrs.frozen
class Tooltip:
    """A strip that shows each run's nearest value when the pointer is on it."""

    left: float
    width: float
    readings: list[tuple[int, str]]


@attrs.frozen
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    tooltips: list[Tooltip]


def chart(title: str, by_run: Mapping[int, Series], errors: Mapping[int, Series] | None = None) -> Chart:
    arrays = {run: _points(series, (errors or {}).get(run, [])) for run, series in by_run.items()}
    steps, _, lows, highs = np.concatenate(list(arrays.values())).T
    last, y_ticks = max(steps.max(), 1), ticks(lows.min(), highs.max())

    def x(step: Floats) -> Floats:
        return np.interp(step, [0, last], [LEFT, RIGHT]).round(1)

    def y(value: Floats) -> Floats:
        return np.interp(value, y_ticks[[0, -1]], [BOTTOM, TOP]).round(1)

    x_ticks = np.array([step for step in ticks(0, last) if step <= last and step % 1 == 0])
    return Chart(
        title=title,
        lines=[_line(run, points, x, y) for run, points in arrays.items()],
        x_ticks=list(zip(x(x_ticks).tolist(), map(number, x_ticks), strict=True)),
        y_ticks=list(zip(y(y_ticks).tolist(), map(number, y_ticks), strict=True)),
        tooltips=_tooltips(arrays, x),
    )


def ticks(low: float, high: float) -> Floats:
    """About five round values, the outer two of which enclose `low` and `high`."""
    if high - low <= abs(high) * 1e-2:
        margin = abs(high) * 0.01 or 1.0
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= high - low)
    return np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1, dtype=np.float64) * spacing


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        return np.format_float_scientific(float(f"{value:.3e}"), trim="-", exp_digits=1)
    return f"{value:.5g}"


def _points(series: Series, errors: Series) -> Floats:
    """[points, 4]: the step, the value, and the value less and plus its standard error."""
    steps, values = np.array(series, np.float64).T
    by_step = dict(errors)
    margins = np.array([by_step.get(step, 0.0) for step in steps])
    return np.stack([steps, values, values - margins, values + margins], axis=1)


def _line(run: int, points: Floats, x: Callable[[Floats], Floats], y: Callable[[Floats], Floats]) -> Line:
    parts = np.array_split(points, min(len(points), MOST_POINTS))
    steps, means = np.array([part[:, :2].mean(axis=0) for part in parts]).T

    def path(values: Floats) -> list[str]:
        return [f"{a:g},{b:g}" for a, b in zip(x(steps), y(values), strict=True)]

    lows, highs = np.array([(part[:, 2].min(), part[:, 3].max()) for part in parts]).T
    dots = list(zip(x(steps).tolist(), y(means).tolist(), strict=True))
    return Line(
        run=run,
        points=" ".join(path(means)),
        dots=dots if len(points) <= _FEW_POINTS else [],
        spread=" ".join(path(highs) + path(lows)[::-1])
        if len(points) > MOST_POINTS or any(lows < highs)
        else "",
    )


def _tooltips(arrays: Mapping[int, Floats], x: Callable[[Floats], Floats]) -> list[Tooltip]:
    width, places = (RIGHT - LEFT) / _TOOLTIPS, {run: x(points[:, 0]) for run, points in arrays.items()}
    tooltips = []
    for left in LEFT + width * np.arange(_TOOLTIPS):
        nearest = {run: arrays[run][np.abs(at - left - width / 2).argmin(), :2] for run, at in places.items()}
        readings = [(run, f"{number(value)} at step {step:,.0f}") for run, (step, value) in nearest.items()]
        tooltips.append(Tooltip(round(float(left), 2), round(width, 2), readings))
    return tooltips
