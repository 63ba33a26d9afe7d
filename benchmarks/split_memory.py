"""The activations that a torch rank keeps for the backward pass, with one sequence split over the ranks.

    python benchmarks/split_memory.py
    torchrun --standalone --nproc-per-node 2 benchmarks/split_memory.py

It counts the bytes of every tensor that autograd saves, apart from the weights, in a step with LoRA.
"""

import os

import numpy as np
import torch
from jobs import CHAT_MODEL

import crosstune

TOKENS = 1024

ranks = int(os.environ.get("WORLD_SIZE", 1))
settings = {"lora_r": 16, "precision": "fp32", "gradient_checkpointing": False, "max_length": TOKENS}
learner = crosstune.load({"model": CHAT_MODEL, "backend": "torch", "context_parallel": ranks, **settings})
weights = {each.untyped_storage().data_ptr() for each in learner.model.parameters()}
saved: dict[int, int] = {}


def count(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in weights:
        saved[storage.data_ptr()] = storage.nbytes()
    return tensor


with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
    result = learner.step([{"input_ids": np.random.default_rng(0).integers(100, 40_000, TOKENS).tolist()}])
print(f"{sum(saved.values()) / 1e6:,.0f} MB, loss {result.loss:.6f}, gradient norm {result.grad_norm:.6f}")
