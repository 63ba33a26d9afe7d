"""From prompts to replies: reads the prompts, sets what stops them, and runs them the fastest right way."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import attrs
import numpy as np

from crosstune.backend.engine import Cluster, Engine, SamplingEngine
from crosstune.backend.features import features, require_features
from crosstune.config.schema import Options, option, options, own_value
from crosstune.console import activity
from crosstune.data.examples import Chat
from crosstune.data.formats.rows import RowView
from crosstune.data.images.reader import KeyedIds
from crosstune.data.tokens.prompts import read_prompt
from crosstune.data.tokens.tokenizer import decode, end_of_turn_ids
from crosstune.errors import UserError
from crosstune.layout.memory import sampling_bytes
from crosstune.models.configs import position_limit
from crosstune.run.plan import Plan
from crosstune.run.processes import on_all, on_main
from crosstune.sampling.choice import Chooser
from crosstune.sampling.one_by_one import one_by_one
from crosstune.sampling.responses import Respond, Responses
from crosstune.sampling.rollout import Reply, Rollout, Stops
from crosstune.sampling.scheduler import in_batches

logger = logging.getLogger(__name__)


@options
class SamplingOptions(Options):
    """Sampling"""

    max_new_tokens: int = option(default=256, help="The longest reply.", at_least=1)
    temperature: float | None = option(
        default=None, help="0 is greedy. Default: 0, or 1 if `top_k`, `top_p` or `min_p` is set.", at_least=0
    )
    top_k: int | None = option(default=None, help="Sample from this many likeliest tokens.", at_least=1)
    top_p: float | None = option(
        default=None, help="Sample from the fewest tokens that hold this much probability.", above=0
    )
    min_p: float = option(
        default=0.0, help="Leave out tokens below this share of the likeliest's chance.", at_least=0, below=1
    )
    repetition_penalty: float = option(default=1.0, help="Above 1, makes seen tokens less likely.", above=0)
    stop: tuple[str, ...] = option(default=(), help="Texts that end a reply, and are left out of it.")

    @property
    def chooser(self) -> Chooser:
        usual = 1.0 if self.top_k or self.top_p or self.min_p else 0.0
        return Chooser(
            temperature=usual if self.temperature is None else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p or 1.0,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
        )


@attrs.define(eq=False)
class Sampler:
    """Its methods are collective: every process gives the same prompts, and gets the same replies."""

    _plan: Plan
    _engine: Engine
    _cluster: Cluster
    _said: set[str] = attrs.Factory(set)

    def rollouts(
        self, prompts: Iterable[Any], options: SamplingOptions, *, n: int, seed: int, has_turns: bool = False
    ) -> list[Rollout]:
        """`n` for each prompt, not yet begun. So every prompt is checked before the first is answered."""
        plan = self._plan
        require_features(plan.config.backend, {"generation": "Sampling"})
        if isinstance(prompts, str | Mapping):
            raise UserError("Give a list of prompts. For one, write `[prompt]`.")
        if n < 1 or seed < 0 or "" in options.stop:
            raise UserError("`n` must be at least 1, `seed` at least 0, and no text in `stop` may be empty.")
        stops, (limit, hard) = _stops(plan, options.stop), position_limit(plan.model_config)
        tokenised: list[list[int]] = []

        def read() -> int:
            tokenised.extend(prompt_tokens(plan, each, f"Prompt {i}") for i, each in enumerate(prompts))
            return hash((n, seed, *(hash(tuple(ids)) for ids in tokenised)))

        if len(set(on_all(self._cluster, read))) > 1:
            raise UserError("The processes gave different prompts or seeds. Give each all of the prompts.")
        return [
            Rollout(
                prompt=ids,
                images=ids.images if isinstance(ids, KeyedIds) else (),
                index=index,
                number=number,
                seed=seed,
                room=min(options.max_new_tokens, limit - len(ids)) if hard else options.max_new_tokens,
                stops=stops,
                has_turns=has_turns,
            )
            for index, ids in enumerate(tokenised)
            for number in range(n)
        ]

    def run(
        self, rollouts: Sequence[Rollout], options: SamplingOptions, respond: Respond | None = None
    ) -> Iterator[list[Rollout]]:
        """Run them to their ends. Yields those that have changed, as they do."""
        plan, cluster, choose = self._plan, self._cluster, options.chooser
        slow = self._one_at_a_time(rollouts)
        responses = Responses(partial(self._response, respond), partial(on_main, cluster))
        with contextlib.closing(responses), _explaining_memory():
            if plan.vision:
                plan.vision.expect(image for each in rollouts if each not in slow for image in each.images)
            if fast := [each for each in rollouts if each not in slow]:
                gigabytes = own_value(plan.config, "sampling_memory_gb")
                memory = sampling_bytes(gigabytes, self._engine.budget.state_bytes, cluster.device_memory)
                decoder = cast(SamplingEngine, self._engine).decoder()
                yield from in_batches(
                    decoder, fast, choose, responses, replicas=cluster.replicas, memory=memory
                )
            for rollout in (each for each in rollouts if each in slow):
                yield from one_by_one(self._engine.generate, rollout, choose, responses)

    def finished(
        self, rollouts: Sequence[Rollout], options: SamplingOptions, respond: Respond | None = None
    ) -> Iterator[Rollout]:
        """Each rollout in order, once it has ended, with a display of the progress."""
        given = 0
        with activity("Sampling", "replies", len(rollouts)) as shown:
            for changed in self.run(rollouts, options, respond):
                shown.done += sum(each.status == "done" for each in changed)
                while given < len(rollouts) and rollouts[given].status == "done":
                    yield rollouts[given]
                    given += 1

    def _one_at_a_time(self, rollouts: Sequence[Rollout]) -> set[Rollout]:
        backend, threshold = self._plan.config.backend, self._plan.spec.rope_threshold
        if "batched_sampling" not in features(backend):
            reason: str | None = f"the backend {backend} has no batched sampling"
        else:
            reason = cast(SamplingEngine, self._engine).why_no_decoder() if rollouts else None
        slow = {r for r in rollouts if reason or (threshold and len(r.prompt) + r.room > threshold + 1)}
        message = (
            f"Replies are made one at a time, which is slower: {reason}."
            if reason
            else f"Replies that may pass {threshold} tokens, where RoPE changes, are made one at a time."
        )
        if slow and message not in self._said:
            self._said.add(message)
            logger.info("%s", message)
        return slow

    def _response(self, respond: Respond | None, index: int, number: int, reply: Reply) -> list[int] | None:
        ids = respond(index, number, reply) if respond else None
        if ids is None:
            return None
        if isinstance(ids, str):
            raise UserError("`respond` gave a text. It must give token ids, or None to end the rollout.")
        return _known_ids(self._plan, list(map(int, ids)), f"The response for prompt {index}")


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(
            f"Out of memory while sampling ({cause}). Lower `sampling_memory_gb`, which doesn't change the "
            "replies, or ask for fewer new tokens."
        ) from error


def _stops(plan: Plan, texts: Sequence[str]) -> Stops:
    """A special token leaves no text, so one that is named as a stop is known by its id."""
    named = [
        i for i, token in plan.tokenizer.added_tokens_decoder.items() if token.special and str(token) in texts
    ]
    return Stops({*stop_ids(plan), *named}, texts, partial(decode, plan.tokenizer))


def stop_ids(plan: Plan) -> list[int]:
    """The end of a turn, and every EOS that the tokenizer or the model names."""
    ids = [*turn_enders(plan), plan.tokenizer.eos_token_id]
    if plan.tokenizer.eos_token_id is None:
        ids.append(plan.tokenizer.sep_token_id)
    if not plan.spec.from_scratch:
        ids += base_eos_ids(plan)
    return [token for token in dict.fromkeys(ids) if token is not None]


def turn_enders(plan: Plan) -> dict[int, str]:
    ids = end_of_turn_ids(plan.tokenizer, plan.config.chat_template_kwargs)
    return {token: plan.tokenizer.convert_ids_to_tokens(token) for token in ids}


def base_eos_ids(plan: Plan) -> list[int]:
    """The tokens on which the model stopped before this run."""
    eos = plan.base.generation_config.get("eos_token_id")
    if eos is None:
        eos = getattr(plan.base.spec.config.get_text_config(), "eos_token_id", None)
    return [] if eos is None else [eos] if isinstance(eos, int) else list(eos)


def as_spoken(plan: Plan, text: str) -> Any:
    """`text` as a prompt: a user's message if there is a chat template, and otherwise itself."""
    return [{"role": "user", "content": text}] if plan.tokenizer.chat_template else text


