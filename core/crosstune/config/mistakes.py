"""Gathers a config's mistakes, so that one run shows them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from crosstune.errors import UserError


class Mistakes:
    def __init__(self) -> None:
        self._errors: list[UserError] = []

    def add(self, message: str) -> None:
        self._errors.append(UserError(message))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A `UserError` ends the block, and is kept for `refuse`."""
        try:
            yield
        except UserError as error:
            self._errors.append(error)

    def refuse(self) -> None:
        """Raise one error with a line for each mistake, if there is any."""
        if len(self._errors) == 1:
            raise self._errors[0]
        if self._errors:
            raise UserError("\n".join(dict.fromkeys(map(str, self._errors)))) from self._errors[0]
