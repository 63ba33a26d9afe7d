"""`crosstune chat`"""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from crosstune.cli.configs import IMAGE_KEYS, MODEL_KEYS
from crosstune.cli.flags import take_options
from crosstune.cli.help import keys_text, parse_arguments
from crosstune.cli.replies import model_config, stream_reply
from crosstune.config.schema import option, options
from crosstune.errors import UserError
from crosstune.run.devices import connect
from crosstune.run.learner import Learner
from crosstune.run.sampling import SamplingOptions, prompt_tokens
from crosstune.trainers.base import plan_for
from crosstune.trainers.sft import SFTConfig, SFTTrainer

logger = logging.getLogger(__name__)

ABOUT = """\
Each line, typed or piped, is a message. /reset forgets the conversation, and /exit or Ctrl-D ends it.
/image FILE adds an image to the next message. With a CONFIG, the model is that run's output."""


@options
class ChatOptions(SamplingOptions):
    """Conversation"""

    system: str | None = option(default=None, help="A system message. /reset keeps it.")
    image: tuple[str, ...] = option(default=(), help="Files that go with the first message.")


def command(arguments: Sequence[str]) -> None:
    keys = keys_text(ChatOptions) + keys_text(SFTConfig, (*MODEL_KEYS, *IMAGE_KEYS))
    file, flags = parse_arguments(arguments, "chat [CONFIG] --model DIR", ABOUT, keys, literal=["stop"])
    own = take_options(ChatOptions, flags)
    config = model_config(file, flags)
    devices = connect(config)
    plan = plan_for(SFTTrainer(config), devices, feeds=False)
    if not plan.tokenizer.chat_template:
        raise UserError(
            f"{config.model} has no chat template. Give one with `--chat-template`, or continue plain text "
            "with `crosstune generate`."
        )
    learner, at_terminal = Learner(plan, devices), sys.stdin.isatty()
    opening: list[dict[str, Any]] = [] if own.system is None else [{"role": "system", "content": own.system}]
    history, images = opening, list(own.image)
    for turn, line in enumerate(_lines(at_terminal)):
        if line.startswith("/image "):
            images.append(line.removeprefix("/image ").strip().strip("'\""))
            continue
        if line == "/reset":
            history, images = opening, []
            logger.info("The conversation is forgotten.")
            continue
        asked, images = [*history, {"role": "user", "content": line, "images": images}], []
        try:
            prompt = prompt_tokens(plan, asked, "The conversation")
            reply = stream_reply(learner, prompt, own, config.seed + turn)
        except (UserError, KeyboardInterrupt) as error:
            if not at_terminal:
                raise
            logger.warning("%s That message is left out. /reset starts again.", str(error) or "\nStopped.")
            continue
        if reply.finish_reason == "length":
            logger.info("The reply was cut at %d tokens. See `--max-new-tokens`.", len(reply.token_ids))
        history = [*asked, {"role": "assistant", "content": reply.text}]


def _lines(at_terminal: bool) -> Iterator[str]:
    if at_terminal:
        with contextlib.suppress(ImportError):  # It gives `input` editing and history. Windows has none.
            importlib.import_module("readline")
        logger.info("/reset forgets the conversation, and /exit or Ctrl-D ends it.")
    with contextlib.suppress(EOFError):
        while (line := input("> " if at_terminal else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
