"""Peak memory of one epoch, for some images and for ten times as many.

    python benchmarks/image_memory.py [torch|jax]

The model is SmolVLM's, cut to one narrow layer on each side, so that the data is what shows.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

NARROW = {"num_hidden_layers": 1, "hidden_size": 36, "intermediate_size": 64, "num_attention_heads": 3}
CONFIG = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "from_scratch": True,
    "model_overrides": {"vision_config": NARROW, "text_config": NARROW | {"head_dim": 12}},
    "max_image_pixels": 512 * 512,
    "freeze_projector": True,
    "num_train_epochs": 1,
    "save_steps": 0,
    "backend": sys.argv[1] if sys.argv[1:] else "torch",
}

for count in (64, 640):
    with tempfile.TemporaryDirectory() as folder:
        random, lines = np.random.default_rng(0), []
        for number in range(count):
            Image.fromarray(random.integers(256, size=(480, 640, 3), dtype=np.uint8)).save(
                f"{folder}/{number}.jpg"
            )
            lines.append(
                json.dumps({"image": f"{number}.jpg", "question": "What is it?", "answer": "Noise."})
            )
        Path(folder, "rows.jsonl").write_text("\n".join(lines))
        Path(folder, "run.json").write_text(json.dumps(CONFIG | {"dataset": "rows.jsonl"}))
        command = [sys.executable, "-m", "crosstune", "train", "run.json"]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"The run on {count} images failed.")
        print(f"{count} images: {usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB")
