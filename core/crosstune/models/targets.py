"""Chooses what LoRA adapts: linear layers, and bare parameters."""

import logging
import math
from collections.abc import Collection, Mapping

import attrs

from crosstune.models.expert_lora import FUSED, aliases, holders, layers_of, named_as_layers
from crosstune.models.initial import Shape
from crosstune.models.modules import Modules
from crosstune.models.patterns import Patterns, endings, inside, matches, matching

logger = logging.getLogger(__name__)

PREFIX = "base_model.model."
Targets = tuple[set[str], dict[str, int]]
"""Linear layers, and parameters with the number of layers that each counts as."""


@attrs.frozen
class Selection:
    rank: int
    patterns: Patterns | None
    parameter_patterns: tuple[str, ...]
    excluded: Patterns
    modules: Modules
    saved: Collection[str]
    """Modules that are trained whole, and so are not adapted."""

    def asked(self) -> Targets:
        """For a new adapter. A pattern that matches nothing is an error."""
        modules = self.modules
        linear = set(filter(modules.reached, modules.linear))
        bare = {name: shape for name, shape in modules.parameters.items() if modules.reached(name)}
        by_name = matching(self.parameter_patterns, bare, "lora_target_parameters", "expert or router")
        if self.patterns is None or self.patterns in ("all-linear", ("all-linear",)):
            targets = {name for name in linear if not modules.in_head(name)} - modules.routers()
            as_layers = set() if by_name else {name for name, shape in bare.items() if len(shape) == 3}
        else:
            known = [*modules.linear, *(alias for name in bare for alias in aliases(name))]
            found = matching(self.patterns, known, "lora_target_modules", "linear layer")
            targets, as_layers = found & linear, named_as_layers(self.patterns, bare, linear)
            if unreached := endings(found.intersection(modules.linear)) - endings(targets):
                logger.warning("Text never reaches %s, so that is not adapted.", ", ".join(sorted(unreached)))
        return set(filter(self._is_left, targets)), {
            name: 2 if name in as_layers and name.endswith(FUSED) else 1
            for name in by_name | as_layers
            if all(map(self._is_left, [name, name.rpartition(".")[0], *aliases(name)]))
        }

    def named(self) -> set[str]:
        """The linear layers that PEFT would adapt, towers' too."""
        return {name for name in self.modules.linear if self._is_asked(name) and self._is_left(name)}

    def held(self, shapes: Mapping[str, Shape]) -> Targets:
        """For an adapter with these tensors: what has factors there, whatever today's defaults are."""

        def rows(holder: str) -> int:
            return shapes.get(f"{PREFIX}{holder}.lora_A.weight", (0,))[0]

        def has_factors(name: str) -> bool:
            # Where a module has factors for only one of its parameters, their name doesn't say for which.
            module = name.rpartition(".")[0]
            is_asked = matches(self.parameter_patterns, name) or any(map(self._is_asked, layers_of(name)[0]))
            is_asked |= self.patterns is None and not self.parameter_patterns
            return bool(rows(f"{module}.base_layer") or (rows(module) and is_asked))

        counts = {}
        for name, holder in holders(list(filter(has_factors, self.modules.parameters))).items():
            matrices = math.prod(self.modules.parameters[name][:-2])
            counts[name] = 2 if rows(holder) == 2 * self.rank * matrices else 1
        return set(filter(rows, self.modules.linear)), counts

    def _is_asked(self, name: str) -> bool:
        return matches(self.patterns or (), name)

    def _is_left(self, name: str) -> bool:
        return not inside(name, self.saved) and not matches(self.excluded, name)
