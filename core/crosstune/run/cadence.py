"""The hooks that act every so many steps: evaluation, then the decision to stop, then checkpoints."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from crosstune.run.evaluation import Best, evaluate
from crosstune.run.generation import SamplingOptions, generate
from crosstune.run.output import Writer
from crosstune.run.session import Session
from crosstune.run.state import Run, StepResult, is_due
from crosstune.storage.checkpoint import Progress, checkpoint_name, checkpoint_steps
from crosstune.storage.store import Store

logger = logging.getLogger(__name__)


@attrs.frozen(eq=False)
class Evaluations:
    session: Session
    best: Best
    log: Callable[[Mapping[str, Any]], None]

    def on_step(self, run: Run, result: StepResult) -> None:
        config = run.config
        if not (is_due(config.eval_steps, result) or result.step == run.total_steps):
            return
        if metrics := evaluate(self.session):
            run.evaluation = metrics
            self.best.update(config, run.step, metrics)
            run.events.on_evaluation(run=run, metrics=metrics)
            patience = config.early_stopping_patience
            if patience and self.best.evaluations_since >= patience:
                run.stop(f"{self.best.metric} has not improved since step {self.best.step}")
        sampling = SamplingOptions(max_new_tokens=config.sample_max_new_tokens)
        for prompt in config.sample_prompts:
            reply = "".join(generate(self.session, prompt, sampling, chat=bool(run.tokenizer.chat_template)))
            logger.info("step %d  %r -> %r", run.step, prompt, reply)
            self.log({"step": run.step, "prompt": prompt, "generation": reply})


@attrs.frozen(eq=False)
class Stopping:
    """Makes one process's wish to stop, or the signal that it got, everyone's."""

    session: Session
    signals: list[int]

    def on_step(self, run: Run) -> None:
        for reason, signal in self.session.cluster.gather([run.stop_reason, self.signals[:1]]):
            if signal and run.step < run.total_steps:
                run.signal, reason = signal[0], "interrupted"
            if reason:
                run.stop(reason)


@attrs.define(eq=False)
class Checkpoints:
    writer: Writer
    store: Store
    best: Best
    progress: Progress
    """As of the latest step, saved or not."""
    saved_step: int

    def on_step(self, run: Run, result: StepResult) -> None:
        config = run.config
        self.progress = attrs.evolve(
            self.progress, step=result.step, data_position=dict(result.position), best=attrs.asdict(self.best)
        )
        ending = config.save_steps != 0 and (run.stop_reason or result.step == run.total_steps)
        new_best = config.load_best_model_at_end and self.best.step == result.step
        if is_due(config.save_steps, result) or ending or new_best or run.signal:
            self.save(run)

    def save(self, run: Run) -> None:
        if self.progress.step == self.saved_step:
            return
        self.writer.checkpoint(self.store, self.progress)
        self.saved_step = self.progress.step
        if run.is_main and (limit := run.config.save_total_limit):
            for step in [step for step in checkpoint_steps(self.store) if step <= self.saved_step][limit:]:
                if step != self.best.step:
                    self.store.remove(checkpoint_name(step))
        url = f"{self.store.url}/{checkpoint_name(self.saved_step)}"
        run.events.on_checkpoint(run=run, path=url if "://" in url else Path(url))
