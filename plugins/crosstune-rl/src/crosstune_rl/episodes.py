"""Samples one episode for each prompt: with a sampler and any tools, or with the user's `rollout_func`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from crosstune import Chat, Learner, Prompts, Reply, Tokens, UserError
from crosstune.rewards import reward_inputs
from crosstune_rl.tools import Session, Toolbox

Respond = Callable[[int, int, Reply], Sequence[int] | None]
_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


@attrs.define(kw_only=True, eq=False)
class Episode:
    prompt_ids: list[int]
    ids: list[int]
    """All that follows the prompt."""
    own: list[bool]
    """Which of those the model wrote."""
    values: dict[str, Any]
    """Log-probabilities of `ids`, by name. The sampler's are `sampled`."""
    truncated: bool
    prompt: Any
    """This and `completion` are as rewards get them. With tools, only the main process has the results."""
    completion: Any
    learned: bool = True

    def tokens(self) -> Tokens:
        ids, context = np.array(self.prompt_ids + self.ids), (len(self.prompt_ids), 0)
        labels = np.where(np.pad(self.own, context) & self.learned, ids, -100)
        return Tokens(ids, labels, {name: np.pad(each, context) for name, each in self.values.items()})


@attrs.frozen(eq=False)
class Episodes:
    each: list[Episode]
    sessions: list[Session] = attrs.Factory(list)
    """Only on the main process."""
    columns: dict[str, list[Any]] = attrs.Factory(dict)
    """For rewards, beside the rows'."""


def builtin_sampler(learner: Learner, prompts: list[list[int]], respond: Respond | None, **rules: Any) -> Any:
    return [turns for (turns,) in learner.converse(prompts, respond, **rules)]


def play(learner: Learner, prompts: Prompts, sampler: Callable[..., Any], toolbox: Toolbox) -> Episodes:
    config: Any = learner.config
    sessions: list[Session] = []

    def reset() -> list[str | None]:
        opened = list(map(toolbox.open, prompts.rows))
        sessions.extend(session for session, _ in opened)
        return [observation for _, observation in opened]

    contents, ids = list(prompts.contents), list(prompts.token_ids)
    for index, observation in enumerate(learner.on_main(reset)):
        if toolbox.has_environments and isinstance(chat := contents[index], Chat):
            if not (text := chat.messages[-1]["content"] + (observation or "")):
                raise UserError(f"{prompts.places[index]} has no `prompt`, and its environment gave none.")
            contents[index] = attrs.evolve(
                chat, messages=[*chat.messages[:-1], {**chat.messages[-1], "content": text}]
            )
            ids[index] = learner.encode_prompt(contents[index])

    def respond(index: int, _: int, reply: Reply) -> list[int] | None:
        if not sessions[index].tools or len(sessions[index].results) == config.max_tool_calling_iterations:
            return None
        calls = _read(learner, [contents[index]], [reply]).completions[0][0].get("tool_calls")
        return learner.encode_response(sessions[index].answer(calls)) if calls else None

    rules = {"temperature": config.temperature, "top_k": config.top_k or 0, "top_p": config.top_p}
    rules |= {"min_p": config.min_p or 0.0, "repetition_penalty": config.repetition_penalty}
    rules |= {"max_new_tokens": config.max_completion_length, "seed": prompts.seed}
    rollouts = sampler(learner, ids, respond if any(toolbox.schemas.values()) else None, **rules)
    if len(rollouts) != len(ids) or not all(rollouts):
        raise UserError(f"The sampler must give a list of turns for each of its {len(ids)} prompts.")

    asked = [content for content, turns in zip(contents, rollouts, strict=True) for _ in turns]
    read = _read(learner, asked, [turn for turns in rollouts for turn in turns])
    spoken, episodes = zip(read.prompts, read.completions, strict=True), []
    for index, turns in enumerate(rollouts):
        (prompt, completion), *later = (next(spoken) for _ in turns)
        for results, (_, message) in zip(sessions[index].results if sessions else (), later, strict=False):
            completion += results + message
        episodes.append(_joined(turns, prompt_ids=ids[index], prompt=prompt, completion=completion))
    columns = {"environments": [each.environment for each in sessions]} if toolbox.has_environments else {}
    return Episodes(episodes, sessions, columns)


def play_custom(learner: Learner, prompts: Prompts, rollout_func: Callable[[list[Any]], Any]) -> Episodes:
    """Every process calls it, since it may sample with the learner. The main one's result counts."""
    asked = [list(map(dict, each.messages)) if isinstance(each, Chat) else each for each in prompts.contents]
    given = rollout_func(asked)
    found = learner.on_main(partial(_custom_tokens, given, len(asked)))
    texts = learner.tokenizer.batch_decode([each["ids"] for each in found], skip_special_tokens=True)
    replies = [Reply(text, each["ids"], np.empty(0), "stop") for text, each in zip(texts, found, strict=True)]
    read = _read(learner, prompts.contents, replies)
    episodes = [
        Episode(
            **each, truncated=each["ids"][-1] not in learner.stop_ids, prompt=prompt, completion=completion
        )
        for each, prompt, completion in zip(found, read.prompts, read.completions, strict=True)
    ]
    extra = {key: value for key, value in given.items() if key not in (*_REQUIRED, "env_mask")}
    return Episodes(
        episodes, [], {k: v if isinstance(v, list) else [v] * len(asked) for k, v in extra.items()}
    )


def _custom_tokens(given: Any, count: int) -> list[dict[str, Any]]:
    if not isinstance(given, Mapping) or any(key not in given for key in _REQUIRED):
        raise UserError(f"`rollout_func` must return a dict with {', '.join(_REQUIRED)}.")
    lists = {k: v for k, v in given.items() if v is not None and (k in _REQUIRED or isinstance(v, list))}
    if wrong := [key for key, value in lists.items() if len(value) != count]:
        raise UserError(f"`rollout_func` got {count} prompts, and gave {len(lists[wrong[0]])} `{wrong[0]}`.")
    found = []
    for index in range(count):
        prompt, ids = (list(map(int, given[key][index])) for key in _REQUIRED[:2])
        own = list(map(bool, lists["env_mask"][index])) if "env_mask" in lists else [True] * len(ids)
        logprobs = np.ravel(np.array(lists["logprobs"][index], float)).tolist() if "logprobs" in lists else []
        if not (prompt and ids) or len(own) != len(ids) or len(logprobs or ids) != len(ids):
            raise UserError(
                f"Rollout {index} of `rollout_func` needs a prompt and a completion, and as many `logprobs` "
                f"and `env_mask` as its {len(ids)} `completion_ids`."
            )
        values = {"sampled": logprobs or [np.nan] * len(ids)}
        found.append({"prompt_ids": prompt, "ids": ids, "own": own, "values": values})
    return found


def _read(learner: Learner, contents: Sequence[Any], replies: Sequence[Reply]) -> Any:
    return reward_inputs([{}] * len(replies), replies, learner.tokenizer, prompts=contents)


def _joined(turns: Sequence[Reply], **fields: Any) -> Episode:
    ids, own, logprobs = list[int](), list[bool](), list[float]()
    for turn in turns:
        ids += [*turn.token_ids, *turn.response_ids]
        own += [True] * len(turn.token_ids) + [False] * len(turn.response_ids)
        logprobs += [*map(float, turn.logprobs), *[0.0] * len(turn.response_ids)]
    truncated = turns[-1].finish_reason == "length"
    return Episode(ids=ids, own=own, values={"sampled": logprobs}, truncated=truncated, **fields)
