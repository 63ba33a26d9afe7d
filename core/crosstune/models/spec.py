"""A model as an engine gets it: a config, and the starting value of every tensor."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from crosstune.errors import UserError
from crosstune.models import initial
from crosstune.models.adapter import ROWS, Lora, holds_vocabulary
from crosstune.models.configs import auto_tables
from crosstune.models.dora import MAGNITUDE, row_norms
from crosstune.models.freeze import Freeze
from crosstune.models.heads import TOKENS, Head, head_named
from crosstune.models.hub import download
from crosstune.models.names import spellings
from crosstune.models.quantized import Dequantized, quantization_of
from crosstune.models.targets import PREFIX
from crosstune.models.weights import Weights


@attrs.frozen(kw_only=True, slots=False, eq=False)
class ModelSpec:
    config: Any
    """A transformers config, with the run's changes made: vocabulary, labels, dropout, overrides."""
    head: Head = attrs.field(default=TOKENS, converter=head_named)
    source: str | None = None
    """The folder or hub name that has the weights. None when there are none, or they are in `native`."""
    native: Any = None
    """A model that the user loaded. Its own backend trains it in place; another reads `stored`."""
    lora: Lora | None = None
    freeze: Freeze = attrs.Factory(Freeze)
    """For an engine with the feature `freeze`: what is saved, but gets no gradient and no optimiser state."""
    dropout: bool = True
    """False if dropout is disabled. `config` says so too, but a `native` model was built before it did."""
    seed: int = 0
    trust_remote_code: bool = False

    @property
    def from_scratch(self) -> bool:
        return self.source is None and self.native is None

    @property
    def architecture(self) -> str | None:
        """The transformers class whose module names an adapter has, and that the output names."""
        return self.head.architecture(self.config)

    @property
    def causal(self) -> bool:
        """False for an encoder, whose tokens see the whole of their sample."""
        auto, config = auto_tables(), self.config.get_text_config()
        bidirectional = getattr(config, "use_bidirectional_attention", None) is True
        if bidirectional or not getattr(config, "is_causal", True):
            return False
        if config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return bool(getattr(config, "is_decoder", False))
        return self.head.predicts_tokens or config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    @property
    def rope_threshold(self) -> int | None:
        """The length past which rotary frequencies depend on the length of the sequence."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        thresholds = []
        for each in [rope] if "rope_type" in rope else filter(None, rope.values()):
            if each["rope_type"] == "longrope":
                thresholds.append(
                    each.get("original_max_position_embeddings") or config.max_position_embeddings
                )
            elif "dynamic" in each["rope_type"]:
                thresholds.append(config.max_position_embeddings)
        return min(thresholds, default=None)

    @property
    def quantization(self) -> dict[str, Any]:
        """The config's `quantization_config`, or {}. A method that can't be undone is an error."""
        return {} if self.from_scratch else quantization_of(self.config)

    @cached_property
    def stored(self) -> Weights:
        """The tensors of `source` or `native`, downloaded on first use. Empty if none are safetensors.

        Quantised ones are dequantised as they are read.
        """
        settings, raw = self.quantization, self._as_saved()
        return Dequantized(raw, settings) if settings or any(map(raw.is_fp8, raw)) else raw

    @property
    def dequantizes(self) -> bool:
        """Whether `stored` differs from what the files hold."""
        return isinstance(self.stored, Dequantized)

    def _as_saved(self) -> Weights:
        if self.native is not None:
            parameters: Any = getattr(self.native, "parameters", list)()
            if not self.lora and not all(getattr(each, "requires_grad", True) for each in parameters):
                raise UserError(
                    "Some of this model's weights are frozen, which only its own backend can honour."
                )
            self.native.save_pretrained(self._scratch.name)
            return Weights.in_folder(Path(self._scratch.name))
        if self.source is None:
            return Weights([])
        return Weights.in_folder(
            download(self.source, ["model*.safetensors", "model.safetensors.index.json"])
        )

    @cached_property
    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="crosstune-")

    def stored_name(self, name: str, base_prefix: str) -> str | None:
        """Where `stored` has the tensor that a transformers model holds under this name."""
        return next((each for each in spellings(name, base_prefix) if each in self.stored), None)

    def tensor(self, name: str, shape: initial.Shape, base_prefix: str) -> NDArray[Any]:
        """The starting value of a base tensor, in its stored dtype: read, grown or new."""
        if self.source is not None and not self.stored:
            raise UserError(
                f"{self.source} has no safetensors weights. Use `--backend torch`, or `from_scratch: true` "
                "to start without any."
            )
        found = self.stored_name(name, base_prefix)
        return self.fitted(name, shape, None if found is None else self.stored[found], base_prefix)

    def fitted(
        self, name: str, shape: initial.Shape, old: NDArray[Any] | None, base_prefix: str
    ) -> NDArray[Any]:
        """`old` if it has this shape. Otherwise the new value, where it is right to make one."""
        if old is not None and old.shape == shape:
            return old
        if self.from_scratch or self.may_be_new(name, base_prefix):
            return initial.tensor(self.config, self.seed, name, shape)
        if old is None:
            raise UserError(
                f"The weights of {self.source or 'the model'} lack {name}, which would start at random. "
                "Check `model` and `model_overrides`, or set `from_scratch: true`."
            )
        if old.shape[1:] == shape[1:] and shape[0] == self.config.get_text_config().vocab_size:
            if len(old) < shape[0]:
                return initial.grown(self.config, self.seed, name, old, shape[0])
            if self.lora and self.lora.stored:  # It was trained on a base that had been cut to its tokenizer.
                return old[: shape[0]]
        raise UserError(
            f"{name} is stored with shape {old.shape}, but the config makes it {shape}. Check "
            "`model_overrides`."
        )

    def may_be_new(self, name: str, base_prefix: str) -> bool:
        """Whether the tensor is of a new head or its pooler, which a pretrained body may lack."""
        return self.head.replaces(name, base_prefix) or (self.head.pools and ".pooler." in name)

    def adapter_tensor(
        self, name: str, base: NDArray[Any] | initial.Shape, rank: int | None = None
    ) -> NDArray[np.float32]:
        """The starting value of a tensor of the adapter, under PEFT's name for it.

        `base` is a factor's shape, or the base model's values for token rows, a saved module or DoRA's
        magnitude (as [outputs, inputs]). Only experts' factors need a `rank`.
        """
        assert self.lora is not None
        stored, shape = self.lora.stored, base if isinstance(base, tuple) else base.shape
        if name.endswith(MAGNITUDE):
            shape = shape[:1]
        if stored is not None and stored.shapes.get(name) == shape:
            return stored[name].astype(np.float32)
        if isinstance(base, tuple):
            if stored is None:
                deviation = 1 / (rank or shape[0]) if self.lora.gaussian else None
                return initial.lora_factor(self.seed, name, shape, deviation)
        elif name.endswith(MAGNITUDE):
            if stored is None:
                return row_norms(name.removeprefix(PREFIX).removesuffix(MAGNITUDE), base)
        elif stored is not None and name.endswith(ROWS):
            return self._continued_rows(name, base.astype(np.float32))
        elif stored and name in stored and holds_vocabulary(name) and len(stored[name]) < len(base):
            return initial.grown(self.config, self.seed, name, stored[name], len(base))
        elif stored is None or not self.head.predicts_tokens:  # A continued adapter may get other labels.
            return base.astype(np.float32)
        raise UserError(f"The adapter has no {name} of shape {shape}. Was it made for another base model?")

    def _continued_rows(self, name: str, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """PEFT stores a resized matrix whole. Its own token rows, if it has any, are the first of ours."""
        assert self.lora is not None and self.lora.stored is not None
        stored, ids = self.lora.stored, list(self.lora.token_ids)
        if matrix := self.lora.whole.get(f"{name.removeprefix(PREFIX).removesuffix(ROWS)}.weight"):
            rows[:] = stored[matrix][ids]
        if name in stored:
            rows[: stored.shapes[name][0]] = stored[name]
        return rows
