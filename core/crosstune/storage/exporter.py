"""The contract of an export format other than a Hugging Face folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs

from crosstune.data.chat.template import ChatTemplate
from crosstune.data.chat.turns import find_turn_markers
from crosstune.data.examples import Chat, Message


@attrs.frozen
class ExportedModel:
    """What an exporter is given."""

    folder: Path
    """The merged model in fp32, as a Hugging Face folder. It is temporary, and may be changed."""
    name: str
    """That of the output folder."""
    dtype: str
    """One of the exporter's `dtypes`."""
    tokenizer: Any
    """None if the model has none."""
    template_kwargs: Mapping[str, Any]
    """The run's `chat_template_kwargs`."""

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text from which `crosstune generate` would reply. A chat that can't be is a `UserError`."""
        template = ChatTemplate(self.tokenizer, self.template_kwargs)
        return template.render(Chat(messages), prompt=True) + find_turn_markers(template).missing_prompt


class Exporter(Protocol):
    """An entry in the category `exporter`. It is built before any weights are read."""

    dtypes: Sequence[str]
    """The first is the default."""

    def write(self, model: ExportedModel, folder: Path) -> str:
        """Fill the empty `folder`. Gives Markdown for the model card, on how to load the result."""
