"""`crosstune predict`"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstune.cli.flags import parse_flags
from crosstune.cli.generate import MODEL_KEYS, for_using
from crosstune.cli.help import help_text
from crosstune.engine import Tensor
from crosstune.errors import UserError
from crosstune.examples import Example, Row
from crosstune.run import start
from crosstune.trainers.classify import ClassifyConfig, ClassifyTrainer

ROWS_AT_ONCE = 256


class _Predictor(ClassifyTrainer):
    def configure(self, rows: Any, model_config: Any) -> ClassifyConfig:
        if not any("SequenceClassification" in name for name in model_config.architectures or ()):
            raise UserError(f"{self.config.model} is not a classifier. Train one with `trainer: classify`.")
        return super().configure(rows, model_config)

    def transform(self, row: Row) -> Example:
        return Example(self.read_text(row))


def predict(arguments: Sequence[str]) -> None:
    file, flags = parse_flags(arguments)
    if flags.pop("help", False):
        keys = (*MODEL_KEYS, "dataset", "columns", "max_length", "truncation_side")
        about = 'Prints a JSON line {"label", "score"} for each row, in order.'
        print(help_text("predict [CONFIG] --model DIR --dataset FILE", about, ClassifyConfig, only=keys))
        return
    values = for_using(file, flags)
    if (dataset := values.pop("dataset", None)) is None:
        raise UserError("Say what to classify, with `--dataset FILE`.")
    if values.get("overlong") == "drop" or values.get("on_bad_row") == "skip" or values.get("transforms"):
        raise UserError("`predict` prints a line for every row, so it can't drop, skip or filter any.")
    given = {
        "overlong": "truncate",
        "batch_size": ROWS_AT_ONCE,
        **values,
        "eval_dataset": dataset,
        "packing": False,
    }
    session = start.load(_Predictor(ClassifyConfig(**given)))
    config = session.job.trainer.config
    for step in session.job.data.evaluation[""].steps():
        for logits in session.predict(step.samples):
            print(
                json.dumps(
                    _prediction(logits[0], config.problem_type, config.label_names), ensure_ascii=False
                )
            )


def _prediction(logits: Tensor, problem: str, names: Sequence[str]) -> dict[str, Any]:
    logits = logits.astype(np.float64)
    if problem == "regression":
        value = logits.item() if len(names) == 1 else logits.tolist()
        return {"label": value, "score": value}
    if problem == "multi_label_classification":
        chosen = np.flatnonzero(logits > 0).tolist()
        return {"label": [names[i] for i in chosen], "score": (1 / (1 + np.exp(-logits[chosen]))).tolist()}
    return {"label": names[int(logits.argmax())], "score": 1 / np.exp(logits - logits.max()).sum()}
