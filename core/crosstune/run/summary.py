"""The lines that end a run."""

import shlex

from crosstune.config.schema import own_value
from crosstune.models.base import BASE_CONFIG
from crosstune.models.heads import Head
from crosstune.monitor.scores import described
from crosstune.registry import Registry
from crosstune.run.options import TrainerConfig
from crosstune.run.run import Run
from crosstune.storage.card import CARD


def closing_summary(run: Run, url: str, head: Head) -> str:
    """How the run ended, and the commands that a user is likely to want next."""
    done = f"Done: {run.step} step{'' if run.step == 1 else 's'}."
    ending = f"Stopped at step {run.step}: {run.stop_reason}." if run.stop_reason else done
    lines = [f"{ending} The model is in {url}."]
    if scores := ({} if run.loss is None else {"loss": run.loss}) | dict(run.evaluation):
        lines.append(f"Latest: {', '.join(described(scores))}.")

    folder, commands = shlex.quote(url), []
    if head.command and "://" not in url:
        commands.append(head.command.format(folder))
    if run.config.lora_r is not None:
        lines += _adapter_notes(run.config)
        commands.append(f"{_export(url, 'merged')} --dtype auto")
    elif run.config.save_dtype == "fp32" and not run.config.from_scratch:
        commands.append(f"{_export(url, 'export')} --dtype auto")
    if head.predicts_tokens:
        formats = Registry.list_implementations("exporter")
        commands += [f"{_export(url, name)} --format {name}" for name in formats]
    commands.append(f"report {folder}")
    return "\n".join([*lines, "Next:", *(f"  crosstune {command}" for command in commands)])


def _export(url: str, suffix: str) -> str:
    return shlex.join(["export", url, "--output-dir", f"{url.rstrip('/')}-{suffix}"])


def _adapter_notes(config: TrainerConfig) -> list[str]:
    """What keeps other tools from loading this adapter in the usual way."""
    notes = []
    if config.lora_token_rows or config.modules_to_save:
        held = "token rows" if config.lora_token_rows else "whole modules"
        notes.append(
            f"The adapter holds {held}, which vLLM refuses: serve what `export` writes. Before `PeftModel` "
            f"loads it, call `resize_token_embeddings` with the `vocab_size` in {BASE_CONFIG}, as {CARD} "
            "does."
        )
    if own_value(config, "use_dora"):
        notes.append("vLLM refuses DoRA: serve what `export` writes.")
    if config.model_overrides:
        notes.append(
            f"Other tools would miss `model_overrides` under an adapter. Use `export`, or load it as {CARD} "
            "does."
        )
    return notes
