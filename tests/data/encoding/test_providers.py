"""One conversation, as each provider and tool writes it."""

import json
import re

import pytest

from crosstune import Chat, Example, RowError, read_example, read_messages
from crosstune.data.tokens.tokenizer import TokenizerOptions, load_tokenizer

SCHEMA = {"type": "object", "properties": {"type": {"type": "string"}}}
LOOK = {"name": "look", "description": "Looks."}
TOOLS = [{"type": "function", "function": {**LOOK, "parameters": SCHEMA}}]
SKY, SEA = {"type": "sky"}, {"type": "sea"}


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


OPENAI = {
    "tools": TOOLS,
    "messages": [
        say("system", "Be brief."),
        say("user", "Colours?"),
        say(
            "assistant",
            "Let me look.",
            reasoning_content="Two things.",
            tool_calls=[{"function": {"name": "look", "arguments": json.dumps(at)}} for at in (SKY, SEA)],
        ),
        say("tool", '{"is": "blue"}'),
        say("tool", '{"is": "green"}'),
        say("assistant", "Blue and green."),
    ],
}
COLOURS = [{"is": "blue"}, {"is": "green"}]
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{**LOOK, "input_schema": SCHEMA}],
    "messages": [
        say("user", "Colours?"),
        say(
            "assistant",
            [
                {"type": "thinking", "thinking": "Two things.", "signature": "abc"},
                {"type": "text", "text": "Let me look."},
                *({"type": "tool_use", "id": "1", "name": "look", "input": at} for at in (SKY, SEA)),
            ],
        ),
        say(
            "user",
            [
                {"type": "tool_result", "tool_use_id": "1", "content": content}
                for content in ('{"is": "blue"}', [{"type": "text", "text": '{"is": "green"}'}])
            ],
        ),
        say("assistant", [{"type": "text", "text": "Blue and green."}]),
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {"tools": [{"toolSpec": {**LOOK, "inputSchema": {"json": SCHEMA}}}]},
    "messages": [
        say("user", [{"text": "Colours?"}]),
        say(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Two things."}}},
                {"text": "Let me look.", "toolUse": None},
                *({"toolUse": {"toolUseId": "1", "name": "look", "input": at}} for at in (SKY, SEA)),
            ],
        ),
        say("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": each}]}} for each in COLOURS]),
        say("assistant", [{"text": "Blue and green."}]),
    ],
}
UPPER = {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}
GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [{**LOOK, "parameters": UPPER}]}],
    "contents": [
        {"role": "user", "parts": [{"text": "Colours?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Two things.", "thought": True},
                {"text": "Let me look."},
                *({"functionCall": {"name": "look", "args": at}} for at in (SKY, SEA)),
            ],
        },
        {"parts": [{"functionResponse": {"name": "look", "response": each}} for each in COLOURS]},
        {"role": "model", "parts": [{"text": "Blue and green."}]},
    ],
}
SWIFT = {
    "tools": json.dumps(TOOLS),
    "messages": [
        *OPENAI["messages"][:2],
        say("assistant", "Let me look.", reasoning_content="Two things."),
        *(say("tool_call", json.dumps({"name": "look", "arguments": at})) for at in (SKY, SEA)),
        *(say("tool_response", json.dumps(each)) for each in COLOURS),
        OPENAI["messages"][-1],
    ],
}


@pytest.fixture
def chatml(tokenizer):
    return load_tokenizer(TokenizerOptions(tokenizer=tokenizer, chat_template="chatml"), None)


@pytest.mark.parametrize("row", [ANTHROPIC, BEDROCK, GEMINI, SWIFT])
def test_each_form_gives_the_tokens_of_openai_s(encode, chatml, row):
    got, expected = encode(row, tokenizer=chatml), encode(OPENAI, tokenizer=chatml)
    assert (got.texts, got.labels, got.report.warnings()) == (expected.texts, expected.labels, [])
    first, _ = got.targets[0]
    assert first.count("<|im_end|>") == 1 and first.count("<tool_call>") == 2 and "Let me look." in first


