"""The floor of a job: the matrix products that it can't avoid, at the best rate that this device shows."""

import atexit
import os
import subprocess
import sys
import tempfile
import time
from typing import Any


def flops(config: Any, tokens: int, targets: int, passes: int) -> int:
    """A product costs 2 FLOPs a weight. Training all weights is 3 passes, LoRA 2, and a reference 1 more.

    `tokens` are the distinct ones. Attention's own products are left out, so the true floor is higher.
    """
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    layers = 0
    for name, weight in model.named_parameters():
        if ".layer" in f".{name}" and weight.ndim > 1:
            layers += (
                weight[0].numel() * config.num_experts_per_tok if ".experts." in name else weight.numel()
            )
    head = 0 if config.model_type == "bert" else config.hidden_size * config.vocab_size  # BERT classifies.
    return 2 * passes * (tokens * layers + targets * head)


def tower_flops(config: Any, tiles: int) -> int:
    """Of a frozen ViT, with its attention, which is a fifth of it."""
    patches, width = (config.image_size // config.patch_size) ** 2, config.hidden_size
    layer = 4 * width**2 + 2 * width * config.intermediate_size + 2 * patches * width
    return int(2 * tiles * patches * config.num_hidden_layers * layer)


def matrix_rate(precision: str) -> float:
    """FLOP/s, from a process of its own, which leaves the device free for the contestants."""
    return float(subprocess.check_output([sys.executable, __file__, precision]))


def unlock_mkl() -> None:
    """In child processes, MKL takes any processor for Intel's. Otherwise it holds a peer back on AMD's."""
    source = "int mkl_serv_intel_cpu_true(void) { return 1; } int mkl_serv_intel_cpu(void) { return 1; }"
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    library = os.environ["LD_PRELOAD"] = f"{folder.name}/unlock_mkl.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
    subprocess.run(command, input=source, text=True, check=True, env=os.environ | {"LD_PRELOAD": ""})


if __name__ == "__main__":
    import torch

    from crosstune_torch.cpu.matmul import linear

    device, size, repeats = ("cuda", 8192, 20) if torch.cuda.is_available() else ("cpu", 2048, 1)
    dtype = torch.bfloat16 if sys.argv[1] == "bf16" else torch.float32
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        for _ in range(repeats):
            out = linear(left, right)
        out[0, 0].item()
        times.append((time.perf_counter() - start) / repeats)
    print(2 * size**3 / min(times))
