"""`crosstune export`"""

from collections.abc import Sequence

from crosstune.cli.flags import parse_flags
from crosstune.cli.help import help_text
from crosstune.errors import UserError
from crosstune.storage.export import ExportOptions
from crosstune.storage.export import export as write


def export(arguments: Sequence[str]) -> None:
    source, flags = parse_flags(arguments)
    if flags.pop("help", False):
        about = (
            "SOURCE is a checkpoint, an adapter or a run's output. LoRA is merged. No framework is needed."
        )
        print(help_text("export SOURCE --output-dir DIR", about, ExportOptions))
    elif source is None:
        raise UserError("Say what to export: crosstune export SOURCE --output-dir DIR")
    else:
        write(source, ExportOptions(**flags))
