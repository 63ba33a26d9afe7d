"""Finds the command that was asked for, runs it, and ends the program on a user's mistake."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from types import SimpleNamespace
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from crosstune.compat.hints import INSTALL_CONVERT
from crosstune.console import printable, show_messages
from crosstune.errors import UserError
from crosstune.registry import plugins
from crosstune.registry.discovery import COMMAND_GROUP, with_commands
from crosstune.registry.entries import Entry, table
from crosstune.registry.registry import use

logger = logging.getLogger(__name__)

QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
"""What matters in these libraries' messages is checked, and said, by crosstune itself."""

_EPILOG = """
Example:
  crosstune train --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset chats.jsonl --lora-r 16

`crosstune COMMAND --help` lists a command's keys.
"""


def installed_commands() -> dict[str, Entry]:
    """The `command` entries of the distributions that say they have commands.

    No other plugin is imported, which keeps `--help` quick. To another plugin, the category may mean
    something else.
    """
    plugins.discover(only=(sources := with_commands()))
    entries = [e for e in table.entries.values() if e.category == "command" and e.distribution in sources]
    taken = {entry.name for entry in entries if not entry.yields}
    return {entry.name: entry for entry in entries if not (entry.yields and entry.name in taken)}


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        width = max(map(len, self.commands))
        for name, entry in ctx.obj.items():
            rows = topics.setdefault(entry.metadata.get("topic", "From plugins"), [])
            rows.append((name.ljust(width), printable(str(entry.metadata.get("help", "")))))
        for topic, rows in topics.items():
            with formatter.section(topic):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(_EPILOG)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands and not ctx.resilient_parsing:
            _explain_missing(cmd_name)
        return super().get_command(ctx, cmd_name)


class _Command(TyperCommand):
    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        from crosstune.cli.complete import completions

        words = completions(ctx.obj[self.name], ctx.args, incomplete)
        return [SimpleNamespace(value=word, type="plain", help=None) for word in words]


def _explain_missing(name: str) -> None:
    if name == "convert":
        logger.warning("There is no command %r. %s", name, INSTALL_CONVERT)
    for hint in plugins.why_missing():
        logger.warning("There is no command %r. %s", name, hint)
    for entry in table.named("command", name):
        logger.warning("%s has this command, but no entry point in `%s`.", entry.origin, COMMAND_GROUP)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"crosstune {version('crosstune')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fine-tune Hugging Face language models on PyTorch or JAX."""


def _run(context: typer.Context) -> None:
    """A command's flags may be config keys, which depend on the trainer, so it parses its own arguments."""
    command = use(context.obj[context.info_name])
    raise typer.Exit(command(["--help" if word == "-h" else word for word in context.args]) or 0)


def _app(commands: Mapping[str, Entry]) -> typer.Typer:
    app = typer.Typer(
        cls=_Group,
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "obj": commands},
    )
    unparsed = {"allow_extra_args": True, "ignore_unknown_options": True}
    for name, entry in commands.items():
        about = str(entry.metadata.get("help", ""))
        app.command(name, cls=_Command, help=about, add_help_option=False, context_settings=unparsed)(_run)
    return app


def main(arguments: list[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    debug = "--debug" in given
    if not debug:
        for name, value in QUIET.items():
            os.environ.setdefault(name, value)
        # Importing PEFT makes it advise `trust_remote_code`, for a kernel that is never used here.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        if not sys.warnoptions:
            warnings.simplefilter("ignore", FutureWarning)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_messages()
    words = [argument for argument in given if argument != "--debug"]
    if debug and words[:1] == ["train"]:  # It may start itself again, once for each device.
        words.append("--debug")
    try:
        _app(installed_commands())(words, prog_name="crosstune")
    except UserError as error:
        if debug:
            traceback.print_exc()
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
