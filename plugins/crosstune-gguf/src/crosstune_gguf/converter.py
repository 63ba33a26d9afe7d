"""Finds and runs llama.cpp's own converter, which knows each family's tensors and tokenizer."""

import shutil
import subprocess
import sys
from pathlib import Path

from crosstune import UserError

SCRIPT = "convert_hf_to_gguf.py"
OUTTYPES = {"fp16": "f16", "q8_0": "q8_0", "bf16": "bf16", "fp32": "f32"}
"""The converter's name for each dtype."""

_HINTS = {
    "ModuleNotFoundError": 'Install what it imports: pip install "./plugins/crosstune-gguf[converter]"',
    "pre-tokenizer was not recognized": "llama.cpp knows only the tokenizers of published models.",
    "is not supported": "A newer llama.cpp may know this family.",
}
_LINES_SHOWN = 6


def find_converter(given: str | None) -> Path:
    """`given` is the script or its folder. Without it, the script is on the PATH."""
    if given is None:
        if found := shutil.which(SCRIPT):
            return Path(found).resolve()
    elif (script := Path(given).expanduser()).is_file() or (script := script / SCRIPT).is_file():
        return script.resolve()
    raise UserError(
        f"GGUF is written by llama.cpp's {SCRIPT}, which is not {f'at {given}' if given else 'on the PATH'}. "
        "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, and then put that folder on the "
        "PATH, or give `--format '{name: gguf, converter: llama.cpp}'`."
    )


def convert(script: Path, model: Path, file: Path, *, name: str, outtype: str) -> None:
    flags = ["--outfile", str(file), "--outtype", outtype, f"--model-name={name}"]
    done = subprocess.run(
        [sys.executable, script, model, *flags], capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode == 0 and file.is_file():
        return
    ending = "\n".join(f"  {line}" for line in done.stderr.splitlines()[-_LINES_SHOWN:])
    hint = next((f"{hint}\n" for sign, hint in _HINTS.items() if sign in ending), "")
    raise UserError(
        f"{script} wrote no model (exit status {done.returncode}). It ended with:\n{ending}\n{hint}"
        "Without `--format`, the export is a Hugging Face folder, which needs no converter."
    )
