"""LoRA without a framework: which modules it changes, and the config under which PEFT loads it."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from crosstune.errors import UserError, did_you_mean
from crosstune.models.weights import Weights

PREFIX = "base_model.model."
"""PEFT stores, after this prefix and a module's name: `.lora_A.weight` [rank, inputs] and `.lora_B.weight`
[outputs, rank] for a target; `ROWS` [rows, width] for token rows; a saved module's tensors as they are."""
ROWS = ".token_adapter.trainable_tokens_delta"
CONFIG_FILE, WEIGHTS_STEM = "adapter_config.json", "adapter_model"

_UNDERSTOOD = {"r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules"}
_UNDERSTOOD |= {"modules_to_save", "trainable_token_indices"}
_IMMATERIAL = {"auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "fan_in_fan_out", "revision"}
_IMMATERIAL |= {
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
}
_DEFAULTS = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}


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


@attrs.frozen(kw_only=True)
class Lora:
    """LoRA as the user asked for it. Patterns follow PEFT: name endings, or one regular expression."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    targets: tuple[str, ...] | str | None = None
    excluded: tuple[str, ...] | str = ()
    saved: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    """Rows of the embedding and of the output layer that are trained whole."""
    stored: Weights | None = None
    """The tensors of an adapter that is being continued."""

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @classmethod
    def from_peft(cls, fields: Mapping[str, Any], what: str) -> "Lora":
        """Read the fields of a `peft.LoraConfig`. One that would be ignored is an error."""
        for key, value in fields.items():
            usual = (
                value == _DEFAULTS[key] if key in _DEFAULTS else (not value and value != 0) or value is False
            )
            if not usual and key not in _UNDERSTOOD | _IMMATERIAL and not key.startswith("_"):
                raise UserError(
                    f"{what} sets `{key}` to {value!r}, which crosstune can't honour. It supports plain and "
                    f"rank-stabilised LoRA, with the fields {', '.join(sorted(_UNDERSTOOD))}."
                )

        def patterns(key: str) -> tuple[str, ...] | str:
            value = fields.get(key) or ()
            return value if isinstance(value, str) else tuple(sorted(value))

        rows = fields.get("trainable_token_indices") or ()
        ids = {i for each in rows.values() for i in each} if isinstance(rows, Mapping) else rows
        return cls(
            rank=fields.get("r", 8),
            alpha=fields.get("lora_alpha", 8),
            dropout=fields.get("lora_dropout", 0.0),
            rslora=fields.get("use_rslora", False),
            targets=patterns("target_modules") or None,
            excluded=patterns("exclude_modules"),
            saved=tuple(patterns("modules_to_save")),
            token_ids=tuple(sorted(ids)),
        )

    @classmethod
    def in_folder(cls, folder: Path) -> "Lora":
        config = folder / CONFIG_FILE
        if not (stored := Weights.in_folder(folder, WEIGHTS_STEM)):
            raise UserError(f"{folder} has no {WEIGHTS_STEM}.safetensors. Save the adapter as safetensors.")
        return attrs.evolve(cls.from_peft(json.loads(config.read_bytes()), str(config)), stored=stored)

    def resolve(self, modules: Modules) -> "Adapter":
        """Match the patterns against a model. A pattern that matches nothing is an error."""
        names = {
            name.rsplit(".", depth)[0] for name in modules.tensors for depth in range(1, name.count(".") + 1)
        }
        names |= {modules.output_layer} if modules.output_layer else set()
        in_head = {name for name in names if not f"{name}.".startswith(f"{modules.base_prefix}.")}

        # A classifier's head, and any other weight that was not in the base, must travel with the adapter.
        saved = {name for name in in_head if "." not in name} if modules.output_layer is None else set()
        saved |= {name.rpartition(".")[0] for name in modules.fresh}
        asked = [
            name
            for name in self.saved
            if not (modules.output_layer is None and name in ("classifier", "score"))
        ]
        saved |= _matching(tuple(asked), names, "modules_to_save", "module")
        vocabulary = [modules.embedding, *filter(None, [modules.output_layer])]
        if modules.tied and saved.intersection(vocabulary):
            saved.update(vocabulary)
        saved = {name for name in saved if not _inside(name, saved - {name})}

        if self.targets in (None, "all-linear", ("all-linear",)):
            targets = set(modules.linear) - in_head
        else:
            targets = _matching(self.targets or (), modules.linear, "lora_target_modules", "linear layer")
        targets = {name for name in targets if not _inside(name, saved) and not _matches(self.excluded, name)}
        if not targets:
            raise UserError(
                "No linear layer is left for LoRA. Check `lora_target_modules` and `modules_to_save`."
            )

        row_modules = [name for name in vocabulary if self.token_ids and not _inside(name, saved)]
        if clash := targets.intersection(row_modules):
            raise UserError(
                f"{clash.pop()} can't have both LoRA and trained token rows. Take it out of "
                "`lora_target_modules`, or put it in `modules_to_save`."
            )
        return Adapter(
            lora=self,
            modules=modules,
            targets=tuple(sorted(targets)),
            saved=tuple(sorted(saved)),
            row_modules=tuple(row_modules[:1] if modules.tied else row_modules),
        )


@attrs.frozen(kw_only=True)
class Adapter:
    """LoRA on one model, with every module under its full name."""

    lora: Lora
    modules: Modules
    targets: tuple[str, ...]
    saved: tuple[str, ...]
    """Modules that are trained whole. A tied embedding and output layer are both here, and stay tied."""
    row_modules: tuple[str, ...]
    """Modules whose rows `lora.token_ids` are trained. A tied output layer follows the embedding."""

    def trains_whole(self, tensor: str) -> bool:
        return _inside(tensor, self.saved)

    def peft_fields(self) -> dict[str, Any]:
        """The arguments of the `peft.LoraConfig` that builds this adapter."""
        lora, modules = self.lora, self.modules
        endings = {name.rpartition(".")[2] for name in self.targets}
        known = {*modules.linear, *(name.rpartition(".")[0] for name in modules.tensors)}
        # Serving engines expect short names, so use them where they select the same modules.
        exact = {name for name in known if _matches(tuple(endings), name)} == set(self.targets)
        return {
            "task_type": "CAUSAL_LM" if modules.output_layer else "SEQ_CLS",
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            "lora_dropout": lora.dropout,
            "use_rslora": lora.rslora,
            "target_modules": sorted(endings if exact else self.targets),
            "fan_in_fan_out": modules.transposed,
            "modules_to_save": list(self.saved) or None,
            "trainable_token_indices": {name: list(lora.token_ids) for name in self.row_modules} or None,
            "ensure_weight_tying": modules.tied and modules.embedding in self.saved,
        }


def _matches(patterns: tuple[str, ...] | str, name: str) -> bool:
    if isinstance(patterns, str):
        return re.fullmatch(patterns, name) is not None
    return any(f".{name}".endswith(f".{pattern}") for pattern in patterns)


def _matching(patterns: tuple[str, ...] | str, names: Collection[str], key: str, kind: str) -> set[str]:
    for pattern in [patterns] if isinstance(patterns, str) else [(each,) for each in patterns]:
        if not any(_matches(pattern, name) for name in names):
            endings = sorted({name.rpartition(".")[2] for name in names if not name[-1].isdigit()})
            text = "".join(pattern)
            raise UserError(
                f"`{key}` has {text!r}, which matches no {kind} of this model.{did_you_mean(text, endings)} "
                f"It has: {', '.join(endings)}."
            )
    return {name for name in names if _matches(patterns, name)}


def _inside(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)
