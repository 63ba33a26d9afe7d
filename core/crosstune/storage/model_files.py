"""Writes a folder that transformers, or PEFT, loads."""

import copy
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from crosstune.engine import Tensor
from crosstune.models.adapter import CONFIG_FILE, PREFIX, WEIGHTS_STEM, Adapter
from crosstune.models.base import BASE_CONFIG
from crosstune.models.configs import auto_tables
from crosstune.models.hub import download
from crosstune.models.spec import Head
from crosstune.models.weights import DTYPES, write_weights


@attrs.frozen(kw_only=True)
class ModelFiles:
    """All of a saved model but its weights."""

    config: Any
    head: Head
    tokenizer: Any
    generation_config: Mapping[str, Any] | None = None
    adapter: Adapter | None = None
    base_name: str | None = None

    def write(
        self, folder: Path, weights: Iterable[tuple[str, Tensor]], dtype: str, *, json_only: bool = False
    ) -> None:
        """With `json_only`, the chat template goes inside the tokenizer's config."""
        config = copy.deepcopy(self.config)
        _name_architecture(config, self.head)
        if self.adapter is None:
            write_weights(folder, weights, dtype=dtype)
            for part in (config, config.get_text_config()):
                part.dtype = np.dtype(DTYPES[dtype]).name
            config.to_json_file(folder / "config.json")
            _copy_remote_code(config, folder)
        else:
            # PEFT reads one file only.
            tensors = _with_tied_copy(weights, self.adapter)
            write_weights(folder, tensors, WEIGHTS_STEM, dtype=dtype, shard_bytes=float("inf"))
            fields = {"peft_type": "LORA", "base_model_name_or_path": self.base_name, "inference_mode": True}
            _write_json(folder / CONFIG_FILE, fields | self.adapter.peft_fields())
            config.to_json_file(folder / BASE_CONFIG)
        if self.generation_config is not None:
            _write_json(folder / "generation_config.json", self.generation_config)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder, save_jinja_files=not json_only)


def _with_tied_copy(weights: Iterable[tuple[str, Tensor]], of: Adapter) -> Iterable[tuple[str, Tensor]]:
    """PEFT looks for a tied matrix that it trains whole under both of its names."""
    for name, tensor in weights:
        yield name, tensor
        if of.modules.tied and name == f"{PREFIX}{of.modules.embedding}.weight":
            yield f"{PREFIX}{of.modules.output_layer}.weight", tensor


def _name_architecture(config: Any, head: Head) -> None:
    auto = auto_tables()
    names = {
        "tokens": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "classes": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    }[head]
    if config.model_type in names and not getattr(config, "auto_map", None):
        config.architectures = [names[config.model_type]]


def _copy_remote_code(config: Any, folder: Path) -> None:
    if getattr(config, "auto_map", None) and config.name_or_path and not Path(config.name_or_path).is_file():
        for module in download(config.name_or_path, ["*.py"]).glob("*.py"):
            shutil.copyfile(module, folder / module.name)


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
