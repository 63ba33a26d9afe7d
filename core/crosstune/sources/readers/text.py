"""Plain text: a row for each line, paragraph or file."""

from collections.abc import Iterator
from itertools import groupby

from crosstune.errors import RowError
from crosstune.sources.file import SourceFile
from crosstune.sources.limits import MAX_ROW_CHARACTERS, fault_in_text, too_large


def read_text(file: SourceFile) -> Iterator[tuple[str, str | RowError]]:
    if file.text_unit == "line":
        for number, line in file.lines():
            if line.strip():
                yield f"line {number}", fault_in_text(line) or line.removesuffix("\n")
    elif file.text_unit == "paragraph":
        for filled, lines in groupby(file.lines(), key=lambda numbered: bool(numbered[1].strip())):
            if filled:
                where, text = _joined(lines)
                yield where, text.removesuffix("\n") if isinstance(text, str) else text
    else:
        where, text = _joined(file.lines())
        if isinstance(text, RowError) or text.strip():
            yield where, text


def _joined(lines: Iterator[tuple[int, str]]) -> tuple[str, str | RowError]:
    parts: list[str] = []
    first = size = 0
    for number, line in lines:
        first = first or number
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            return f"line {first}", RowError(f"{too_large()} `text_unit: line` does that.")
        if fault := fault_in_text(line):
            return f"line {number}", fault
        parts.append(line)
    return f"line {first}", "".join(parts)
