"""LoRA without a framework: which modules it changes, and the config under which PEFT loads it."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from crosstune.errors import UserError
from crosstune.models import expert_lora
from crosstune.models.dora import MAGNITUDE
from crosstune.models.expert_lora import ParameterLora
from crosstune.models.initial import Shape
from crosstune.models.modules import Modules
from crosstune.models.patterns import (
    Patterns,
    as_ending,
    checked_numbers,
    endings,
    inside,
    matches,
    matching,
    number_for,
    shortest,
)
from crosstune.models.targets import PREFIX, Selection, Targets
from crosstune.models.weights import Weights

logger = logging.getLogger(__name__)

ROWS = ".token_adapter.trainable_tokens_delta"
"""PEFT stores, after `PREFIX` and a module's name: `.lora_A.weight` [rank, inputs] and `.lora_B.weight`
[outputs, rank] for a target; `ROWS` [rows, width] for token rows; a saved module's tensors as they are."""
CONFIG_FILE, WEIGHTS_STEM = "adapter_config.json", "adapter_model"

_UNDERSTOOD = {"r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules"}
_UNDERSTOOD |= {"modules_to_save", "trainable_token_indices", "target_parameters"}
_UNDERSTOOD |= {"use_dora", "rank_pattern", "alpha_pattern"}
_IMMATERIAL = {"auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "fan_in_fan_out", "revision"}
_IMMATERIAL |= {
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
}
_CHOICES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian")}
_ONLY_FACTORS = (False, "gaussian", "eva", "orthogonal")
"""Initialisers that leave the base model alone, and so no longer matter once an adapter is saved."""
_VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|lm_head|embed_out)\.weight"
)


