"""The ids between two sampled turns. The earlier turns keep the ids that were sampled."""

from collections.abc import Collection, Mapping, Sequence

from crosstune.data.chat.template import USER, ChatTemplate
from crosstune.data.chat.turns import find_turn_markers
from crosstune.data.examples import Chat, Message
from crosstune.data.tokens.tokenised import tokenise
from crosstune.errors import RowError, UserError

_SAID = "4470913528"
"""Stands for the end of the reply. It is digits, which no template changes."""


def follow_up_ids(template: ChatTemplate, stops: Collection[int], given: Sequence[Message]) -> list[int]:
    """What the template writes after the token that ends a reply: these messages, and the next header."""
    if not all(
        isinstance(each, Mapping) and "role" in each and isinstance(each.get("content"), str)
        for each in given
    ):
        raise UserError("A response is a list of messages, each with a `role` and a text as its `content`.")
    messages, calls = list[Message](), list[Message]()
    for message in given:
        if message["role"] == "tool":
            # Some templates name a result by the call that it answers.
            function = {"name": message.get("name", "tool"), "arguments": {"key": _SAID}}
            message = {"tool_call_id": f"call{len(calls):05}", **message}
            calls.append({"id": message["tool_call_id"], "type": "function", "function": function})
        messages.append(message)

    def rendered(calls: list[Message]) -> str:
        reply = {"content": "", "tool_calls": calls} if calls else {"content": _SAID}
        return template.render(Chat([USER, {"role": "assistant", **reply}, *messages]), prompt=True)

    try:
        text = rendered(calls)
    except RowError:  # Llama 3's takes one call in a turn, whatever the model has written.
        text = rendered(calls[:1])
    # A tool may echo half a surrogate pair from a call's JSON, which no tokenizer takes.
    text = (text + find_turn_markers(template).missing_prompt).encode(errors="replace").decode()
    if (start := text.find(_SAID)) >= 0:
        (tokens,) = tokenise(template.tokenizer, [text])
        for at in range(tokens.first_token(start), len(tokens.ids)):
            if tokens.ids[at] in stops:
                return tokens.ids[at + 1 :]
    raise UserError(
        f"The chat template doesn't write {'a tool call' if calls else 'a reply'} and a token that ends it, "
        "so no turn can follow one. Use another, such as `chat_template: chatml`."
    )
