"""`run.yaml`: the resolved config, from which a run can be repeated."""

import contextlib
import glob
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs

from crosstune.config.components import component_name
from crosstune.config.files import plain, python_only, to_yaml
from crosstune.config.schema import own_value, yielded_keys
from crosstune.config.values import map_strings
from crosstune.registry import Registry, find, plugins
from crosstune.registry.discovery import OWN_DISTRIBUTION
from crosstune.rewards.loading import with_absolute_path
from crosstune.run.options import TrainerConfig
from crosstune.run.plan import Plan
from crosstune.storage.ownership import RUN_MARK

PATH_KEYS = ("model", "tokenizer", "chat_template", "dataset", "eval_dataset", "plugins", "image_folder")
_MODEL_KEYS = ["trainer", "backend", "precision", "max_length", "optim"]
_MODEL_KEYS += ["lora_r", "lora_alpha", "model_overrides"]
_COMPONENT_KEYS = {"trainer": "trainer", "backend": "backend", "optim": "optimizer", "collator": "collator"}
_COMPONENT_KEYS |= {"lr_scheduler_type": "scheduler", "packing_strategy": "packer", "transforms": "transform"}
_COMPONENT_KEYS |= {"report_to": "logger", "callbacks": "callback", "attention": "attention"}
_COMPONENT_KEYS |= {"eval_reward_funcs": "reward"}


def settings(plan: Plan) -> dict[str, Any]:
    """The plan's config as JSON, with paths that hold from any folder."""
    values = attrs.asdict(plan.config, recurse=False)
    for key in ("dataset", "eval_dataset"):
        values[key] = _without_rows(values[key])
    frozen = list(plan.recipe.frozen_models.values())
    values = {key: plain(value) for key, value in values.items()}
    values = {
        key: _absolute(value) if key in PATH_KEYS or value in frozen else value
        for key, value in values.items()
    }
    if plan.exam:
        values["eval_reward_funcs"] = list(map(with_absolute_path, values["eval_reward_funcs"]))
    if plan.recipe.online:
        own_keys = values.keys() - attrs.fields_dict(TrainerConfig).keys()
        values |= {key: map_strings(with_absolute_path, values[key]) for key in own_keys}
    if "://" not in plan.config.output_dir:
        values["output_dir"] = str(Path(plan.config.output_dir).expanduser().absolute())
    values |= plan.recipe.python_only
    if "allow_changes" not in yielded_keys(type(plan.config)):
        del values["allow_changes"]  # Like `resume`, it is about one start and not about the run.
    return values | {"resume": False, "overwrite_output_dir": False, "versions": _versions(plan)}


def settings_without_a_run(plan: Plan) -> dict[str, Any]:
    """The settings for a model card when a user's own loop chose the rows and the rates."""
    return {key: plain(getattr(plan.config, key)) for key in _MODEL_KEYS}


def run_yaml(values: Mapping[str, Any], changes: Sequence[str] = ()) -> bytes:
    """`changes` are those made when the run was resumed, which a config can't express."""
    lines = [f"{RUN_MARK} `crosstune train run.yaml --output-dir NEW` repeats the run."]
    if changes:
        lines = [f"{RUN_MARK} These are the latest settings of a run that changed as it was resumed:"]
        lines += [f"#   {' '.join(change.split())}" for change in changes]
    return "\n".join([*lines, to_yaml(values)]).encode()


def _without_rows(data: Any) -> Any:
    """A dataset setting, with a marker in place of rows that were given in memory."""
    if isinstance(data, list | tuple):
        entries = (isinstance(e, str | Path) or (isinstance(e, Mapping) and "path" in e) for e in data)
        return list(map(_without_rows, data)) if len(data) <= 10_000 and all(entries) else python_only(data)
    if isinstance(data, Mapping):
        return {key: _without_rows(value) for key, value in data.items()}
    return data


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _absolute(item) if key == "path" or "path" not in value else item
            for key, item in value.items()
        }
    if isinstance(value, str) and value and "{" not in value and "://" not in value:
        with contextlib.suppress(OSError, RuntimeError):
            path = Path(value).expanduser()
            if path.exists() or glob.glob(str(path), recursive=True):  # noqa: PTH207 - the pattern may be absolute
                return str(path.absolute())
    return value


def _versions(plan: Plan) -> dict[str, str]:
    """The versions of crosstune, the frameworks, and each plugin with a component or a hook in the run."""
    config = plan.config
    names = {OWN_DISTRIBUTION, "transformers"}
    names.update((Registry.get_metadata("backend", config.backend) or {}).get("requires", ()))
    names.update(
        d for module, d in plugins.installed.items() if any(n.startswith("on_") for n in vars(module))
    )
    for key, category in _COMPONENT_KEYS.items():
        value = own_value(config, key)
        for spec in value if isinstance(value, tuple) else [value]:
            entry = find(category, component_name(category, spec) or "", config.backend)
            names.update([entry.distribution] if entry and entry.distribution else [])
    versions = {}
    for name in sorted(names):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
