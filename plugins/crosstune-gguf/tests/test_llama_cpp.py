"""The real converter, and llama.cpp itself. These skip unless both are on the PATH."""

import shutil
import subprocess

import pytest

import crosstune
from crosstune.testing import tiny_model

PROGRAMS = ("convert_hf_to_gguf.py", "llama-completion")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"needs llama.cpp's {PROGRAMS}")

ANSWERS = {"Peru?": "Lima, by the sea", "Chad?": "It is N'Djamena!"}


def test_llama_cpp_gives_an_adapter_s_greedy_answers(cli):
    from transformers import AutoTokenizer

    try:  # llama.cpp knows only published tokenizers.
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("needs SmolLM2's tokenizer, from huggingface.co")
    base = tiny_model("base", vocab_size=len(tokenizer), hidden_size=128, intermediate_size=128)
    tokenizer.save_pretrained(base)
    rows = [{"question": question, "answer": answer} for question, answer in ANSWERS.items()]
    keys = {"lora_r": 16, "learning_rate": 5e-3, "max_steps": 60, "save_steps": 0, "precision": "fp32"}
    crosstune.train(model=base, dataset=rows, output_dir="out", backend="torch", **keys)

    for dtype in ("f16", "q8_0"):
        status, _, err = cli("export", "out", "--output-dir", dtype, "--format", "gguf", "--dtype", dtype)
        assert status == 0, err
        for question, answer in ANSWERS.items():
            flags = f"--model {dtype}/{dtype}-{dtype}.gguf --jinja --single-turn --temp 0 -n 20 -t 1"
            command = ["llama-completion", *flags.split(), "--no-display-prompt", "--prompt", question]
            done = subprocess.run(
                command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True
            )
            assert done.stdout.strip() == f"{answer} [end of text]"
            assert cli("generate", "--model", "out", "--prompt", question)[1].strip() == answer
