"""`crosstune report`"""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from crosstune.cli.help import keys_text, parse_arguments
from crosstune.config.schema import Options, option, options
from crosstune.console import printable
from crosstune.errors import UserError
from crosstune.monitor.report.page import render
from crosstune.monitor.report.runs import read_runs

ABOUT = """\
Writes one HTML file with the runs' curves, rewards, config differences, data and generations.
A RUN is an output_dir."""
_MARK = b"<title>crosstune: "


@options
class ReportOptions(Options):
    """Options"""

    output: str = option(default="report.html", help="The file to write. Only an earlier report is replaced.")


def command(arguments: Sequence[str]) -> None:
    runs = list(takewhile(lambda argument: not argument.startswith("--"), arguments))
    keys = keys_text(ReportOptions)
    _, flags = parse_arguments(arguments[len(runs) :], "report RUN [RUN ...]", ABOUT, keys)
    path = Path(ReportOptions(**flags).output).expanduser()
    if not runs:
        raise UserError("Say which runs to show: crosstune report OUTPUT_DIR [OUTPUT_DIR ...]")
    page = render(read_runs(runs)).encode(errors="backslashreplace")
    try:
        if path.is_file() and (old := path.read_bytes()) and _MARK not in old:
            raise UserError(f"{path} exists and is not a report. Remove it, or choose another `--output`.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise UserError(f"{path} can't be written: {error.strerror}. Choose another `--output`.") from error
    print(printable(str(path)))
