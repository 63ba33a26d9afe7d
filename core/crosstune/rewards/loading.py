"""From an entry of a config to the reward that it names."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from crosstune.config.components import build_component, component_name, import_object
from crosstune.config.schema import call_with_options
from crosstune.data.formats.cells import brief
from crosstune.errors import UserError
from crosstune.registry import Registry

Reward = Callable[..., Any]

_FORMS = "a registered name, `file.py:function`, `module:function` or a function"


def load_reward(spec: Any) -> tuple[str, Reward]:
    """The reward's name, and the reward. A class is built, with the entry's options."""
    name = component_name("reward", spec)
    given = {key: value for key, value in spec.items() if key != "name"} if isinstance(spec, Mapping) else {}
    if name is None:
        reward = call_with_options(spec, {}, f"reward {_own_name(spec)!r}") if inspect.isclass(spec) else spec
        name = _own_name(reward)
    elif name.endswith(".py"):
        raise UserError(f"{name} is a file. Name a function in it, as `{name}:function`.")
    elif ":" not in name or Registry.exists("reward", name):
        reward = build_component("reward", spec)
    else:
        reward, name = import_object(name), name.rpartition(":")[2]
        if inspect.isclass(reward):
            reward = call_with_options(reward, given, f"reward {name!r}")
        elif given:
            raise UserError(f"The reward {name!r} is a function, so it has no options. A class may have.")
    if not callable(reward):
        raise UserError(f"A reward is {_FORMS}, not {brief(reward)}.")
    return name, reward


def with_absolute_path(spec: Any) -> Any:
    """The entry as it can be read from any folder."""
    if isinstance(spec, Mapping) and "name" in spec:
        return {**spec, "name": with_absolute_path(spec["name"])}
    file, _, function = spec.rpartition(":") if isinstance(spec, str) else ("", "", "")
    return f"{Path(file).expanduser().absolute()}:{function}" if file.endswith(".py") else spec


def _own_name(reward: Any) -> str:
    while isinstance(reward, partial):
        reward = reward.func
    return str(getattr(reward, "__name__", type(reward).__name__))
