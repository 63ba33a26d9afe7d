"""What a loss may know of its whole step, whichever micro-batch it sees: its number, and some means."""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np

from crosstune.backend.engine import Engine, Tensor, Totals
from crosstune.backend.objective import MEANS, MEASURING, STEP, Objective
from crosstune.layout.batch import Batch
from crosstune.layout.rounds import Round, total_weight


def step_values(engine: Engine, objective: Objective, rounds: list[Round], step: int) -> dict[str, Tensor]:
    """The means take a forward pass of their own, without dropout."""
    values: dict[str, Tensor] = {STEP: np.array(step, np.int32)}
    if objective.step_statistics:
        totals: Totals = {}
        add_totals(totals, engine, with_values(rounds, values | {MEASURING: np.array(True)}))
        del totals["loss"]
        weight = total_weight(rounds) or 1.0
        values |= {MEANS + name: np.array(total / weight, np.float32) for name, total in totals.items()}
    return values


def with_values(rounds: Iterable[Round], values: Mapping[str, Tensor]) -> list[Round]:
    """The rounds, with the same values at every unit."""

    def given(batch: Batch) -> Batch:
        repeated = {name: np.repeat(each[None], len(batch.unit_weights), 0) for name, each in values.items()}
        return attrs.evolve(batch, unit_values={**batch.unit_values, **repeated})

    return [attrs.evolve(each, batches=list(map(given, each.batches))) for each in rounds]


def add_totals(totals: Totals, engine: Engine, rounds: Iterable[Round]) -> None:
    for each in rounds:
        for name, total in engine.evaluate(each.batches).items():
            totals[name] = totals.get(name, 0) + np.asarray(total, np.float64)
