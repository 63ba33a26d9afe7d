"""The `backend` entry."""

from collections.abc import Sequence

from crosstune import UserError
from crosstune.backend import Cluster, Engine, EngineOptions, Footprint, Task
from crosstune_torch import cluster as processes
from crosstune_torch.engine import TorchEngine
from crosstune_torch.launcher import launch
from crosstune_torch.network import size_up


class TorchBackend:
    """Implements `crosstune.backend.Backend`."""

    def launch(self, options: EngineOptions, arguments: Sequence[str]) -> int | None:
        return launch(options, arguments)

    def connect(self, options: EngineOptions) -> Cluster:
        return processes.connect(options)

    def load(self, task: Task, cluster: Cluster) -> Engine:
        return TorchEngine(task, cluster)

    def plan(self, task: Task, topology: str | None, tokens: int) -> tuple[Cluster, Footprint]:
        if topology:
            raise UserError("`--topology` names a TPU slice. Add `--backend jax`, or use `--devices N`.")
        cluster = processes.describe(task.options.devices or 1, task.options)
        return cluster, size_up(task.model, task.options, cluster, task.vision)[0]
