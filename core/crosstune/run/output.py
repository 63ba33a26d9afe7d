"""Writes an engine's model: as a run's output, or with its optimiser as a checkpoint."""

import contextlib
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from crosstune.backend.engine import Cluster, Engine, Tensor
from crosstune.errors import DivergedError
from crosstune.models.names import with_unloaded_parts
from crosstune.models.weights import SHARD_BYTES, write_weights
from crosstune.run.model_files import model_files
from crosstune.run.plan import Plan
from crosstune.run.processes import on_all, on_main
from crosstune.run.record import settings_without_a_run
from crosstune.run.reference import References
from crosstune.run.rollouts import Drawn
from crosstune.storage import card
from crosstune.storage.checkpoint import (
    OPTIMIZER_STEM,
    REFERENCE_STEM,
    ROLLOUTS_FILE,
    Manifest,
    begin_checkpoint,
    publish_checkpoint,
)
from crosstune.storage.model_files import ModelFiles
from crosstune.storage.ownership import check_base_survives, publish_model
from crosstune.storage.shards import ShardWriter
from crosstune.storage.store import Store, explaining_failure, open_store

T = TypeVar("T")
Tensors = Iterator[tuple[str, Tensor]]

SMALLEST_SHARD_BYTES = 2**23


@attrs.define(eq=False)
class Writer:
    """Every process calls these methods, since weights may be sharded."""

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
        """The main process writes it all, a file at a time."""
        weights, dtype = self._weights(), self.plan.config.save_dtype

        def write() -> None:
            if self.cluster.rank > 0:
                return
            if (files := self.files).adapter:
                check_base_survives(store, files.base_name)
            with store.staging() as staged:
                files.write(staged, _finite(weights, step), dtype, shard_bytes=self._shard_bytes)
                files.write_card(staged, self.settings or settings_without_a_run(self.plan), results)
                try:
                    if repository:
                        card.upload(staged, repository)
                finally:
                    publish_model(store, staged)

        self._together(store, write, weights)

    def checkpoint(
        self, store: Store, manifest: Manifest, references: References | None, drawn: Drawn | None
    ) -> None:
        """Sharded processes take turns at the large files. The main one writes the rest, and commits."""
        weights, state, rank = self._weights(), self.engine.optimizer_state(), self.cluster.rank
        stack, staged = contextlib.ExitStack(), Path()

        def begin() -> str:
            nonlocal staged
            with explaining_failure(store):
                staged = stack.enter_context(store.staging())
                return begin_checkpoint(store, staged, manifest.step)

        def write(folder: str) -> dict[str, Any]:
            shards = ShardWriter(open_store(f"{store.url}/{folder}"), self._shard_bytes, rank, self._writers)
            finite, is_adapter = _finite(weights, manifest.step), self.engine.adapter is not None
            if not is_adapter:
                shards.write(finite, "model", "fp32")
            if rank == 0:
                self.files.write(staged, finite if is_adapter else None, "fp32", json_only=True)
            deque(weights, maxlen=0)  # An adapter is one file, which the others have only to help gather.
            shards.write(state, OPTIMIZER_STEM)
            return shards.files

        def commit(published: list[dict[str, Any]]) -> None:
            with explaining_failure(store):
                if references:
                    write_weights(staged, references.tensors().items(), REFERENCE_STEM)
                if drawn:
                    (staged / ROLLOUTS_FILE).write_text(drawn.to_json(), encoding="utf-8")
                publish_checkpoint(store, staged, manifest, ChainMap(*published))

        with stack:
            folder = on_main(self.cluster, begin)
            published = self._together(store, lambda: write(folder), weights, state)
            on_main(self.cluster, lambda: commit(published))

    @property
    def _writers(self) -> int:
        size = getattr(self.engine, "footprint", None)
        return self.cluster.processes if size and size.shards > 1 else 1

    @property
    def _shard_bytes(self) -> int:
        """A file waits in memory until it is full, so it is at most half of a process's own fp32 weights."""
        if self._writers == 1:
            return SHARD_BYTES
        share: int = 4 * self.engine.footprint.parameters // self._writers  # type: ignore[attr-defined]
        return min(SHARD_BYTES, max(share // 2, SMALLEST_SHARD_BYTES))

    def _weights(self) -> Tensors:
        spec, weights = self.plan.spec, self.engine.weights()
        # A language model that became a classifier has left its head behind on purpose.
        has_parts = spec.head.predicts_tokens or spec.config.get_text_config() is not spec.config
        if spec.lora or spec.source is None or not has_parts:
            return weights
        return with_unloaded_parts(weights, spec.stored, spec.config)

    def _together(self, store: Store, write: Callable[[], T], *streams: Tensors) -> list[T]:
        """Gathering a tensor takes every process, so each goes through the streams even if writing fails."""

        def take_part() -> T:
            try:
                with explaining_failure(store):
                    return write()
            finally:
                if self.cluster.processes > 1:
                    deque(chain(*streams), maxlen=0)

        return on_all(self.cluster, take_part)


def _finite(weights: Tensors, step: int) -> Tensors:
    """No later loss checks the last update. Some models store infinite scalars, as bounds."""
    for name, tensor in weights:
        if step and tensor.ndim > 1 and not np.isfinite(tensor).all():
            raise DivergedError(
                f"After step {step}, {name} is not finite, so it was not saved. Lower `learning_rate`.",
                suspect_step=step,
            )
        yield name, tensor
