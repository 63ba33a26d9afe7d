"""The conformance check for a backend: whatever an engine does, it must do as one that is trusted."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from crosstune.backend.choice import choose_backend, installed_backends
from crosstune.backend.engine import Tensor
from crosstune.backend.features import features
from crosstune.backend.objective import Losses, Namespace, Outputs
from crosstune.data.examples import Completion, Example, Row
from crosstune.testing.bench import STEPS, TOLERANCE, Bench, late_losses, require, require_agreement
from crosstune.testing.comparison import PACKED, REPEATABLE, gap, trial, trials
from crosstune.testing.tiny import tiny_model, tiny_rows
from crosstune.trainers.base import Trainer, learner_for


class _Pairs(Trainer):
    """Uses all that an `Objective` can ask for: groups, a reference, whole logits and a frozen model."""

    unit = "group"
    needs_reference = True

    def transform(self, row: Row) -> Example:
        question, answer = (message["content"] for message in row["messages"])
        return Example(Completion(question, answer), Completion(question, "no"), scale=len(answer) / 10)

    def frozen_models(self) -> Mapping[str, str]:
        return {"other": str(Path(self.config.model).with_name("other"))}

    def score_logits(self, logits: Any, frozen: Mapping[str, Any], xp: Namespace) -> Any:
        return xp.mean((logits - frozen["other"]) ** 2, axis=-1)

    def loss(self, outputs: Outputs, xp: Namespace) -> Losses:
        first, second = outputs.members(
            outputs.mean(outputs.logprobs - outputs.reference_logprobs - outputs.scores)
        )
        return outputs["scale"] * xp.exp(second / 2 - first)


def check_backend(name: str, *, reference: str | None = None, tolerance: float = TOLERANCE) -> None:
    """Raise `AssertionError` unless the backend `name` gives the results of `reference` on a tiny Llama.

    `reference` is by default the first other backend that is installed. One device is checked, in fp32.
    """
    choose_backend(name)
    reference = reference or next((other for other in installed_backends() if other != name), "")
    require(reference, f"There is nothing to compare {name} with. Install the torch backend or the jax one.")
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), tiny_rows(4)
        tiny_model(folder / "other", seed=1)
        config = {"model": tiny_model(folder / "model"), "dataset": rows, "weight_decay": 0.5}
        labelled = [{"text": row["messages"][1]["content"], "label": i % 2} for i, row in enumerate(rows)]

        sft = Bench("sft", config, folder)
        expected = trial(sft.make, reference, PACKED, STEPS)
        require_agreement([expected, *trials(sft.make, [name], STEPS)], tolerance)
        adapted = Bench(_Pairs, config | {"lora_r": 2}, folder)
        for bench in (adapted, Bench("classify", config | {"dataset": labelled}, folder)):
            require_agreement([trial(bench.make, b, PACKED, STEPS) for b in (reference, name)], tolerance)

        sft.require_exact_resume(name)
        for bench in (sft, adapted):
            _require_portable_checkpoints(bench, name, reference, tolerance)
        theirs, ours = (
            _inference(sft, each, "batched_sampling" in features(name)) for each in (reference, name)
        )
        for method, values in ours.items():
            found = gap(values, theirs[method])
            require(found <= tolerance, f"`{method}` on {name} differs from {reference}'s by {found:.1e}.")


def _require_portable_checkpoints(bench: Bench, name: str, reference: str, tolerance: float) -> None:
    for writer, reader in ((name, reference), (reference, name)):
        run = bench.train(writer)
        about = f"A checkpoint that {writer} wrote does not continue on {reader}"
        try:
            found = gap(late_losses(bench.resumed(run, reader)), late_losses(run))
        except Exception as error:
            raise AssertionError(f"{about}: {type(error).__name__}: {error}") from error
        require(found <= tolerance, f"{about}: the losses differ by {found:.1e}.")


def _inference(bench: Bench, backend: str, has_decoder: bool) -> dict[str, Any]:
    learner = learner_for(bench.make({**REPEATABLE, "backend": backend, "share_prefixes": False}))
    assert learner.plan.data.train is not None
    samples, logits = list(learner.plan.data.train.samples()), []

    def choose(scores: Tensor) -> int:
        logits.append(np.array(scores))
        return 10 + len(logits)

    list(learner.engine.generate([5, 6, 7], 3, choose))
    found = {
        "evaluate": sum(learner.engine.evaluate(r.batches)["loss"] for r in learner.layout.rounds(samples)),
        "predict": np.concatenate(learner.predict(samples)),
        "generate": logits,
    }
    if has_decoder:
        shared = list(range(5, 45))
        groups = learner.sample([[*shared, 7], shared, [9]], n=2, max_new_tokens=3)
        found["sample"] = np.concatenate([reply.logprobs for group in groups for reply in group])
    return found
