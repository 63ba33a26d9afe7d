"""GRPO teaches a small model to read three facts and answer in one word. This script generates the rows.

python examples/grpo_one_word.py [torch|jax]
"""

import random
import re
import sys

import crosstune

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo"]
CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Rome", "Delhi", "Berlin", "Madrid", "Sydney"]


def rows(count, seed):
    generator = random.Random(seed)
    for _ in range(count):
        homes = list(zip(generator.sample(NAMES, 3), generator.sample(CITIES, 3), strict=True))
        facts = " ".join(f"{name} lives in {city}." for name, city in homes)
        name, city = generator.choice(homes)
        question = f"{facts} Where does {name} live? Answer with one word."
        yield {"prompt": [{"role": "user", "content": question}], "city": city}


def one_word(completions, city):
    """The task itself: the reply is the city, and nothing else."""
    return [words(reply) == [each] for reply, each in zip(completions, city, strict=True)]


def on_the_way(completions, city):
    """The untrained model hardly ever does that, so the right city among fewer words earns a part."""
    return [
        (set(said) & set(CITIES) == {each}) / max(len(said), 1)
        for said, each in zip(map(words, completions), city, strict=True)
    ]


def words(reply):
    return re.findall(r"\w+", reply[0]["content"])


CONFIG = {
    "trainer": "grpo",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dataset": list(rows(400, seed=0)),
    "eval_dataset": list(rows(100, seed=1)),
    "reward_funcs": [one_word, on_the_way],
    "reward_weights": [0.5, 0.5],
    "batch_size": 32,
    "num_generations": 8,
    "num_generations_eval": 1,
    "max_completion_length": 10,
    "learning_rate": 3e-5,
    "max_steps": 40,
    "eval_steps": 10,
    "precision": "fp32",
    "save_steps": 0,
    "log_completions": True,
}

if __name__ == "__main__":
    backend = sys.argv[1] if sys.argv[1:] else "torch"
    crosstune.train(CONFIG, backend=backend, output_dir=f"runs/one-word-{backend}", overwrite_output_dir=True)
