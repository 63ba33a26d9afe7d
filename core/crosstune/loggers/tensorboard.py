"""TensorBoard event files, written by tensorboardX, which needs neither framework."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from crosstune.loggers.base import ScalarLogger, local_folder

if TYPE_CHECKING:
    from crosstune.run.state import Run


class TensorBoard(ScalarLogger):
    name = "tensorboard"

    def __init__(self, folder: str | None = None) -> None:
        super().__init__()
        self._folder = folder

    def on_start(self, run: "Run") -> None:
        folder = self._folder or str(local_folder(run) / "tensorboard")
        # TensorBoard hides what an earlier attempt logged from `purge_step` on.
        self._writer = self.library.SummaryWriter(folder, purge_step=run.step + 1, flush_secs=10)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def on_end(self) -> None:
        self._writer.close()
