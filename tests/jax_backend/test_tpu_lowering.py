"""What can be checked of the TPU step without its compiler. `test_tpu_compile.py` does the rest."""

import json
import subprocess
import sys
from pathlib import Path

from tests.jax_backend.tpu_steps import KERNELS, TASKS


def test_the_step_lowers_for_four_tpu_chips_with_the_splash_kernel():
    # In a process of its own, because the number of devices is fixed when jax starts.
    command = [sys.executable, "-m", "tests.jax_backend.tpu_steps"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=600)
    assert json.loads(printed) == dict.fromkeys(TASKS, KERNELS)
