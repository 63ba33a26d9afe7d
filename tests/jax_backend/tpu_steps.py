"""The steps that the accelerator tests build. As a program, it lowers them and prints the kernels of each."""

import json
import re
import sys
from unittest import mock

import jax
from transformers import AutoConfig

from crosstune.backend import Lora, ModelSpec
from crosstune_jax import backend, cluster, topology
from crosstune_jax.attention.cudnn import Cudnn
from crosstune_jax.attention.splash import Splash
from crosstune_jax.attention.triton import Triton
from tests.jax_backend.cases import FULL, LINEAR, SLIDING, make_task

SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 4096}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
KERNELS = ["splash_mha_dkv", "splash_mha_dq", "splash_mha_fwd"]
CUDNN = [f"cudnn$fmha{kind}Softmax{way}" for kind in ("ScaleBias", "") for way in ("", "Backward")]


def task_for(family="llama", lora=None, sizes=SMALL, **options):
    spec = ModelSpec(config=AutoConfig.for_model(family, **sizes), lora=lora)
    return make_task(spec, **{"precision": "bf16", "devices": None, "micro_batch_tokens": 1024, **options})


TASKS = {
    "data": task_for(),
    "windows and caps on fsdp x tensor": task_for(
        "gemma2", mesh={"fsdp": 2, "tensor": 2}, sizes={**SMALL, "sliding_window": 256}
    ),
    "lora on data x fsdp": task_for(
        lora=Lora(rank=8, alpha=16), mesh={"data": 2, "fsdp": 2}, sizes={**SMALL, "head_dim": 64}
    ),
}

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
HYBRID = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
WINDOWS = {"layer_types": [SLIDING, FULL], "sliding_window": 256}
RECENT_SIZES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "qwen3_moe": EXPERTS,
    "gpt_oss": WINDOWS | {"num_local_experts": 8},
    "gemma4_text": WINDOWS | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 256},
    "lfm2": {"layer_types": ["conv", FULL]},
    "ministral3": {},
}
RECENT = {
    family: task_for(family, Lora(rank=8, alpha=16) if index % 2 else None, SMALL | sizes, sharding="fsdp")
    for index, (family, sizes) in enumerate(RECENT_SIZES.items())
}
LOWERED = TASKS | RECENT | {"split sequences on data": task_for(context_parallel=2)}


def lowered_kernels(task, platform):
    """Lowering is jax's own work and needs no driver, so CPU devices can stand for the chips."""
    devices = jax.devices()
    step, _ = backend.outline_step(task, cluster.describe(devices, task.options), devices, present=False)
    architecture = step.model.architecture
    needs_triton = architecture.has_sinks or architecture.attention_cap
    step.model.kernel = (Splash if platform == "tpu" else Triton if needs_triton else Cudnn)(architecture)
    text = topology.lower(step, task.options, 2048, platform)[0].as_text()
    return sorted(
        set(re.findall(r"splash_mha_[a-z]+|xla.gpu.triton|cudnn\$fmha\w+|ragged_dot(?=[\"( ])", text))
    )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    # While it traces, jax asks for cuDNN's version and the GPU's generation.
    for name, answer in {"check_cudnn_version": 91000, "check_compute_capability": True}.items():
        mock.patch(f"jax._src.cudnn.fused_attention_stablehlo.{name}", return_value=answer).start()
    print(json.dumps({name: lowered_kernels(task, sys.argv[1]) for name, task in LOWERED.items()}))
