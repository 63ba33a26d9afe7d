"""Fine-tunes a chat model on chat.yaml, and asks it the same question before and after."""

import argparse
import subprocess
import sys

QUESTION = "What is crosstune?"  # No training row asks it in these words.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="auto")
backend = parser.parse_args().backend


def crosstune(*arguments: str) -> str:
    command = [sys.executable, "-m", "crosstune", *arguments, "--backend", backend]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return sys.exit(done.returncode) if done.returncode else done.stdout.strip()


def answer(model: str) -> str:
    return crosstune("generate", "--model", model, "--prompt", QUESTION, "--max-new-tokens", "40")


before = answer("HuggingFaceTB/SmolLM2-135M-Instruct")
crosstune("train", "examples/chat.yaml", "--overwrite-output-dir")
print(f"\n{QUESTION}\n  before: {before}\n  after:  {answer('runs/chat')}")
