"""A tiny model that calls tools, with a tool, an environment and a reward for it."""

import json

from safetensors.numpy import load_file, save_file

from crosstune.testing import tiny_model, tiny_tokenizer

CALLS = [
    {"name": "add", "arguments": {"a": 1, "b": 2}},
    {"name": "add", "arguments": {"a": 1, "b": "x"}},
    {"name": "launch", "arguments": {}},
]


def talker(folder):
    """A random model that mostly says a, b, ab, one of three tool calls, or one of its two end tokens."""
    tokenizer = tiny_tokenizer()
    added = ["ab", *(f"<tool_call>{json.dumps(call)}</tool_call>" for call in CALLS)]
    tokenizer.add_tokens(added)
    tiny_model(
        folder, vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=False, eos_token_id=[2, 0]
    )
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    # One channel is much the same at every position, and acts as the head's bias.
    weights["model.embed_tokens.weight"][:, 0] = 1.0
    weights["lm_head.weight"][:, 0] = 0.0
    favoured = {
        **dict.fromkeys(added[1:], 1.7),
        "a": 2.0,
        "b": 2.0,
        "ab": 1.8,
        "<|im_end|>": 1.8,
        "<|endoftext|>": 1.7,
    }
    weights["lm_head.weight"][tokenizer.convert_tokens_to_ids(list(favoured)), 0] = list(favoured.values())
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def letters(completion_ids, letter):
    """Few groups have equal scores."""
    return [sum(ids) % 7 / 7 + (each == "a") for ids, each in zip(completion_ids, letter, strict=True)]


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    return a + b


class Till:
    made = 0

    def __init__(self):
        Till.made += 1

    def reset(self, **row):
        self.row, self.total = row, 0
        return " Use the till."

    def add(self, a: int, b: int) -> int:
        """Add.

        Args:
            a: One.
            b: Two.
        """
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total