@attrs.frozen(kw_only=True)
class Lora:
    """LoRA as the user asked for it. Patterns follow PEFT: name endings, or one regular expression."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    targets: Patterns | None = None
    excluded: Patterns = ()
    saved: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    """Rows of the embedding and of the output layer that are trained whole."""
    stored: Weights | None = None
    """The tensors of an adapter that is being continued."""
    keeps_tying: bool = True
    """Whether a tied embedding and output layer stay one matrix when either is trained whole."""
    parameters: tuple[str, ...] = ()
    """Name endings of bare parameters, each adapted at `rank`."""
    resumed: Mapping[str, Shape] | None = None
    """The tensors of the checkpoint that is being resumed."""
    dora: bool = False
    gaussian: bool = False
    """Whether a new `lora_A` is normal, with a deviation of one over its rank."""
    rank_pattern: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    alpha_pattern: Mapping[str, float] = attrs.field(factory=dict, hash=False)

    @property
    def scale(self) -> float:
        """Of a layer that no pattern matches."""
        return self._scale(self.rank, self.alpha)

    @property
    def has_patterns(self) -> bool:
        return bool(self.rank_pattern or self.alpha_pattern)

    def rank_of(self, name: str, layers: int = 1) -> int:
        """Of a module, or of a parameter that counts as so many `layers`."""
        return number_for(name, self.rank_pattern, layers * self.rank)

    def alpha_of(self, name: str, layers: int = 1) -> float:
        return number_for(name, self.alpha_pattern, layers * self.alpha)

    def scale_of(self, name: str, layers: int = 1) -> float:
        return self._scale(self.rank_of(name, layers), self.alpha_of(name, layers))

    def _scale(self, rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if self.rslora else rank)

    @property
    def whole(self) -> dict[str, str]:
        """The base model's tensors that `stored` replaces outright, each with its name there."""
        wrappers = r"\.(token_adapter|base_layer)(?=\.)"
        return {
            re.sub(wrappers, "", name.removeprefix(PREFIX)): name
            for name in self.stored or ()
            if not re.search(r"\.(lora_|original_module\.|modules_to_save\.)", name)
            and not name.endswith(ROWS)
        }

    @property
    def vocabulary_size(self) -> int | None:
        """The rows of the embedding or output layer that `stored` holds whole, if it holds one."""
        shapes = self.stored.shapes if self.stored else {}
        return next((shapes[key][0] for name, key in self.whole.items() if holds_vocabulary(name)), None)

    def saves(self, tensor: str) -> bool:
        """Whether a pattern of `saved` names a module that holds the tensor."""
        return any(f".{pattern}." in f".{tensor}" for pattern in self.saved)

    @classmethod
    def from_peft(cls, fields: Mapping[str, Any], what: str) -> "Lora":
        """Read the fields of a `peft.LoraConfig`. One that would be ignored is an error."""
        for key, value in fields.items():
            usual = (
                value in _CHOICES[key] if key in _CHOICES else (not value and value != 0) or value is False
            )
            private = key.startswith("_") and key != "_custom_modules"
            if not usual and key not in _UNDERSTOOD | _IMMATERIAL and not private:
                raise UserError(
                    f"{what} sets `{key}` to {value!r}, which crosstune can't honour. It has the default and "
                    f"the gaussian start, and the fields {', '.join(sorted(_UNDERSTOOD))}."
                )

        def patterns(key: str) -> Patterns:
            value = fields.get(key) or ()
            return value if isinstance(value, str) else tuple(sorted(value))

        rows = fields.get("trainable_token_indices") or ()
        ids, *others = rows.values() if isinstance(rows, Mapping) else [rows]
        if any(list(each) != list(ids) for each in others):
            raise UserError(
                f"{what} gives each module other `trainable_token_indices`. crosstune trains the same rows "
                "of the embedding and of the output layer."
            )
        targets = patterns("target_modules")
        adapts_head = matches(targets, "lm_head") and not patterns("modules_to_save")
        if fields.get("ensure_weight_tying") and adapts_head:
            raise UserError(
                f"{what} sets `ensure_weight_tying` with lm_head as a target, which asks for LoRA on the "
                "embedding too. crosstune has LoRA on linear layers only: put lm_head in `modules_to_save`."
            )
        parameters = tuple(patterns("target_parameters"))
        if not targets and not parameters:
            logger.warning(
                "%s has no `target_modules`, so every linear layer but the head is adapted, where PEFT would "
                "choose a few.",
                what,
            )
        return cls(
            rank=fields.get("r", 8),
            alpha=fields.get("lora_alpha", 8),
            dropout=fields.get("lora_dropout", 0.0),
            rslora=fields.get("use_rslora", False),
            targets=targets if targets or parameters else None,
            parameters=parameters,
            excluded=patterns("exclude_modules"),
            saved=tuple(patterns("modules_to_save")),
            token_ids=tuple(ids),  # Stored rows are in this order.
            dora=bool(fields.get("use_dora")),
            gaussian=fields.get("init_lora_weights") == "gaussian",
            rank_pattern=checked_numbers("rank_pattern", fields.get("rank_pattern"), int),
            alpha_pattern=checked_numbers("alpha_pattern", fields.get("alpha_pattern"), float),
        )

    @classmethod
    def in_folder(cls, folder: Path) -> "Lora":
        config = folder / CONFIG_FILE
        if not (stored := Weights.in_folder(folder, WEIGHTS_STEM)):
            raise UserError(f"{folder} has no {WEIGHTS_STEM}.safetensors. Save the adapter as safetensors.")
        fields = json.loads(config.read_bytes())
        if fields.get("init_lora_weights") in _ONLY_FACTORS:
            del fields["init_lora_weights"]
        lora = cls.from_peft(fields, str(config))
        return attrs.evolve(lora, stored=stored, keeps_tying=bool(fields.get("ensure_weight_tying")))

    def resolve(self, modules: Modules) -> "Adapter":
        """Match the patterns against a model. A pattern that matches nothing is an error."""
        names = modules.names

        # A classifier's head, and any other weight that was not in the base, must travel with the adapter.
        new_head = not modules.head.predicts_tokens
        saved = {name for name in names if new_head and modules.in_head(name) and "." not in name}
        saved = set(filter(modules.reached, saved))
        saved |= {name.rpartition(".")[0] for name in modules.fresh}
        saved |= set() if self.stored else set(modules.projector)
        asked = [name for name in self.saved if not (new_head and name in ("classifier", "score"))]
        saved |= matching(tuple(asked), names, "modules_to_save", "module")
        vocabulary = [modules.embedding, *filter(None, [modules.output_layer])]
        # PEFT reads the patterns more loosely than we do, so go by what it stored.
        others = (name for name in self.whole if name in modules.tensors and not holds_vocabulary(name))
        saved |= {name.rpartition(".")[0] for name in others}
        if modules.tied and saved.intersection(vocabulary):
            if self.keeps_tying:
                saved.update(vocabulary)
            elif self.token_ids and not saved.issuperset(vocabulary):
                raise _unusable("token rows beside a copy of the matrix that they are tied to")
            else:
                modules = attrs.evolve(modules, tied=False)
        saved = {name for name in saved if not inside(name, saved - {name})}

        selection = Selection(self.rank, self.targets, self.parameters, self.excluded, modules, saved)
        if self.stored:
            targets, bare = self.held(selection, self.stored.shapes)
            targets |= selection.named()  # One that the adapter lacks is a sign of another base model.
        else:
            targets, bare = self.held(selection, self.resumed) if self.resumed else selection.asked()
        self._check_targets(targets, bare)

        row_modules = [name for name in vocabulary if self.token_ids and not inside(name, saved)]
        if clash := targets.intersection(row_modules):
            if self.stored:
                raise _unusable(f"both LoRA and new token rows on {clash.pop()}")
            raise UserError(
                f"{clash.pop()} can't have both LoRA and trained token rows. Take it out of "
                "`lora_target_modules`, or put it in `modules_to_save`."
            )
        adapter = Adapter(
            lora=self,
            modules=modules,
            targets=tuple(sorted(targets)),
            saved=tuple(sorted(saved)),
            row_modules=tuple(row_modules[:1] if modules.tied else row_modules),
            parameters=self.on_parameters({name: bare[name] for name in modules.parameters if name in bare}),
        )
        if unused := adapter.unused_tensors():
            raise _unusable(f"{unused[0]}, for which this model and its config have no place")
        return adapter

    def held(self, selection: Selection, shapes: Mapping[str, Shape]) -> Targets:
        """What has factors among these tensors."""
        targets, bare = selection.held(shapes)
        # A rank that a pattern set doesn't show whether alpha is doubled. A stored config would say so.
        if patterned := [name for name in bare if number_for(name, self.rank_pattern, 0)]:
            asked = {} if self.stored else selection.asked()[1]
            bare |= {name: asked.get(name, 1) for name in patterned}
        return targets, bare

    def on_parameters(self, layers: Mapping[str, int]) -> tuple[ParameterLora, ...]:
        holders = expert_lora.holders(layers)
        return tuple(
            ParameterLora(
                parameter=name,
                holder=holders[name],
                rank=self.rank_of(name, count),
                alpha=self.alpha_of(name, count),
                scale=self.scale_of(name, count),
            )
            for name, count in layers.items()
        )

    def _check_targets(self, targets: Collection[str], bare: Collection[str]) -> None:
        if not (names := [*targets, *bare]):
            raise UserError(
                "No linear layer is left for LoRA. Check `lora_target_modules` and `modules_to_save`."
            )
        if self.dora and bare:
            raise UserError(
                f"DoRA is for linear layers, here as in PEFT, and {min(bare)} is a bare parameter. Leave out "
                "routers and experts, as with `lora_exclude_modules: [experts]`, or remove `use_dora`."
            )
        if self.stored:  # PEFT saves a pattern that matched nothing.
            return
        for key, patterns in (("rank", self.rank_pattern), ("alpha", self.alpha_pattern)):
            for pattern in patterns:
                if not any(matches(as_ending(pattern), name) for name in names):
                    raise UserError(
                        f"`lora_{key}_pattern` has {pattern!r}, which matches the end of no adapted layer's "
                        f"name, such as {min(names)}. They end in: {', '.join(sorted(endings(names)))}."
                    )


