"""What can be checked of an accelerator's step without its compiler. `test_tpu_compile.py` goes further."""

import json

import pytest

from tests import processes
from tests.jax_backend.tpu_steps import CUDNN, KERNELS, LOWERED

WITH_EXPERTS = ["qwen3_5_moe_text", "qwen3_moe", "gpt_oss", "gemma4_text"]
WITH_CAPS_OR_SINKS = ["windows and caps on fsdp x tensor", "gpt_oss"]


@pytest.mark.parametrize(("platform", "attention"), [("tpu", KERNELS), ("cuda", CUDNN)])
def test_the_step_lowers_for_four_devices_with_their_own_kernels(platform, attention):
    # In a process of its own, because the number of devices is fixed when jax starts.
    printed = processes.output_of("tests.jax_backend.tpu_steps", platform)
    kernels = dict.fromkeys(LOWERED, attention)
    if platform == "cuda":
        kernels |= dict.fromkeys(WITH_CAPS_OR_SINKS, ("xla.gpu.triton",))
    assert json.loads(printed) == {
        name: sorted(["ragged_dot", *own] if name in WITH_EXPERTS else own) for name, own in kernels.items()
    }
