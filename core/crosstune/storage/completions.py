"""`completions.jsonl`: the replies that an online trainer asks to have logged."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from crosstune.errors import UserError
from crosstune.storage.store import Store, explaining_failure

COMPLETIONS_FILE = "completions.jsonl"
_START = b'{"step": '


def check_completions(store: Store) -> None:
    if not _START.startswith((store.read(COMPLETIONS_FILE) or b"")[: len(_START)]):
        raise UserError(
            f"{store.url} has a {COMPLETIONS_FILE} that crosstune didn't write, and this run would replace "
            "it. Move it, or choose another `--output-dir`."
        )


def start_completions(store: Store, earlier: Store | None, step: int) -> None:
    """Leave in `store` the lines that a run resumed from `earlier` has up to `step`, and no others."""
    lines = ((earlier.read(COMPLETIONS_FILE) if earlier else None) or b"").splitlines(keepends=True)
    whole = (line for line in lines if line.startswith(_START) and line.endswith(b"\n"))
    if kept := b"".join(line for line in whole if json.loads(line)["step"] <= step):
        store.write(COMPLETIONS_FILE, kept)
    elif COMPLETIONS_FILE in store.names():
        store.remove(COMPLETIONS_FILE)


def log_completions(store: Store, step: int, completions: Iterable[Mapping[str, Any]]) -> None:
    if lines := "".join(json.dumps({"step": step, **each}) + "\n" for each in completions):
        with explaining_failure(store):
            store.append(COMPLETIONS_FILE, lines.encode())
