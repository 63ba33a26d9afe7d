"""Writes an engine's model: as a run's output, or with its optimiser as a checkpoint."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from crosstune.backend.engine import Cluster, Engine, Tensor
from crosstune.errors import DivergedError
from crosstune.models.names import with_unloaded_parts
from crosstune.models.weights import write_weights
from crosstune.run.model_files import model_files
from crosstune.run.plan import Plan
from crosstune.run.processes import on_all
from crosstune.run.record import settings_without_a_run
from crosstune.run.reference import References
from crosstune.run.rollouts import Drawn
from crosstune.storage import card
from crosstune.storage.checkpoint import (
    OPTIMIZER_STEM,
    REFERENCE_STEM,
    ROLLOUTS_FILE,
    Manifest,
    publish_checkpoint,
    seal,
)
from crosstune.storage.model_files import ModelFiles
from crosstune.storage.ownership import check_base_survives, publish_model
from crosstune.storage.store import Store, explaining_failure

Tensors = Iterator[tuple[str, Tensor]]


@attrs.define(eq=False)
class Writer:
    """Every process calls these methods, since weights may be sharded. Only the main one writes."""

    plan: Plan
    engine: Engine
    cluster: Cluster
    settings: Mapping[str, Any] | None = None
    """Those of the run that has this model, as `run.yaml` has them."""
    _files: ModelFiles | None = None

    @property
    def files(self) -> ModelFiles:
        """An adapter names its base by a path that holds from anywhere, and the run doesn't overwrite."""
        plan = self.plan
        if (name := plan.base.name) and Path(name).exists():
            is_given = name == str(plan.config.model)
            name = self.settings["model"] if is_given and self.settings else str(Path(name).absolute())
        self._files = self._files or model_files(plan, self.engine.adapter, name)
        return attrs.evolve(self._files, base_name=name)

    def model(
        self, store: Store, step: int, results: Mapping[str, Any], repository: str | None = None
    ) -> None:
        weights = self._weights()

        def write(staged: Path) -> None:
            if (files := self.files).adapter:
                check_base_survives(store, files.base_name)
            files.write(staged, _finite(weights, step), self.plan.config.save_dtype)
            files.write_card(staged, self.settings or settings_without_a_run(self.plan), results)
            try:
                if repository:
                    card.upload(staged, repository)
            finally:
                publish_model(store, staged)

        self._on_main(store, write, weights)

    def checkpoint(
        self, store: Store, manifest: Manifest, references: References | None, drawn: Drawn | None
    ) -> None:
        weights, state = self._weights(), self.engine.optimizer_state()

        def write(staged: Path) -> None:
            self.files.write(staged, _finite(weights, manifest.step), "fp32", json_only=True)
            write_weights(staged, state, OPTIMIZER_STEM)
            if references:
                write_weights(staged, references.tensors().items(), REFERENCE_STEM)
            if drawn:
                (staged / ROLLOUTS_FILE).write_text(drawn.to_json(), encoding="utf-8")
            seal(staged, manifest)
            publish_checkpoint(store, staged, manifest.step)

        self._on_main(store, write, weights, state)

    def _weights(self) -> Tensors:
        spec, weights = self.plan.spec, self.engine.weights()
        # A language model that became a classifier has left its head behind on purpose.
        has_parts = spec.head.predicts_tokens or spec.config.get_text_config() is not spec.config
        if spec.lora or spec.source is None or not has_parts or self.cluster.rank > 0:
            return weights
        return with_unloaded_parts(weights, spec.stored, spec.config)

    def _on_main(self, store: Store, write: Callable[[Path], None], *streams: Tensors) -> None:
        """Gathering a tensor takes every process, so each goes through the streams even if writing fails."""
        cluster = self.cluster

        def take_part() -> None:
            try:
                if cluster.rank == 0:
                    with explaining_failure(store), store.staging() as staged:
                        write(staged)
            finally:
                if cluster.processes > 1:
                    deque(chain(*streams), maxlen=0)

        on_all(cluster, take_part)


def _finite(weights: Tensors, step: int) -> Tensors:
    """No later loss checks the last update. Some models store infinite scalars, as bounds."""
    for name, tensor in weights:
        if step and tensor.ndim > 1 and not np.isfinite(tensor).all():
            raise DivergedError(
                f"After step {step}, {name} is not finite, so it was not saved. Lower `learning_rate`.",
                suspect_step=step,
            )
        yield name, tensor
