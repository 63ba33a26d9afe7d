"""GRPO teaches a small model to answer a question from three facts. This script generates the rows.

python examples/grpo_reading.py [torch|jax]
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
        question = f"{facts} Who lives in {city}?"
        yield {"prompt": [{"role": "user", "content": question}], "name": name}


def right_person(completions, name):
    """The reply names that person, and nobody else."""
    named = [set(re.findall(r"\w+", reply[0]["content"])) & set(NAMES) for reply in completions]
    return [found == {right} for found, right in zip(named, name, strict=True)]


CONFIG = {
    "trainer": "grpo",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dataset": list(rows(400, seed=0)),
    "eval_dataset": list(rows(100, seed=1)),
    "reward_funcs": [right_person],
    "batch_size": 32,
    "num_generations": 8,
    "num_generations_eval": 1,
    "max_completion_length": 8,
    "learning_rate": 3e-5,
    "max_steps": 50,
    "eval_steps": 25,
    "precision": "fp32",
    "save_steps": 0,
    "log_completions": True,
}

if __name__ == "__main__":
    backend = sys.argv[1] if sys.argv[1:] else "torch"
    crosstune.train(CONFIG, backend=backend, output_dir=f"runs/reading-{backend}", overwrite_output_dir=True)
