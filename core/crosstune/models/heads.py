"""What sits on a model's body. A backend has the arithmetic of each head, in its own `heads.py`."""

from collections.abc import Iterable
from typing import Any

from crosstune.data.samples import Sample
from crosstune.errors import UserError
from crosstune.models.configs import auto_tables


class Head(str):
    """Equal to its name, which is what a trainer declares and the feature that a backend must have."""

    noun: str
    task: str
    """transformers' word for it, as in `LlamaFor<task>`."""
    auto_table: str
    """The table in transformers that gives each family's class."""
    peft_task: str
    predicts_tokens = False
    """Its output layer is the vocabulary's, which is pretrained. Any other head may start new."""
    pools = False
    """It gives one output for each sequence, and not one for each target."""
    tags = False
    """A target is the class of its own token, and is not predicted from the token before."""
    command: str | None = None
    """The arguments of `crosstune` that use a saved model."""

    @property
    def auto_class(self) -> str:
        return f"AutoModelFor{self.task}"

    def classes(self, config: Any) -> dict[str, str]:
        """The transformers classes that give a model of this config this head, each with its auto class."""
        name = getattr(auto_tables(), self.auto_table).get(config.model_type)
        return {name: self.auto_class} if name else {}

    def architecture(self, config: Any) -> str | None:
        """The class that is trained and saved: that of the checkpoint, if it has this head."""
        classes = self.classes(config)
        published = [name for name in getattr(config, "architectures", None) or () if name in classes]
        return next(iter([*published, *classes]), None)

    def loader(self, config: Any) -> str:
        """The auto class that builds `architecture`."""
        return self.classes(config).get(self.architecture(config) or "", self.auto_class)

    def fits(self, architectures: Iterable[str] | None) -> bool:
        """Whether a model of these transformers classes has this head."""
        return saved_head(architectures) == self

    def replaces(self, tensor: str, base_prefix: str) -> bool:
        """Whether the tensor is this head's own, and so need not be that of the pretrained model."""
        return not self.predicts_tokens and not tensor.startswith(f"{base_prefix}.")

    def output_count(self, sample: Sample) -> int:
        return len(sample.sequences) if self.pools else sample.target_count

    def require_tokens(self, purpose: str, way_out: str) -> None:
        if not self.predicts_tokens:
            raise UserError(f"{self.noun.capitalize()} can't {purpose}. {way_out}")


class TokenHead(Head):
    noun, task, peft_task = "a language model", "CausalLM", "CAUSAL_LM"
    auto_table, command = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "generate --model {} --prompt TEXT"
    predicts_tokens = True

    def classes(self, config: Any) -> dict[str, str]:
        """An image-and-text class comes first, since a class for its text alone would drop the towers."""
        for_text = super().classes(config)
        whole = auto_tables().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
        return {whole: "AutoModelForImageTextToText", **for_text} if whole else for_text


class ClassHead(Head):
    noun, task, peft_task = "a classifier", "SequenceClassification", "SEQ_CLS"
    auto_table = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    command = "predict --model {} --dataset FILE"
    pools = True


class TagHead(Head):
    noun, task, peft_task = "a token classifier", "TokenClassification", "TOKEN_CLS"
    auto_table = "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"
    command = ClassHead.command
    tags = True


TOKENS, CLASSES, TAGS = TokenHead("tokens"), ClassHead("classes"), TagHead("tags")
HEADS: dict[str, Head] = {head: head for head in (TOKENS, CLASSES, TAGS)}


def head_named(name: str) -> Head:
    if name not in HEADS:
        raise UserError(f"A trainer's `head` is one of {', '.join(HEADS)}, not {name!r}.")
    return HEADS[name]


def saved_head(architectures: Iterable[str] | None, peft_task: str | None = None) -> Head:
    """The head that a saved model or adapter names. Language models' classes have all sorts of names."""
    names, others = " ".join(architectures or ()), (h for h in HEADS.values() if not h.predicts_tokens)
    return next((head for head in others if head.task in names or head.peft_task == peft_task), TOKENS)
