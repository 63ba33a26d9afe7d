"""Fine-tune Hugging Face language models on PyTorch or JAX.

`__all__` is the public surface, with `crosstune.backend` for backend authors and `crosstune.testing` for
tests. Names are imported on first use, so `import crosstune` is quick and imports no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosstune.api import evaluate, load, train
    from crosstune.backend.objective import Outputs, linear_loss
    from crosstune.config.components import build_component, import_object
    from crosstune.config.schema import option, options, own_value
    from crosstune.data.collators import (
        DataCollatorForCompletionOnlyLM,
        DataCollatorForLanguageModeling,
        DataCollatorWithFlattening,
    )
    from crosstune.data.examples import Chat, Completion, Document, Example, Text, Tokens, Words
    from crosstune.data.formats.detect import read_example
    from crosstune.data.formats.messages import read_messages
    from crosstune.errors import RegistryError, RowError, UserError
    from crosstune.layout.batch import Batch
    from crosstune.monitor.events import StepResult
    from crosstune.registry import Registry
    from crosstune.registry.hooks import hookimpl
    from crosstune.run.learner import Learner
    from crosstune.run.options import TrainerConfig
    from crosstune.run.rollouts import Prompts, Rollouts
    from crosstune.run.row_encoder import RowEncoder
    from crosstune.run.run import Run
    from crosstune.sampling.rollout import Reply
    from crosstune.storage.exporter import ExportedModel
    from crosstune.trainers.base import Trainer
    from crosstune.trainers.online import OnlineTrainer
    from crosstune.trainers.sft import SFTConfig, SFTTrainer

_HOMES = {
    "api": ["evaluate", "load", "train"],
    "layout.batch": ["Batch"],
    "backend.objective": ["Outputs", "linear_loss"],
    "run.options": ["TrainerConfig"],
    "run.learner": ["Learner"],
    "run.run": ["Run"],
    "run.row_encoder": ["RowEncoder"],
    "sampling.rollout": ["Reply"],
    "monitor.events": ["StepResult"],
    "storage.exporter": ["ExportedModel"],
    "trainers.base": ["Trainer"],
    "trainers.online": ["OnlineTrainer"],
    "run.rollouts": ["Prompts", "Rollouts"],
    "config.components": ["build_component", "import_object"],
    "trainers.sft": ["SFTConfig", "SFTTrainer"],
    "config.schema": ["option", "options", "own_value"],
    "data.collators": [
        "DataCollatorForCompletionOnlyLM",
        "DataCollatorForLanguageModeling",
        "DataCollatorWithFlattening",
    ],
    "data.formats.detect": ["read_example"],
    "data.formats.messages": ["read_messages"],
    "errors": ["RegistryError", "RowError", "UserError"],
    "data.examples": ["Chat", "Completion", "Document", "Example", "Text", "Tokens", "Words"],
    "registry.hooks": ["hookimpl"],
    "registry": ["Registry"],
}

__all__ = [
    "Batch",
    "Chat",
    "Completion",
    "DataCollatorForCompletionOnlyLM",
    "DataCollatorForLanguageModeling",
    "DataCollatorWithFlattening",
    "Document",
    "Example",
    "ExportedModel",
    "Learner",
    "OnlineTrainer",
    "Outputs",
    "Prompts",
    "Registry",
    "RegistryError",
    "Reply",
    "Rollouts",
    "RowEncoder",
    "RowError",
    "Run",
    "SFTConfig",
    "SFTTrainer",
    "StepResult",
    "Text",
    "Tokens",
    "Trainer",
    "TrainerConfig",
    "UserError",
    "Words",
    "build_component",
    "evaluate",
    "hookimpl",
    "import_object",
    "linear_loss",
    "load",
    "option",
    "options",
    "own_value",
    "read_example",
    "read_messages",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"crosstune.{module}"), name)
    raise AttributeError(f"module 'crosstune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
