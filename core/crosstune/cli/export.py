"""`crosstune export`"""

from collections.abc import Sequence

from crosstune.cli.help import keys_text, parse_arguments
from crosstune.errors import UserError
from crosstune.storage.export import ExportOptions, export

ABOUT = "SOURCE is a checkpoint, an adapter or a run's output. LoRA is merged."


def command(arguments: Sequence[str]) -> None:
    usage = "export SOURCE --output-dir DIR"
    source, flags = parse_arguments(arguments, usage, ABOUT, keys_text(ExportOptions))
    if source is None:
        raise UserError(f"Say what to export: crosstune {usage}")
    export(source, ExportOptions(**flags))
