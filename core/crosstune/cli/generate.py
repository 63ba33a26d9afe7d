"""`crosstune generate`"""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import attrs

from crosstune.cli.configs import IMAGE_KEYS, MODEL_KEYS, in_several_processes
from crosstune.cli.flags import take_options
from crosstune.cli.help import keys_text, parse_arguments
from crosstune.cli.replies import model_config, show, stream_reply
from crosstune.config.schema import option, options
from crosstune.data.examples import Chat
from crosstune.data.formats.rows import RowView, view
from crosstune.data.samples import SourceRow
from crosstune.data.sources.entries import parse_entries
from crosstune.data.sources.source import open_sources
from crosstune.data.tokens.prompts import read_prompt
from crosstune.errors import UserError
from crosstune.run.devices import connect
from crosstune.run.learner import Learner
from crosstune.run.plan import Plan
from crosstune.run.sampling import SamplingOptions, as_spoken, prompt_tokens
from crosstune.trainers.base import learner_for, plan_for
from crosstune.trainers.sft import SFTConfig, SFTTrainer

ABOUT = """\
Streams the reply to --prompt. With --dataset, prints a JSON line for each reply, in the file's order:
{"row", "text", "token_ids", "finish_reason"}. With a CONFIG, the model is that run's output."""


@options
class GenerateOptions(SamplingOptions):
    """Prompt"""

    prompt: str | None = option(default=None, help="What the user says, or the text to continue.")
    image: tuple[str, ...] = option(
        default=(), help="Files that go with --prompt: first, or at each <image>."
    )
    system: str | None = option(default=None, help="A system message. It replaces a row's own.")
    chat: Literal["auto"] | bool = option(
        default="auto", help="Send text as a user's message. auto: --prompt, if there is a chat template."
    )
    n: int = option(default=1, help="Replies for each row of --dataset.", at_least=1)


def command(arguments: Sequence[str]) -> int | None:
    usage = "generate [CONFIG] --model DIR (--prompt TEXT | --dataset FILE)"
    keys = keys_text(GenerateOptions)
    keys += keys_text(
        SFTConfig, (*MODEL_KEYS, *IMAGE_KEYS, "dataset", "columns", "devices", "sampling_memory_gb")
    )
    file, flags = parse_arguments(arguments, usage, ABOUT, keys, literal=["stop"])
    own = take_options(GenerateOptions, flags)
    if own.prompt is None:
        if flags.get("dataset") is None:
            raise UserError("Say what to reply to, with `--prompt TEXT` or `--dataset FILE`.")
        if own.image:
            raise UserError("`--image` goes with `--prompt`. A row of `--dataset` has its own, in `images`.")
        return _reply_to_rows(model_config(file, flags, ["columns", "image_folder"]), own, arguments)
    if own.n > 1:
        raise UserError("`--prompt` gets one reply. For several, put it in a file and use `--dataset`.")
    learner = learner_for(SFTTrainer(model_config(file, flags)), feeds=False)
    prompt = as_spoken(learner.plan, own.prompt) if own.chat == "auto" else own.prompt
    content = _addressed(read_prompt(prompt, {}), own)
    if own.image:
        content = learner.plan.encoder.read_prompt(content, RowView({"images": own.image}, {}))[1]
    stream_reply(learner, content, own, learner.config.seed)
    return None


def _reply_to_rows(config: SFTConfig, own: GenerateOptions, arguments: Sequence[str]) -> int | None:
    if (status := in_several_processes(config, ["generate", *arguments])) is not None:
        return status
    devices = connect(config)
    plan = plan_for(SFTTrainer(config), devices, feeds=False)
    prompts = {number: _row_prompt(plan, row, own) for number, row in _numbered_rows(config)}
    learner, numbers = Learner(plan, devices), list(prompts)
    rollouts = learner.sampler.rollouts(prompts.values(), own, n=own.n, seed=config.seed)
    for rollout in learner.sampler.finished(rollouts, own):
        (reply,) = rollout.turns
        line = {"row": numbers[rollout.index], "text": reply.text, "token_ids": reply.token_ids}
        line["finish_reason"] = reply.finish_reason
        # With escapes, a file is valid JSON whatever the locale's encoding.
        show(learner, json.dumps(line, ensure_ascii=not sys.stdout.isatty()) + "\n")
    return None


def _numbered_rows(config: SFTConfig) -> Iterator[tuple[int, SourceRow]]:
    """A row keeps its number when earlier ones are filtered out. Numbers go on from one file to the next."""
    number = -1
    for source in open_sources(parse_entries(config.dataset), config, "dataset", evaluation=False):
        first = number + 1
        for row in source.rows():
            yield (number := first + row.index), row


def _row_prompt(plan: Plan, row: SourceRow, own: GenerateOptions) -> list[int]:
    try:
        content = _addressed(read_prompt(view(row), {}), own)
        if not isinstance(content, list):
            content = plan.encoder.read_prompt(content, view(row), row.folder)[1]
    except UserError as error:
        raise UserError(f"{row.place}: {error}") from error
    return prompt_tokens(plan, content, f"The prompt of {row.place}")


def _addressed(content: str | Chat | list[int], own: GenerateOptions) -> Any:
    """`content` after `--chat` and `--system`."""
    if own.chat is not True and own.system is None:
        return content
    if isinstance(content, list):
        raise UserError("Token ids can't take `--chat` or `--system`. Remove those, or give text.")
    chat = Chat([{"role": "user", "content": content}]) if isinstance(content, str) else content
    if own.system is None:
        return chat
    others = chat.messages[1:] if chat.messages[0]["role"] == "system" else chat.messages
    return attrs.evolve(chat, messages=[{"role": "system", "content": own.system}, *others])
