"""LoRA teaches SmolVLM to say the count, colour and kind of some shapes. This script draws the images.

python examples/shapes.py [torch|jax]
"""

import random
import sys

from PIL import Image, ImageDraw

import crosstune

COLOURS = ["red", "green", "blue", "orange", "purple"]
SIDES = {"triangle": 3, "square": 4, "circle": 64}
CORNERS = [(x, y) for x in (64, 192) for y in (64, 192)]


def rows(count, seed):
    generator = random.Random(seed)
    for _ in range(count):
        number, colour, shape = (
            generator.randint(1, 4),
            generator.choice(COLOURS),
            generator.choice(list(SIDES)),
        )
        image = Image.new("RGB", (256, 256), "white")
        for x, y in generator.sample(CORNERS, number):
            bounds = x + generator.randint(-15, 15), y + generator.randint(-15, 15), generator.randint(30, 45)
            ImageDraw.Draw(image).regular_polygon(bounds, SIDES[shape], fill=colour)
        yield {"image": image, "question": "What do you see?", "answer": f"{colour} {shape} x{number}"}


CONFIG = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "dataset": list(rows(48, seed=0)),
    "eval_dataset": list(rows(20, seed=1)),
    "max_image_pixels": 512 * 512,  # One tile, where the default is 17.
    "lora_r": 16,
    "learning_rate": 1e-3,
    "batch_size": 4,
    "num_train_epochs": 3,
    "eval_reward_funcs": ["exact_match"],
    "eval_max_new_tokens": 8,
    "precision": "fp32",
    "save_steps": 0,
}

if __name__ == "__main__":
    backend = sys.argv[1] if sys.argv[1:] else "torch"
    crosstune.train(CONFIG, backend=backend, output_dir=f"runs/shapes-{backend}", overwrite_output_dir=True)