def prompt_tokens(plan: Plan, prompt: Any, name: str = "The prompt") -> list[int]:
    """The ids of a prompt: messages, plain text, token ids, or a row whose last reply is left off.

    An image's tokens have its key.
    """
    config = plan.config
    plan.spec.head.require_tokens("generate text", "Use `crosstune predict`.")
    try:
        ids = read_prompt(prompt, config.columns or {})
        if isinstance(ids, str | Chat):
            row = RowView(prompt, config.columns or {}) if isinstance(prompt, Mapping) else None
            ids = plan.encoder.read_prompt(ids, row)[1]
        own_ids, placed = plan.encoder.images.unkeyed(np.array(ids, np.int64))
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    if not ids:
        raise UserError(f"{name} has no tokens. It needs at least 1.")
    limit, hard = position_limit(plan.model_config)
    is_stretched = not hard and (plan.spec.rope_threshold == limit or (config.max_length or 0) > len(ids))
    if len(ids) >= limit and not is_stretched:
        raise UserError(
            f"{name} has {len(ids)} tokens and the model {limit} positions, so there is no room for a reply. "
            f"Shorten it{'' if hard else ', or raise `max_length` to go past what the model was made for'}."
        )
    _known_ids(plan, own_ids[own_ids == ids].tolist(), name)
    return KeyedIds(ids, [image for image, _, _ in placed]) if placed else ids


def _known_ids(plan: Plan, ids: list[int], name: str) -> list[int]:
    size = plan.model_config.get_text_config().vocab_size
    if outside := [token for token in ids if not 0 <= token < size]:
        raise UserError(f"{name} has {outside[0]}, which is no token's id.")
    return ids
