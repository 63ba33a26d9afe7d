"""`crosstune evaluate`"""

import json
import math
from collections.abc import Sequence

from crosstune import api
from crosstune.cli.configs import run_values
from crosstune.cli.flags import parse_flags

ABOUT = """\
Prints one JSON object with the scores of `model` on `eval_dataset`, or else on `dataset`.
With a run's run.yaml, the model is that run's output.
With `eval_reward_funcs`, the model also replies to each row, and those rewards score the replies."""


def command(arguments: Sequence[str]) -> None:
    run_values(arguments, "evaluate", ABOUT)  # For `--help`. `evaluate` needs the file and the flags apart.
    file, flags = parse_flags(arguments)
    scores = api.evaluate(file, **flags)
    print(json.dumps({name: None if math.isnan(value) else value for name, value in scores.items()}))
