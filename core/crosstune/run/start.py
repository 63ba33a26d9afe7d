"""The steps from a trainer to a loaded session, which every command shares."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from crosstune import plugins
from crosstune.backends import choose_backend
from crosstune.config.schema import changed
from crosstune.console import show_messages
from crosstune.engine import Backend, Cluster
from crosstune.errors import UserError
from crosstune.registry import Registry
from crosstune.run.options import TrainerConfig
from crosstune.run.prepare import Job, prepare
from crosstune.run.session import Session, open_session

if TYPE_CHECKING:
    from crosstune.trainers.base import Trainer

logger = logging.getLogger(__name__)


def connect(trainer: "Trainer") -> tuple[Backend, Cluster]:
    """Choose the backend and join its cluster. `trainer.config` starts again from what the user gave."""
    show_messages()
    config = trainer.arguments
    plugins.load_named(config.plugins)
    name = choose_backend(config.backend, config.model)
    trainer.config = changed(config, backend=name, trainer=trainer.registered_name() or config.trainer)
    backend: Backend = Registry.create("backend", name)
    cluster = backend.connect(trainer.config)
    show_messages(is_main=cluster.rank == 0)
    for failure in plugins.failures:
        logger.warning("The plugin %s", failure)
    return backend, cluster


def with_precision(config: TrainerConfig, cluster: Cluster) -> TrainerConfig:
    if config.precision != "auto":
        return config
    return changed(config, precision="bf16" if cluster.bf16_is_fast else "fp32")


def load(trainer: "Trainer") -> Session:
    """A session for using the model as it is: to evaluate, predict, generate or save."""
    backend, cluster = connect(trainer)
    trainer.config = with_precision(trainer.config, cluster)
    job = prepare(trainer, cluster.replicas)
    report_data(job)
    with explaining_memory(job.config):
        return open_session(job, backend, cluster)


def report_data(job: Job) -> None:
    for report in job.data.reports:
        for line in report.summary():
            logger.info("%s", line)
        for line in report.warnings():
            logger.warning("%s", line)


@contextlib.contextmanager
def explaining_memory(config: TrainerConfig) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        ways = [
            f"lower `micro_batch_tokens` (now {config.micro_batch_tokens}), which doesn't change the result"
        ]
        ways += ["set `gradient_checkpointing: true`"] * (config.gradient_checkpointing is not True)
        ways += [f"lower `max_length` (now {config.max_length})"]
        ways += ["train an adapter with `lora_r`"] * (config.lora_r is None)
        ways += ["use more devices with `sharding: fsdp`"]
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"Out of memory ({cause}). In this order: {'; '.join(ways)}.") from error
