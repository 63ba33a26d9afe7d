"""Has the rewards score some episodes: functions on the main process, and reward models on all."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import crosstune
from crosstune import Learner, Prompts, Registry, UserError
from crosstune.rewards import Rewards, reward_columns
from crosstune_rl.episodes import Episodes
from crosstune_rl.tools import Toolbox

_KEYWORDS = ("trainer_state", "log_extra", "log_metric")
_DEVICE_KEYS = ("precision", "devices", "sharding", "trust_remote_code")
_STREAM_ROWS = 1000


class RewardModel:
    """A classifier with one output. Loading and running it take every process, so `read` precedes a call."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._given, self._learner = {"model": model, "tokenizer": tokenizer}, list[Learner]()
        self.__name__ = Path(getattr(getattr(model, "config", None), "name_or_path", model)).name or "model"

    def read(self, config: Any, pairs: Sequence[Sequence[Any]]) -> None:
        """Each pair is a prompt and its completion, which are joined as TRL joins them."""
        self._learner = self._learner or [self._load(config)]
        tokenizer, rows, variables = self._learner[0].tokenizer, [], config.chat_template_kwargs or {}
        for text in (prompt + completion for prompt, completion in pairs):
            if not isinstance(text, str):
                text = tokenizer.apply_chat_template(text, tokenize=False, **variables)
            rows.append({"input_ids": tokenizer.encode(text, add_special_tokens=False), "label": 0.0})
        self._scores = [logits.item() for logits in self._learner[0].logits(rows)]

    def __call__(self) -> list[float]:
        return self._scores

    def _load(self, config: Any) -> Learner:
        keys = {key: getattr(config, key) for key in _DEVICE_KEYS}
        if isinstance(self._given["model"], str | Path):  # A loaded one chooses its own backend.
            keys |= {"backend": config.backend, "mesh": config.mesh}
        try:
            learner = crosstune.load(self._given | keys, trainer="classify", overlong="error")
            if len(learner.config.label_names) != 1:  # type: ignore[attr-defined]
                raise UserError("It has several outputs.")
        except UserError as error:
            raise UserError(
                f"The reward {self.__name__} is no classifier with one output. {error}"
            ) from error
        return learner


class Scorer:
    def __init__(self, config: Any, toolbox: Toolbox, tokenizers: Sequence[Any]) -> None:
        padded = zip(config.reward_funcs, [*tokenizers, *[None] * len(config.reward_funcs)], strict=False)
        funcs = [RewardModel(spec, tokenizer) if _is_model(spec) else spec for spec, tokenizer in padded]
        if not funcs and not toolbox.rewards:
            raise UserError("There is no reward. Set `reward_funcs`, or give an environment `get_reward`.")
        self._models = [each for each in funcs if isinstance(each, RewardModel)]
        self._rewards, self._columns = Rewards(funcs + toolbox.rewards), list[str]()
        self.names = self._rewards.names
        self.weights = np.ones(len(self.names))
        self.weights[: len(funcs)] = config.reward_weights or 1.0

    def check(self, rows: Iterable[Mapping[str, Any]], config: Any) -> None:
        """Refuse a reward that these rows can't serve. A column that only some have is None in the others."""
        keywords = [*_KEYWORDS, "environments"] if config.environment_factory else _KEYWORDS
        first = islice(rows, _STREAM_ROWS if config.streaming else None)
        self._columns = self._rewards.check_rows(first, keywords)

    def score(self, learner: Learner, prompts: Prompts, episodes: Episodes) -> tuple[Any, Any, Any]:
        """Scores [episodes, rewards], and what rewards gave to `log_metric` and to `log_extra`."""
        if self._models:
            pairs = learner.on_main(lambda: [[each.prompt, each.completion] for each in episodes.each])
            for model in self._models:
                model.read(learner.config, pairs)
        metrics, extra = defaultdict(list), dict[str, list[Any]]()

        def score() -> tuple[Any, Any]:
            # A reward may change what it is given, and these are still to be logged and trained on.
            copies = [copy.deepcopy((each.prompt, each.completion, each.ids)) for each in episodes.each]
            asked, said, ids = zip(*copies, strict=True)
            absent = {name: [None] * len(ids) for name in self._columns}
            scores = self._rewards.score(
                asked,
                said,
                ids,
                absent | reward_columns(prompts.rows, learner.tokenizer) | episodes.columns,
                prompts.places,
                trainer_state=SimpleNamespace(global_step=prompts.step, max_steps=prompts.total_steps),
                log_extra=lambda column, values: extra.update({column: list(values)}),
                log_metric=lambda name, value: metrics[name].append(float(value)),
            )
            return scores.tolist(), {name: float(np.mean(values)) for name, values in metrics.items()}

        scores, logged = learner.on_main(score)
        return np.array(scores), logged, extra


def _is_model(spec: Any) -> bool:
    if not isinstance(spec, str):
        return isinstance(spec, Path) or hasattr(spec, "save_pretrained")
    is_name = ":" in spec or spec.endswith(".py") or Registry.exists("reward", spec)
    return not is_name and ("/" in spec or Path(spec).is_dir())
