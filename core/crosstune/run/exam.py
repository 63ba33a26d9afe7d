"""The part of a plan that `eval_reward_funcs` adds: the rewards, and a question for each evaluation row."""

from collections.abc import Mapping
from typing import Any

import attrs

from crosstune.config.schema import own_value
from crosstune.data.feeds.feed import Data
from crosstune.data.formats.formatting import formatted
from crosstune.data.formats.rows import RowView, fold
from crosstune.data.samples import SourceRow
from crosstune.data.tokens.encoder import Encoder
from crosstune.errors import RowError, UserError
from crosstune.models.configs import position_limit
from crosstune.models.heads import Head
from crosstune.rewards import Rewards
from crosstune.rewards.questions import Question, by_column, question_about, question_in_content
from crosstune.run.options import TrainerConfig
from crosstune.run.recipe import Recipe

KEY = "eval_reward_funcs"
TRL_KEYWORDS = ("trainer_state", "log_extra", "log_metric")
"""What rewards are given beside the replies and the columns."""


@attrs.frozen
class Item:
    question: Question
    prompt_ids: list[int]
    place: str


@attrs.frozen(eq=False)
class Exam:
    rewards: Rewards
    sets: Mapping[str, list[Item]]
    """By the name of the evaluation set."""
    columns: list[str]
    """Those of all the sets. A reward may be meant for one set alone, and gets None from the others."""


def evaluation_rewards(config: TrainerConfig, head: Head) -> Rewards | None:
    if not (funcs := own_value(config, KEY)):
        return None
    head.require_tokens("generate", f"Remove `{KEY}`.")
    return Rewards(funcs, KEY)


def set_exam(
    rewards: Rewards, data: Data, config: TrainerConfig, recipe: Recipe, encoder: Encoder, model_config: Any
) -> Exam:
    """Each row is read as the trainer reads it, and its last reply is left off."""
    (limit, is_hard), tokenizer = position_limit(model_config), encoder.tokenizer
    ignored = frozenset(map(fold, own_value(config, "ignore_keys")))

    def item(row: SourceRow) -> Item | None:
        viewed, _ = formatted(row, recipe.formatting_func, config.dataset_text_field, ignored)
        if (example := recipe.transform(viewed)) is None:
            return None
        # Rewards also get the columns that formatting or `ignore_keys` kept from the trainer.
        columns = RowView({**row.data, **viewed.data}, {**row.columns, **viewed.columns})
        question = question_in_content(example.contents[0], columns, tokenizer)
        if recipe.online:  # Its transform has left the reply off.
            question = question_about(question.prompt, columns, tokenizer)
        ids = question.prompt
        if not isinstance(ids, list):
            ids = encoder.read_prompt(ids, viewed, row.folder)[1]
        if not ids or (is_hard and len(ids) >= limit):
            raise UserError(
                f"Its prompt has {len(ids)} tokens, and a reply needs at least 1 and fewer than {limit}. "
                "Mend the row, or take it out."
            )
        return Item(question, ids, row.place)

    def item_if_usable(row: SourceRow) -> Item | None:
        try:
            return item(row)
        except UserError as error:
            if isinstance(error, RowError) and config.on_bad_row == "skip":
                return None
            raise UserError(f"`{KEY}` can't ask {row.place}. {error}") from error

    sets = {
        name: list(filter(None, map(item_if_usable, rows()))) for name, rows in data.evaluation_rows.items()
    }
    if not all(sets.values()):
        raise UserError(f"`{KEY}` has no row to ask in `eval_dataset`. Name a file to evaluate on.")
    columns = by_column([each.question for items in sets.values() for each in items])
    rewards.check(columns, TRL_KEYWORDS)
    return Exam(rewards, sets, list(columns))
