"""GRPO teaches a small model to look up what it can't know. This script generates the rows.

python examples/grpo_tool.py [torch|jax]

Only the final answer is rewarded. The model was never trained on tools, so each prompt shows one exchange
that uses the tool, and the model copies that often enough to learn from. The held-out items are new to it.
"""

import sys
import zlib

import crosstune

THINGS = [
    "apples",
    "pens",
    "cups",
    "hats",
    "nails",
    "coins",
    "books",
    "eggs",
    "shoes",
    "forks",
    "maps",
    "keys",
]
OTHER_THINGS = ["pears", "bolts", "socks", "plates", "candles", "towels", "drums", "ropes"]
COLOURS = ["", "red ", "green ", "small ", "old "]


def stock(item: str) -> int:
    """Count an item in the shop.

    Args:
        item: Its name.
    """
    return 10 + zlib.crc32(item.encode()) % 90


def asking(item):
    return {"role": "user", "content": f"How many {item} are in stock?"}


def rows(things):
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": "chairs"}}}
    shown = [
        asking("chairs"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "stock", "content": str(stock("chairs"))},
        {"role": "assistant", "content": str(stock("chairs"))},
    ]
    items = [colour + thing for thing in things for colour in COLOURS]
    return [{"prompt": [*shown, asking(item)], "answer": str(stock(item))} for item in items]


CONFIG = {
    "trainer": "grpo",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "chat_template": "chatml",  # The model's own shows no tools.
    "dataset": rows(THINGS),
    "eval_dataset": rows(OTHER_THINGS),
    "tools": [stock],
    "reward_funcs": ["exact_match"],
    "batch_size": 16,
    "num_generations": 8,
    "num_generations_eval": 1,
    "max_tool_calling_iterations": 1,
    "max_completion_length": 56,
    "learning_rate": 3e-5,
    "max_steps": 12,
    "eval_steps": 6,
    "precision": "fp32",
    "save_steps": 0,
    "log_completions": True,
}

if __name__ == "__main__":
    backend = sys.argv[1] if sys.argv[1:] else "torch"
    crosstune.train(CONFIG, backend=backend, output_dir=f"runs/tool-{backend}", overwrite_output_dir=True)
