"""`eval_replies.jsonl`: a line for each reply that `eval_reward_funcs` scored."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import attrs
import cattrs

from crosstune.monitor.metrics import read_records
from crosstune.storage.ownership import REPLIES_FILE
from crosstune.storage.store import Store, explaining_failure


@attrs.frozen(kw_only=True)
class ScoredReply:
    step: int
    set: str
    """Empty for an evaluation set with no name."""
    row: str
    """Its file and line."""
    prompt: str
    """Of a chat, the last message."""
    answer: str | None
    reply: str
    finish_reason: str
    rewards: dict[str, float | None]
    extra: dict[str, Any]
    """What rewards gave to `log_extra`."""


def log_replies(store: Store, replies: Iterable[ScoredReply]) -> None:
    lines = (json.dumps(attrs.asdict(reply), default=str) + "\n" for reply in replies)
    with explaining_failure(store):
        store.append(REPLIES_FILE, "".join(lines).encode())


def read_replies(store: Store) -> list[ScoredReply]:
    """Without any line that is not whole."""
    replies = []
    for record in read_records(store, REPLIES_FILE):
        with contextlib.suppress(cattrs.BaseValidationError):
            replies.append(cattrs.structure(record, ScoredReply))
    return replies
