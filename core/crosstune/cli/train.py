"""`crosstune train`"""

from collections.abc import Sequence

from crosstune import api
from crosstune.cli.configs import in_several_processes, run_values

ABOUT = "Trains, and writes output_dir. `--trainer NAME --help` lists that trainer's keys too."


def command(arguments: Sequence[str]) -> int | None:
    values = run_values([word for word in arguments if word != "--debug"], "train", ABOUT)
    trainer = api.make_trainer(None, values)
    if (status := in_several_processes(trainer.config, ["train", *arguments])) is not None:
        return status
    trainer.train()
    return None
