"""CoNLL files: a line for each word, and a blank line after each sentence, which is a row."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from crosstune import RowError

_SPACE = " \t\r\n"
"""Any other kind, such as a no-break space, may be a word."""
_METADATA = re.compile(r"#\s*[\w.:-]+( \w+)? =")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def fields(self) -> list[str]:
        separator = " *\t[\t ]*" if "\t" in self.text.strip(_SPACE) else "[\t ]+"
        return re.split(separator, self.text.strip(_SPACE))


class Conll:
    """The word is in the first column and its tag in the last. The first sentence says how many there are."""

    advice = "Give each word all of them, with tabs between them if a word holds a space."

    def __call__(self, file: Any) -> Iterator[tuple[str, Any]]:
        names: Sequence[str] = ()
        for lines in _sentences(file):
            if not (lines := self.words(lines, file)):
                continue
            table = [self.fields(line) for line in lines]
            names = names or self.names(table)
            if odd := [pair for pair in zip(lines, table, strict=True) if len(pair[1]) != len(names)]:
                line, fields = odd[0]
                fault = f"The line has {len(fields)} columns and the file {len(names)}: {fields[:12]}."
                yield f"line {line.number}", RowError(f"{fault} {self.advice}")
            else:
                columns = map(list, zip(*table, strict=True))
                yield f"line {lines[0].number}", dict(zip(names, columns, strict=True))

    def fields(self, line: Line) -> list[str]:
        return line.fields

    def words(self, lines: list[Line], file: Any) -> list[Line]:
        """Without the marks of documents, and the comments that come before a sentence."""
        lines = [line for line in lines if line.fields[0] != "-DOCSTART-"]
        while lines and _is_comment(lines[0], lines[-1]):
            file.note("comment lines skipped", f"line {lines.pop(0).number}")
        return lines

    def names(self, table: list[list[str]]) -> Sequence[str]:
        width = len(table[0])
        numbered = [f"column_{number}" for number in range(1, width + 1)]
        if width > 2 and all(fields[0] == str(number) for number, fields in enumerate(table, 1)):
            return numbered  # Files that number their words agree on nothing else, so the user must choose.
        if width == 4:
            return ["tokens", "pos_tags", "chunk_tags", "ner_tags"]
        return ["tokens", *numbered[1:-1], "tags"][:width]

    def fingerprint_parts(self) -> list[Any]:
        """The rows depend on nothing but the file. Saying so lets their tokens be cached."""
        return []


class ConllU(Conll):
    """Universal Dependencies' ten columns."""

    advice = "CoNLL-U has tabs between its columns. For another layout, set `format: conll`."

    def fields(self, line: Line) -> list[str]:
        return line.text.rstrip(_SPACE).split("\t")

    def words(self, lines: list[Line], file: Any) -> list[Line]:
        """A range such as 1-2 repeats the words that follow it, and a node such as 8.1 is not in the text."""
        return [line for line in lines if not re.match(r"#|\d+[-.]\d+\t", line.text)]

    def names(self, table: list[list[str]]) -> Sequence[str]:
        return ["id", "tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]


def _sentences(file: Any) -> Iterator[list[Line]]:
    for filled, lines in groupby(map(Line._make, file.lines()), lambda line: bool(line.text.strip(_SPACE))):
        if filled:
            yield list(lines)


def _is_comment(line: Line, last: Line) -> bool:
    """`#` is also a word, and then its line is laid out as the sentence's last."""
    is_alike = len(line.fields) == len(last.fields) and ("\t" in line.text) == ("\t" in last.text)
    return line.text.startswith("#") and bool(_METADATA.match(line.text) or not is_alike)
