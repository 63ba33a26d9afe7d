"""What a trainer makes of a row: a description of the text and of what in it is to be learned.

A trainer never tokenises. It returns an `Example`, and the core tokenises many at once, finds the
targets, applies `max_length` and counts whatever it cuts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs
from numpy.typing import ArrayLike

Row = Mapping[str, Any]
Message = Mapping[str, Any]


@attrs.frozen
class Text:
    """Plain text. Every token is a target, and so is the one EOS that ends it."""

    text: str


@attrs.frozen
class Completion:
    """Two strings, joined as they are. The tokens that touch `completion` are the targets."""

    prompt: str
    completion: str


@attrs.frozen
class Chat:
    """A conversation, rendered by the chat template. The assistant's turns are the targets."""

    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] = attrs.field(factory=dict)
    prompt_messages: int = 0
    """This many leading messages are the prompt: context only, under `completion_only_loss`."""


@attrs.frozen
class Tokens:
    """Token ids, taken as they are. `labels[i]` is -100 where token `i` is not a target."""

    input_ids: ArrayLike
    labels: ArrayLike | None = None
    token_values: Mapping[str, ArrayLike] = attrs.field(factory=dict)
    """Named arrays with an entry for each token. `loss` gets the entries of the targets."""
    token_type_ids: ArrayLike | None = None
    """The segment of each token, for a model such as BERT that tells the two texts of a pair apart."""


@attrs.frozen
class Document:
    """A text, or a pair of texts, to be classified: tokenised as `tokenizer(text, pair)`, with no targets."""

    text: str
    pair: str | None = None


@attrs.frozen
class Words:
    """Words, each with a class or -100, for `head = "tags"`. A word's first token is its target."""

    words: Sequence[str]
    labels: ArrayLike
    word_values: Mapping[str, ArrayLike] = attrs.field(factory=dict)
    """Named arrays with an entry for each word. `loss` gets the entries of the targets."""

    @property
    def text(self) -> str:
        """What is tokenised, so that each word has the tokens that it has in running text."""
        return " ".join(self.words)


Content = Text | Completion | Chat | Tokens | Document | Words


@attrs.frozen(init=False)
class Example:
    """The contents that make one sample: one sequence each, always in the same micro-batch.

    `Example(chosen, rejected, margin=0.5)` is a pair. Keywords are numbers or arrays that reach `loss`.
    """

    contents: tuple[Content, ...]
    values: Mapping[str, ArrayLike]

    def __init__(self, *contents: Content, **values: ArrayLike) -> None:
        object.__setattr__(self, "contents", contents)
        object.__setattr__(self, "values", values)

    def with_values(self, **values: ArrayLike) -> Self:
        """This example with more named values."""
        return type(self)(*self.contents, **{**self.values, **values})
