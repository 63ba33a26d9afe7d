"""The outline of a model, against which LoRA's patterns are matched."""

import re
from collections.abc import Collection, Mapping

import attrs

from crosstune.models.heads import CLASSES, TOKENS, Head
from crosstune.models.initial import Shape
from crosstune.models.patterns import inside


@attrs.frozen(kw_only=True)
class Modules:
    """A model's modules under their transformers names, as an engine reports them."""

    tensors: Collection[str]
    """Every weight, a tied one once."""
    linear: Collection[str]
    """The linear layers, the head's included."""
    embedding: str
    output_layer: str | None
    """The vocabulary projection; None in a classifier."""
    tied: bool
    base_prefix: str
    """Whatever is outside this module is the head."""
    fresh: Collection[str] = ()
    """Tensors that the stored weights lacked."""
    transposed: bool = False
    """Linear weights are stored [inputs, outputs], as in GPT-2."""
    head: Head = attrs.Factory(lambda self: TOKENS if self.output_layer else CLASSES, takes_self=True)
    parameters: Mapping[str, Shape] = attrs.field(factory=dict)
    """Matrices outside linear layers, in the model's order: experts' [E, outputs, inputs] and routers'
    [E, inputs], whichever way round they are stored."""
    text_parts: Collection[str] | None = None
    """In an image-and-text model, the modules that text reaches, and the tower if it trains. The other lists
    may leave out the rest."""
    projector: Collection[str] = ()
    """If it trains, the modules between the tower and the text. An adapter holds them whole."""

    @property
    def names(self) -> set[str]:
        """Of every module that has weights in it."""
        held = {name.rsplit(".", up)[0] for name in self.tensors for up in range(1, name.count(".") + 1)}
        return held | ({self.output_layer} if self.output_layer else set())

    def reached(self, name: str) -> bool:
        return self.text_parts is None or inside(name, [*self.text_parts, *self.projector])

    def in_head(self, name: str) -> bool:
        return name == self.output_layer or not inside(name, [self.base_prefix])

    def routers(self) -> set[str]:
        """The linear layers that choose experts: a `gate` or a `router` that stands beside some."""
        blocks = {name.rsplit(".", 2)[0] for name, shape in self.parameters.items() if len(shape) == 3}
        blocks |= {name.partition(".experts.")[0] for name in self.tensors if ".experts." in name}
        found = ((name, re.match(r"(.*?)\.(gate|router)(\.|$)", name)) for name in self.linear)
        return {name for name, match in found if match and match[1] in blocks}
