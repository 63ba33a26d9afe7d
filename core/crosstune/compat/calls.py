"""Lets a trainer be constructed as TRL's are: the model first, and with their keywords."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from crosstune.compat.defaults import differing
from crosstune.compat.rules import ForeignKeys, Values
from crosstune.config.schema import Options
from crosstune.console import show_messages
from crosstune.errors import UserError

logger = logging.getLogger(__name__)

_ORDER = ("args", "data_collator", "train_dataset", "eval_dataset", "processing_class")
_OPTIMIZER = "Choose them with `optim`, `lr_scales` and `lr_scheduler_type`, or register your own"
_REFUSED = {
    "ref_model": "Leave it out: the reference is `model` as it was before training",
    "model_init": "Pass what it returns as `model`",
    "compute_loss_func": "Subclass the trainer, and write it as `loss(self, outputs, xp)`",
    "optimizers": _OPTIMIZER,
    "optimizer_cls_and_kwargs": _OPTIMIZER,
    "preprocess_logits_for_metrics": "Return metrics from `loss`, or in a classifier use `compute_metrics`",
    "quantization_config": "Set `load_in_4bit` in the config",
}
"""TRL's keywords that have no meaning here, and our way to do each."""


def takes_trl_calls(init: Callable[..., None]) -> Callable[..., None]:
    """For `Trainer.__init__`, whose own order is EasyDeL's."""

    @functools.wraps(init)
    def accepting(self: Any, *ordered: Any, **given: Any) -> None:
        if ordered and _is_model(ordered[0]) and "model" not in given:
            ordered, given = (), dict(**_named(ordered, self.needs_reference), **given)
        if "tokenizer" in given:
            given = dict(processing_class=given.pop("tokenizer"), **given)
        for key, way_out in _REFUSED.items():
            if given.pop(key, None) not in (None, (None, None)):
                raise UserError(f"crosstune's trainers take no `{key}`. {way_out}.")
        init(self, *ordered, **given)

    return accepting


def announce_defaults(values: Values, own: ForeignKeys) -> None:
    """For a trainer with no config, as in TRL's quick starts, where no foreign key would prompt this."""
    show_messages()
    for notice in differing(values, "trl", own):
        logger.info("%s", notice)


def _is_model(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) or hasattr(value, "save_pretrained")


def _named(ordered: Sequence[Any], needs_reference: bool) -> dict[str, Any]:
    has_reference = needs_reference and len(ordered) > 1 and not isinstance(ordered[1], Options)
    names = ("model", "ref_model", *_ORDER) if has_reference else ("model", *_ORDER)
    if len(ordered) > len(names):
        raise TypeError(f"Pass the arguments after `{names[-1]}` by keyword.")
    return dict(zip(names, ordered, strict=False))
