"""The commands, and how a user's mistake ends the program."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from crosstune.console import printable, show_messages
from crosstune.errors import UserError

COMMANDS = {
    "train": ("train:train", "Train, and write output_dir."),
    "evaluate": ("train:evaluate", "Print the evaluation loss and metrics, as JSON."),
    "inspect": ("train:inspect", "Show what would be trained on. Loads no weights."),
    "plan": ("plan:plan", "Size a run: parameters, memory, tokens and steps. Loads no weights."),
    "generate": ("generate:generate", "Stream a model's reply to a prompt."),
    "predict": ("predict:predict", "Print a classifier's label for each row of a file."),
    "export": ("export:export", "Turn a checkpoint or an adapter into a plain Hugging Face folder."),
    "plugins": ("plugins:plugins", "List the registry, and the plugins that failed to load."),
}

app = typer.Typer(
    help="Fine-tune Hugging Face language models on PyTorch or JAX.",
    epilog="Example: crosstune train --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset chats.jsonl",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"crosstune {version('crosstune')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _lazy(reference: str) -> Callable[[typer.Context], None]:
    """A command's flags are config keys, which depend on the trainer, so it parses its own arguments."""

    def command(context: typer.Context) -> None:
        module, _, function = reference.partition(":")
        arguments = ["--help" if argument == "-h" else argument for argument in context.args]
        status = getattr(importlib.import_module(f"crosstune.cli.{module}"), function)(arguments)
        raise typer.Exit(status or 0)

    return command


for _name, (_reference, _about) in COMMANDS.items():
    _settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(_name, help=_about, add_help_option=False, context_settings=_settings)(_lazy(_reference))


def main(arguments: list[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    debug = "--debug" in given
    if not debug:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_messages()
    try:
        app([argument for argument in given if argument != "--debug"], prog_name="crosstune")
    except UserError as error:
        if debug:
            traceback.print_exc()
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
