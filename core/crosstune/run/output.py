"""Writes a session's model: as a run's output, or with its optimiser as a checkpoint."""

import contextlib
import copy
import errno
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from crosstune.errors import UserError
from crosstune.models.weights import write_weights
from crosstune.run.generation import stop_ids
from crosstune.run.session import Session
from crosstune.storage import card
from crosstune.storage.checkpoint import (
    MANIFEST,
    OPTIMIZER_STEM,
    REFERENCE_STEM,
    Progress,
    checkpoint_name,
    seal,
)
from crosstune.storage.model_files import ModelFiles
from crosstune.storage.ownership import publish_model
from crosstune.storage.store import Store


@attrs.frozen
class Writer:
    """Every process calls these methods, since weights may be sharded. Only the main one writes."""

    session: Session
    settings: Mapping[str, Any]
    """The run's config, as `run.yaml` has it."""
    base_name: str | None

    def model(self, store: Store, results: Mapping[str, Any], repository: str | None = None) -> None:
        engine = self.session.engine
        if self.session.cluster.rank:
            deque(engine.weights(), maxlen=0)
        else:
            with _explaining_failure(store), store.staging() as staged:
                self._files().write(staged, engine.weights(), self.session.job.config.save_dtype)
                text = card.model_card(
                    self.base_name, self.settings, results, is_adapter=bool(engine.adapter)
                )
                (staged / card.CARD).write_text(text, encoding="utf-8")
                try:
                    if repository:
                        card.upload(staged, repository)
                finally:
                    publish_model(store, staged)
        self.session.cluster.gather(None)

    def checkpoint(self, store: Store, progress: Progress) -> None:
        engine, references = self.session.engine, self.session.references
        if self.session.cluster.rank:
            deque(engine.weights(), maxlen=0)
            deque(engine.optimizer_state(), maxlen=0)
        else:
            with _explaining_failure(store), store.staging() as staged:
                self._files().write(staged, engine.weights(), "fp32", json_only=True)
                write_weights(staged, engine.optimizer_state(), OPTIMIZER_STEM)
                if references:
                    write_weights(staged, references.tensors().items(), REFERENCE_STEM)
                seal(staged, progress)
                store.publish_folder(staged, checkpoint_name(progress.step), MANIFEST)
        self.session.cluster.gather(None)

    def _files(self) -> ModelFiles:
        job = self.session.job
        config, generation = copy.deepcopy(job.model_config), None
        text = config.get_text_config()
        if job.spec.head == "classes":
            text.pad_token_id = job.pad_id
        else:
            stops = stop_ids(job)
            ids = {
                "bos_token_id": getattr(text, "bos_token_id", None),
                "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
                "pad_token_id": job.tokenizer.pad_token_id,
            }
            inherited = {k: v for k, v in job.base.generation_config.items() if k != "_from_model_config"}
            generation = inherited | {key: value for key, value in ids.items() if value is not None}
        return ModelFiles(
            config=config,
            head=job.spec.head,
            tokenizer=job.tokenizer,
            generation_config=generation,
            adapter=self.session.engine.adapter,
            base_name=self.base_name,
        )


@contextlib.contextmanager
def _explaining_failure(store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
        way_out = "The disk is full: free some space or lower `save_total_limit`" if full else "Mend that"
        raise UserError(
            f"Writing to {store.url} failed ({error}). {way_out}, then continue with `--resume`. "
            "Earlier checkpoints are whole."
        ) from error