def test_a_trainer_s_prompt_is_counted_in_its_own_messages(encode, chatml):
    chat = Chat(SWIFT["messages"], prompt_messages=7)
    assert encode({}, tokenizer=chatml, transform=lambda row: Example(chat)).targets == [
        ["Blue and green.<|im_end|>"]
    ]


def test_the_pieces_of_a_turn_must_agree_on_being_learned(encode, chatml):
    def row(*switches):
        turns = [{**turn, "loss": on} for turn, on in zip(SWIFT["messages"][2:5], switches, strict=True)]
        return {"messages": [*SWIFT["messages"][:2], *turns, *SWIFT["messages"][5:]]}

    assert encode(row(False, False, False), tokenizer=chatml).targets == [["Blue and green.<|im_end|>"]]
    with pytest.raises(RowError, match="whole or not at all"):
        encode(row(False, True, True), tokenizer=chatml)


HI = [say("user", "Hi"), say("assistant", "Hello")]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"query": "Hi", "response": "Hello", "history": [["Hi", "Hello"]]}, HI * 2),
        ({"question": "Hi", "answer": "Hello", "history": HI}, HI * 2),
        ({"conversation": [{"human": "Hi", "assistant": "Hello"}]}, HI),
        ({"conversation": HI}, HI),
        ({"messages": HI, "query": "Hi", "response": "Hello", "contents": "a table"}, HI),
        ({"messages": json.dumps(json.dumps(HI))}, HI),
        ({"messages": [HI[0], say("assistant", None, refusal="Hello")]}, HI),
        (
            {"instruction": "H", "input": None, "context": "i", "output": "Hello"},
            [say("user", "H\n\ni"), HI[1]],
        ),
    ],
)
def test_other_spellings_of_a_chat(row, messages):
    assert read_example(row).contents == (Chat(messages),)


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [{"name": "look", "arguments": json.dumps(json.dumps(SKY))}]},
        {"role": "assistant", "tool_calls": [json.dumps({"name": "look", "arguments": SKY})]},
        {"role": "assistant", "tool_calls": [{"name": "look", "args": SKY}]},
        {"role": "assistant", "toolCalls": [{"name": "look", "input": SKY}]},
        {"role": "tool_call", "tool_calls": [{"name": "look", "arguments": SKY}]},
    ],
)
def test_a_call_keeps_its_arguments(turn):
    call = {"type": "function", "function": {"name": "look", "arguments": SKY}}
    assert read_messages(turn) == [say("assistant", "", tool_calls=[call])]


def test_reasoning_is_not_lost_to_an_empty_key():
    (message,) = read_messages(say("assistant", "Hello", reasoning_content="", thinking="Hm."))
    assert message["reasoning_content"] == "Hm."


@pytest.mark.parametrize("result", [[{"text": "a"}], {"type": "video", "title": "a"}, [], [{}], 4])
def test_a_tool_s_own_json_is_no_part(result):
    assert read_messages(say("tool", result)) == [say("tool", json.dumps(result))]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "user", "parts": [{"inlineData": {"data": "AA"}}]}, "only text"),
        (say("user", [{"video": {"format": "mp4"}}]), "only text"),
        (say("tool", [{"type": "input_audio", "input_audio": {"data": "AA"}}]), "type 'input_audio'"),
        (say("user", [{"type": "tool_result", "content": [{"type": "video", "source": {}}]}]), "'video'"),
        (say("assistant", [{"text": "Paris", "kind": "city"}]), "only text"),
        (say("assistant", [{"id": 1}]), "only text"),
        (say("assistant", "Hello", value="Goodbye"), "two different contents"),
        (say("assistant", "", tool_calls=[{"name": "look", "params": SKY}]), "If they are in `params`"),
    ],
)
def test_what_cannot_be_read_is_refused(turn, message):
    with pytest.raises(RowError, match=re.escape(message)):
        read_messages(turn)
