"""Writes a folder that transformers, or PEFT, loads."""

import copy
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from crosstune.backend.engine import Tensor
from crosstune.models.adapter import CONFIG_FILE, WEIGHTS_STEM, Adapter
from crosstune.models.base import BASE_CONFIG
from crosstune.models.heads import Head
from crosstune.models.hub import download
from crosstune.models.legacy import portable_config
from crosstune.models.targets import PREFIX
from crosstune.models.weights import DTYPES, SHARD_BYTES, write_weights
from crosstune.storage.base_digest import DIGEST_KEY
from crosstune.storage.card import CARD, adapter_usage, model_card, model_usage
from crosstune.storage.tokenizer_files import write_tokenizer


@attrs.frozen(kw_only=True)
class ModelFiles:
    """All of a saved model but its weights. Writing it needs nothing more from the base model."""

    config: Any
    head: Head
    tokenizer: Any
    generation_config: Mapping[str, Any] | None = None
    adapter: Adapter | None = None
    base_name: str | None = None
    base_digest: str | None = None
    """Of the weights under an adapter."""
    copied: Mapping[str, bytes] = attrs.field(factory=dict, repr=False)
    """Files of the base model that are passed on."""

    def write(
        self,
        folder: Path,
        weights: Iterable[tuple[str, Tensor]] | None,
        dtype: str,
        *,
        json_only: bool = False,
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        """A whole model's `weights` are None if they are written apart.

        With `json_only`, the chat template goes inside the tokenizer's config.
        """
        config = copy.deepcopy(self.config)
        if (architecture := self.head.architecture(config)) and not getattr(config, "auto_map", None):
            config.architectures = [architecture]
        vars(config).pop(DIGEST_KEY, None)
        if self.adapter is None:
            if weights is not None:
                write_weights(folder, weights, dtype=dtype, shard_bytes=shard_bytes)
            for part in (config, config.get_text_config()):
                part.dtype = np.dtype(DTYPES[dtype]).name
                vars(part).pop("quantization_config", None)  # Whole weights are always written plain.
            _write_json(folder / "config.json", portable_config(config))
        else:
            assert weights is not None
            # PEFT reads one file only.
            tensors = _with_tied_copy(weights, self.adapter)
            write_weights(folder, tensors, WEIGHTS_STEM, dtype=dtype, shard_bytes=float("inf"))
            fields = {"peft_type": "LORA", "base_model_name_or_path": self.base_name, "inference_mode": True}
            # The order of rank and alpha patterns matters.
            _write_json(folder / CONFIG_FILE, fields | self.adapter.peft_fields(), sort_keys=False)
            _write_json(folder / BASE_CONFIG, portable_config(config) | {DIGEST_KEY: self.base_digest})
        if self.generation_config is not None:
            _write_json(folder / "generation_config.json", self.generation_config)
        for name, content in self.copied.items():
            (folder / name).write_bytes(content)
        if self.tokenizer is not None:
            write_tokenizer(self.tokenizer, folder, json_only=json_only)

    def write_card(self, folder: Path, settings: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        text = model_card(self.base_name, settings, results, is_adapter=self.adapter is not None)
        if self.adapter is not None:
            text += adapter_usage(self.adapter, self.config)
        else:
            text += model_usage(self.head, self.config, self.tokenizer, settings)
        (folder / CARD).write_text(text, encoding="utf-8")


def remote_code(config: Any) -> dict[str, bytes]:
    """The modules that a whole model of this config needs beside it."""
    if not (getattr(config, "auto_map", None) and config.name_or_path) or Path(config.name_or_path).is_file():
        return {}
    return {
        module.name: module.read_bytes() for module in download(config.name_or_path, ["*.py"]).glob("*.py")
    }


def _with_tied_copy(weights: Iterable[tuple[str, Tensor]], of: Adapter) -> Iterable[tuple[str, Tensor]]:
    """PEFT looks for a tied matrix that it trains whole under both of its names."""
    for name, tensor in weights:
        yield name, tensor
        if of.modules.tied and name == f"{PREFIX}{of.modules.embedding}.weight":
            yield f"{PREFIX}{of.modules.output_layer}.weight", tensor


def _write_json(path: Path, values: Mapping[str, Any], *, sort_keys: bool = True) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=sort_keys) + "\n", encoding="utf-8")
