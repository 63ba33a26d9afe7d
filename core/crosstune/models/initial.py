"""Initial weights. They depend only on the seed and the tensor's name, so backends agree."""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Floats = NDArray[np.float32]

SHARED_FAMILIES = frozenset(
    [
        "bert",
        "distilbert",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "llama",
        "mistral",
        "phi3",
        "qwen2",
        "qwen3",
        "roberta",
        "smollm3",
    ]
)
"""The families for which `tensor` knows what transformers' initialiser does."""
_NORMS_ADD_ONE = ("gemma", "gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
"""These families' norms multiply by one plus their weight."""


def normal(seed: int, name: str, shape: Shape, deviation: float) -> Floats:
    return _generator(seed, name).standard_normal(shape, np.float32) * np.float32(deviation)


def tensor(config: Any, seed: int, name: str, shape: Shape) -> Floats:
    """A tensor from the distribution that transformers would draw it from."""
    config = config.get_text_config()
    family = config.model_type
    if name.endswith("A_log"):
        return np.log(_generator(seed, name).uniform(0.01, 16, shape)).astype(np.float32)
    if name.endswith("dt_bias"):
        return np.ones(shape, np.float32)
    is_drawn = family == "gpt_oss" and name.endswith(("sinks", "router.bias"))
    if name.endswith("bias") and not is_drawn:
        return np.zeros(shape, np.float32)
    if len(shape) == 1 and not is_drawn:
        adds_one = family in _NORMS_ADD_ONE and not name.endswith("linear_attn.norm.weight")
        return np.full(shape, 0 if adds_one else 1, np.float32)
    deviation = _deviation(config)
    if family == "gpt2" and name.endswith("c_proj.weight"):
        deviation /= math.sqrt(2 * config.num_hidden_layers)
    values = normal(seed, name, shape, deviation)
    padded = (
        "embed_tokens",
        "embed_tokens_per_layer",
        "word_embeddings",
        *(["position_embeddings"] if family == "roberta" else []),
    )
    if name.removesuffix(".weight").endswith(padded) and config.pad_token_id is not None:
        values[config.pad_token_id] = 0
    return values


def grown(config: Any, seed: int, name: str, old: NDArray[Any], rows: int) -> Floats:
    """`old` with rows for added tokens. They start near the mean row, so predictions barely change."""
    old = old.astype(np.float32, copy=False)
    noise = normal(seed, name, (rows - len(old), *old.shape[1:]), _deviation(config))
    return np.concatenate([old, old.mean(axis=0, dtype=np.float64).astype(np.float32) + noise])


def lora_factor(seed: int, name: str, shape: Shape, deviation: float | None = None) -> Floats:
    """`lora_A` [rank, inputs], uniform unless it has a `deviation`, or `lora_B` [outputs, rank]."""
    if ".lora_B." in name:
        return np.zeros(shape, np.float32)
    if deviation is not None:
        return normal(seed, name, shape, deviation)
    bound = 1 / math.sqrt(shape[1])
    return _generator(seed, name).uniform(-bound, bound, shape).astype(np.float32)


def _deviation(config: Any) -> float:
    return getattr(config.get_text_config(), "initializer_range", None) or 0.02


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])])
