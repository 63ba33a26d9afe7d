"""Between a model's tensors and the names and layouts that its checkpoint has.

Weights are named as the modules of transformers' class are. A checkpoint may keep the language model under
another prefix, and each expert's matrices as tensors of their own. An adapter is stored as it is.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs
import numpy as np

from crosstune import UserError
from crosstune.backend import ADAPTER_PREFIX, Tensor
from crosstune_jax.models.architecture import Architecture

BODIES = ("model.language_model", "language_model.model", "language_model", "model.text_model", "model")
"""Where checkpoints keep the body of a language model."""
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# What follows a weight's name is a slot of the optimiser.
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(\.\w+|)")
_APART = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight(\.\w+|)")


@attrs.frozen(kw_only=True, eq=False)
class Naming:
    prefixes: Mapping[str, str] = attrs.Factory(dict)
    """The prefixes of the body, the output layer and any loaded tower in the model -> in the checkpoint."""
    each_expert: bool = False

    def renamed(self, name: str) -> str:
        return _with_prefix(name, self.prefixes)

    def with_modules(self, modules: Iterable[str], stored: Collection[str]) -> "Naming":
        """With the prefixes of a tower and a projector, which older checkpoints spell in other ways."""
        found = {}
        for own in modules:
            outer = own, own.removeprefix("model.")
            spellings = (f"{each}.{inner}" for inner in ("vision_model.", "") for each in outer)
            in_use = (each for each in spellings if any(name.startswith(each) for name in stored))
            found[f"{own}."] = next(in_use, f"{own}.")
        return attrs.evolve(self, prefixes={**found, **self.prefixes})

    def is_beside_text(self, stored_name: str) -> bool:
        """Whether a stored tensor is of a part that isn't loaded, such as a tower that text never reaches."""
        return not stored_name.startswith((*self.prefixes.values(), "score."))

    def stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for own, tensor in tensors:
            name = self.renamed(own)
            if fused := self._fused(name):
                for expert, matrix in enumerate(tensor):
                    names = _expert_names(fused, expert)
                    yield from zip(names, np.split(matrix, len(names)), strict=True)
            else:
                yield name, tensor

    def parts(self, own: str, shape: tuple[int, ...]) -> list[str]:
        """The names of the stored tensors that hold this one."""
        name = self.renamed(own)
        fused = self._fused(name)
        return [part for i in range(shape[0]) for part in _expert_names(fused, i)] if fused else [name]

    def loaded(self, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The inverse of `stored`. A tensor is read when it is asked for."""
        return _Loaded(self, stored)

    def _fused(self, name: str) -> re.Match[str] | None:
        return _FUSED.fullmatch(name) if self.each_expert and not name.startswith(ADAPTER_PREFIX) else None


class _Loaded(Mapping[str, Tensor]):
    def __init__(self, naming: Naming, stored: Mapping[str, Tensor]) -> None:
        self._naming, self._stored = naming, stored
        back = {theirs: own for own, theirs in naming.prefixes.items()}
        self._names = dict.fromkeys(_with_prefix(_fused_name(name), back) for name in stored)

    def __getitem__(self, own: str) -> Tensor:
        name = self._naming.renamed(own)
        if name in self._stored or not (fused := _FUSED.fullmatch(name)):
            return self._stored[name]
        every = (_expert_names(fused, expert) for expert in itertools.count())
        experts = list(itertools.takewhile(lambda names: all(n in self._stored for n in names), every))
        if not experts:
            raise UserError(f"The checkpoint lacks a part of {name}. Get it again.")
        return np.stack([np.concatenate([self._stored[part] for part in names]) for names in experts])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def naming_of(architecture: Architecture, stored: Collection[str]) -> Naming:
    """That of the checkpoint with these tensors. With none, that which transformers would save."""
    a = architecture
    own, _, embedding = a.parts["embed_tokens"].rpartition(".")
    each_expert = any(map(_APART.fullmatch, stored)) if stored else a.saves_each_expert
    if own not in BODIES:
        return Naming(each_expert=each_expert)
    body = next((b for b in BODIES if f"{b}.{embedding}.weight" in stored), a.saved_body or own)
    output = "language_model.lm_head" if body == "language_model.model" else "lm_head"
    return Naming(prefixes={f"{own}.": f"{body}.", "lm_head.": f"{output}."}, each_expert=each_expert)


def _with_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name[len(old) :] for old, new in prefixes.items() if name.startswith(old)), name)


def _expert_names(fused: re.Match[str], expert: int) -> list[str]:
    return [f"{fused[1]}.{expert}.{part}.weight{fused[3]}" for part in EXPERT_PARTS[fused[2]]]


def _fused_name(name: str) -> str:
    if not (apart := _APART.fullmatch(name)):
        return name
    fused = next(fused for fused, parts in EXPERT_PARTS.items() if apart[2] in parts)
    return f"{apart[1]}.{fused}{apart[3]}"