@attrs.frozen(kw_only=True)
class Adapter:
    """LoRA on one model, with every module under its full name."""

    lora: Lora
    modules: Modules
    targets: tuple[str, ...]
    saved: tuple[str, ...]
    """Modules that are trained whole. If `modules.tied`, the embedding and output layer are both here or
    neither is. It is false where a continued adapter has parted the two."""
    row_modules: tuple[str, ...]
    """Modules whose rows `lora.token_ids` are trained. A tied output layer follows the embedding."""
    parameters: tuple[ParameterLora, ...] = ()

    def trains_whole(self, tensor: str) -> bool:
        return inside(tensor, self.saved)

    def rank_of(self, tensor: str) -> int:
        """Of the factor that PEFT stores under this name. Experts' factors have that many rows for each."""
        holder = tensor.removeprefix(PREFIX).rpartition(".lora_")[0]
        return next((p.rank for p in self.parameters if p.holder == holder), self.lora.rank_of(holder))

    def describe(self) -> str:
        """What is adapted, for the user."""
        bare = {f"{'.'.join(each.parameter.split('.')[-2:])} (rank {each.rank})" for each in self.parameters}
        lora, reached = self.lora, list(filter(self.modules.reached, self.targets))
        layers = ", ".join([*sorted(endings(reached)), *sorted(bare)])
        text = f"{'DoRA' if lora.dora else 'LoRA'} of rank {lora.rank} is on {layers}."
        forms = Counter((lora.rank_of(name), lora.alpha_of(name)) for name in reached)
        if set(forms) - {(lora.rank, lora.alpha)}:
            counts = (f"{n} of rank {rank} and alpha {alpha:g}" for (rank, alpha), n in sorted(forms.items()))
            text += f" With the patterns, its layers are {', '.join(counts)}."
        return f"{text} Its dropout is on the linear layers only." if bare and lora.dropout else text

    def unused_tensors(self) -> list[str]:
        """Those of a continued adapter that nothing would read."""
        modules = self.modules
        holders = [*self.targets, *(each.holder for each in self.parameters)]
        used = {f"{PREFIX}{name}.lora_{factor}.weight" for name in holders for factor in "AB"}
        used |= {f"{PREFIX}{name}{MAGNITUDE}" for name in self.targets if self.lora.dora}
        if modules.embedding in self.row_modules:
            used |= {f"{PREFIX}{name}{ROWS}" for name in (modules.embedding, modules.output_layer)}
        # A matrix of the vocabulary that is not in `saved` supplies the token rows.
        used |= {key for name, key in self.lora.whole.items() if holds_vocabulary(name)}

        def matters(name: str) -> bool:
            return not self.trains_whole(name) and not modules.head.replaces(name, modules.base_prefix)

        return [
            key for key in self.lora.stored or () if key not in used and matters(key.removeprefix(PREFIX))
        ]

    def peft_fields(self) -> dict[str, Any]:
        """The arguments of the `peft.LoraConfig` that builds this adapter."""
        lora, modules = self.lora, self.modules
        parameters = [each.parameter for each in self.parameters]

        def pattern(given: Mapping[str, float], doubled: list[str], usual: float) -> dict[str, float]:
            """The first match wins, so the order matters."""
            fused = map(re.escape, shortest(doubled, [*parameters, *self.targets]))
            numbers = {**given, **dict.fromkeys(fused, 2 * usual)}
            return {key: _whole_if_it_is(number) for key, number in numbers.items()}

        ranks = [p.parameter for p in self.parameters if p.rank != lora.rank_of(p.parameter)]
        alphas = [p.parameter for p in self.parameters if p.alpha != lora.alpha_of(p.parameter)]
        text = "|".join(map(re.escape, modules.text_parts or ()))
        only_if_needed = {
            "target_parameters": shortest(parameters, modules.tensors),
            "rank_pattern": pattern(lora.rank_pattern, ranks, lora.rank),
            "alpha_pattern": pattern(lora.alpha_pattern, alphas, lora.alpha),
            "use_dora": lora.dora,
            "exclude_modules": rf"(?!({text})(\.|$)).*" if self._leaves_towers else None,
        }
        return {
            "task_type": modules.head.peft_task,
            "r": lora.rank,
            "lora_alpha": _whole_if_it_is(lora.alpha),
            "lora_dropout": 0.0 if self.parameters else lora.dropout,  # PEFT would refuse any.
            "use_rslora": lora.rslora,
            "target_modules": self._target_modules(),
            "fan_in_fan_out": modules.transposed,
            "modules_to_save": list(self.saved) or None,
            "trainable_token_indices": {name: list(lora.token_ids) for name in self.row_modules} or None,
            "ensure_weight_tying": modules.tied and modules.embedding in self.saved,
        } | {key: value for key, value in only_if_needed.items() if value}

    def _target_modules(self) -> list[str]:
        modules = self.modules
        known = {*modules.linear, *modules.names}
        if self._leaves_towers:
            known = set(filter(modules.reached, known))
        # PEFT would read an ending such as `down_proj` as asking for every expert too, at the usual rank.
        forms = {each.parameter: (each.rank, each.alpha) for each in self.parameters}
        for name, shape in modules.parameters.items():
            layers = expert_lora.layers_of(name)
            usual = len(layers) * self.lora.rank, len(layers) * self.lora.alpha
            if len(shape) == 3 and forms.get(name) != usual:
                known.update(*layers)
        return shortest(self.targets, known)

    @property
    def _leaves_towers(self) -> bool:
        return self.modules.text_parts is not None and all(map(self.modules.reached, self.targets))


def holds_vocabulary(tensor: str) -> bool:
    """Whether the name is that of an input embedding or an output layer."""
    return _VOCABULARY.fullmatch(tensor) is not None


def _whole_if_it_is(number: float) -> float:
    return int(number) if number == int(number) else number


def _unusable(what: str) -> UserError:
    return UserError(
        f"The adapter has {what}, so crosstune can't run it. Check its base model, or merge it with PEFT's "
        "`merge_and_unload` and use the result."
    )
