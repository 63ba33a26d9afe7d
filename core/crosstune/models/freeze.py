"""Which tensors the patterns of `freeze` leave as they are."""

import re
from collections.abc import Mapping, Sequence

import attrs

from crosstune.errors import UserError
from crosstune.models.adapter import ROWS, Adapter
from crosstune.models.targets import PREFIX

Names = Mapping[str, Sequence[str]]
"""For each tensor that an engine holds, some of its stored names."""


@attrs.frozen
class Freeze:
    """Regular expressions, searched in stored names. A leading `!` exempts, and the last match wins."""

    patterns: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        for pattern in self.patterns:
            if not pattern.removeprefix("!"):
                raise UserError('`freeze` has an empty pattern. Remove it, or write "." for every tensor.')
            try:
                re.compile(pattern.removeprefix("!"))
            except re.error as error:
                raise UserError(
                    f"`freeze` has '{pattern}', which is no regular expression: {error}."
                ) from None
        if self.patterns and self.patterns[0].startswith("!"):
            raise UserError(
                f"`freeze` starts with '{self.patterns[0]}', which exempts from nothing. To train only what "
                'you exempt, put "." first.'
            )

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def among(self, stored: Names, tied: Names, adapter: Adapter | None, *, strict: bool = True) -> set[str]:
        """Those of the tensors that would otherwise train.

        One may be `stored` in several parts, as experts are. It also answers to the names that are `tied` to
        it. Unless `strict`, the names are only a guess, and nothing is an error.
        """
        tied = _tied_in(adapter) if adapter else tied
        verdicts = {
            own: {part: self._freezes([part, *tied.get(own, ())]) for part in parts}
            for own, parts in stored.items()
        }
        frozen = {own for own, parts in verdicts.items() if all(parts.values())}
        if not strict:
            return frozen
        names = sorted({name for own, parts in stored.items() for name in (*parts, *tied.get(own, ()))})
        for pattern in self.patterns:
            if not any(_finds(pattern, name) for name in names):
                examples = sorted({names[0], names[len(names) // 2], names[-1]})
                raise UserError(
                    f"`freeze` has '{pattern}', which matches no tensor that this run would train. Those "
                    f"have names such as {', '.join(examples)}."
                )
        for own, parts in verdicts.items():
            if own not in frozen and any(parts.values()):
                raise UserError(
                    f"`freeze` matches {max(parts, key=parts.__getitem__)} but not "
                    f"{min(parts, key=parts.__getitem__)}, and the two train as one tensor. Freeze both or "
                    "neither."
                )
        if len(frozen) == len(stored):
            raise UserError(
                '`freeze` leaves nothing to train. Exempt something at its end, as "!lm_head" does.'
            )
        return frozen

    def _freezes(self, names: Sequence[str]) -> bool:
        found = [pattern for pattern in self.patterns if any(_finds(pattern, name) for name in names)]
        return bool(found) and not found[-1].startswith("!")


def _finds(pattern: str, name: str) -> bool:
    return re.search(pattern.removeprefix("!"), name) is not None


def _tied_in(adapter: Adapter) -> Names:
    modules = adapter.modules
    ends = (".weight", ROWS) if modules.tied else ()
    return {f"{PREFIX}{modules.embedding}{end}": [f"{PREFIX}{modules.output_layer}{end}"] for end in ends}
