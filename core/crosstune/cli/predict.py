"""`crosstune predict`"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from crosstune.backend.engine import Tensor
from crosstune.cli.configs import MODEL_KEYS, trained_model_values
from crosstune.cli.help import keys_text, parse_arguments
from crosstune.config.schema import changed, options
from crosstune.data.examples import Example, Row
from crosstune.data.formats.formatting import formatted
from crosstune.errors import UserError
from crosstune.models.base import find_model
from crosstune.models.heads import CLASSES, saved_head
from crosstune.registry import Registry, plugins
from crosstune.run import as_trained
from crosstune.run.learner import Learner
from crosstune.trainers.base import learner_for
from crosstune.trainers.classify import ClassifyConfig, ClassifyTrainer

ROWS_AT_ONCE = 256


class _Predictor(ClassifyTrainer):
    """For sequence classifiers. Any other head has an entry like this in the category `predictor`."""

    def configure(self, rows: Any, model_config: Any) -> ClassifyConfig:
        return changed(super().configure(rows, model_config), overlong=self.config.overlong or "truncate")

    def transform(self, row: Row) -> Example | None:
        if not row or all(row.get(column, "") is None for column in self._text_columns(row)):
            return None
        return Example(self.read_text(row))

    def fingerprint_parts(self) -> list[Any]:
        return [self._token_types, self._type_zero_counts]

    def prediction(self, row: Row, logits: Tensor | None) -> dict[str, Any]:
        if logits is None:
            return {"label": None, "score": None}
        return _prediction(logits[0].astype(np.float64), self.config.problem_type, self.config.label_names)


def command(arguments: Sequence[str]) -> None:
    about = 'Prints a JSON line {"label", "score"} for each row, in order; null if it has no tokens.'
    about += '\nFor a token classifier, the line is {"tokens", "tags", "scores", "entities"}.'
    keys = keys_text(ClassifyConfig, (*MODEL_KEYS, "dataset", "columns", "max_length", "truncation_side"))
    file, flags = parse_arguments(arguments, "predict [CONFIG] --model DIR --dataset FILE", about, keys)
    values = trained_model_values(file, flags, as_trained.TEXT_KEYS)
    if (dataset := values.pop("dataset", None)) is None:
        raise UserError("Say what to classify, with `--dataset FILE`.")
    if values.get("overlong") == "drop" or values.get("on_bad_row") == "skip" or values.get("transforms"):
        raise UserError("`predict` prints a line for every row, so it can't drop, skip or filter any.")
    values = {"batch_size": ROWS_AT_ONCE, **values, "eval_dataset": dataset, "packing": False}
    kind = _predictor_class(values)
    config_class: Any = options(type("PredictConfig", (kind.config_class,), {"keeps_empty_rows": True}))
    predictor = kind(config_class(**values))
    for row, logits in _rows_with_logits(learner_for(predictor)):
        print(json.dumps(predictor.prediction(row, logits), ensure_ascii=False))


def _predictor_class(values: Mapping[str, Any]) -> Any:
    given = ClassifyConfig(**values)
    plugins.load_named(given.plugins)
    head = saved_head(find_model(given, CLASSES).spec.config.architectures)
    if head.predicts_tokens:
        raise UserError(f"{given.model} is not a classifier. Train one with `trainer: classify`.")
    return _Predictor if head.pools else Registry.get_or_raise("predictor", str(head))


def _rows_with_logits(learner: Learner) -> Iterator[tuple[Row, Tensor | None]]:
    """A row that has no tokens is empty and has no logits, so that the lines after it don't shift."""
    feed, rows = learner.plan.data.evaluation[""], learner.plan.data.evaluation_rows[""]()
    firsts = np.cumsum([0, *(report.rows for report in feed.reports)])
    done = 0
    for step in feed.steps():
        for sample, logits in zip(step.samples, learner.predict(step.samples), strict=True):
            row = firsts[sample.source] + sample.row
            yield from [({}, None)] * (row - done)
            yield formatted(next(rows), None, learner.config.dataset_text_field, frozenset())[0], logits
            done = row + 1
    yield from [({}, None)] * (firsts[-1] - done)


def _prediction(logits: Tensor, problem: str, names: Sequence[str]) -> dict[str, Any]:
    if problem == "regression":
        value = logits.item() if len(names) == 1 else logits.tolist()
        return {"label": value, "score": value}
    if problem == "multi_label_classification":
        chosen = np.flatnonzero(logits > 0).tolist()
        return {"label": [names[i] for i in chosen], "score": (1 / (1 + np.exp(-logits[chosen]))).tolist()}
    return {"label": names[int(logits.argmax())], "score": 1 / np.exp(logits - logits.max()).sum()}
