"""`tool_call_match`, on calls as real templates write them."""

import json
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from crosstune import Chat
from crosstune.data.chat.template import ChatTemplate
from crosstune.data.tokens.tokenizer import TokenizerOptions, load_tokenizer
from crosstune.rewards import Rewards, reward_inputs
from crosstune.testing import tiny_tokenizer

ASKED = {"role": "user", "content": "Weather?"}
PROPERTIES = {"city": {"type": "string"}, "zip": {"type": "string"}, "days": {"type": "integer"}}
SCHEMA = {"name": "weather", "description": "", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": SCHEMA}]
ARGUMENTS = {"city": "San José, CA: north", "zip": "95112", "days": 3, "more": {"hourly": [1, True]}}
TEMPLATES = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "qwen3_coder_v2", "llama3_1", "gptoss"]
TEMPLATES += ["mistral_medium_3_5", "gemma4", "glm4moe", "glm5", "lfm2_2_5", "olmo3_instruct", "inkling"]
TEMPLATES += ["deepseekv3_training", "deepseekv4_1_flash", "muse_spark", "nemotron_3_nano"]


def calling(*arguments):
    calls = [
        {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": each}}
        for each in arguments
    ]
    return {"role": "assistant", "content": "", **({"tool_calls": calls} if calls else {})}


def score(tokenizer, written, reference):
    ids = tokenizer.encode(written)
    reply = SimpleNamespace(text=tokenizer.decode(ids, skip_special_tokens=True), token_ids=ids)
    inputs = reward_inputs([{"messages": [ASKED, reference], "tools": TOOLS}], [reply], tokenizer)
    return Rewards(["tool_call_match"]).score(*inputs, ["row 0"]).item()


def tagged(arguments, name="weather"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_as_its_template_writes_it(name):
    if not (trl := find_spec("trl")):
        pytest.skip("The templates come with trl.")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8")
    tokenizer.add_tokens(
        ["[TOOL_CALLS]", "[ARGS]", "<|tool_call>", '<|"|>', "<|message|>"], special_tokens=True
    )
    template = ChatTemplate(tokenizer)
    asked = template.render(Chat([ASKED]), prompt=True)
    whole = template.render(Chat([ASKED, calling(ARGUMENTS)]))
    written = whole[template.shared_length(asked, whole) :]

    assert score(tokenizer, written, calling(ARGUMENTS)) == 1
    assert score(tokenizer, written, calling(ARGUMENTS | {"days": 4})) == 0
    assert score(tokenizer, written, calling()) == 0
    assert score(tokenizer, written[: written.index("95112")], calling(ARGUMENTS)) == 0


@pytest.mark.parametrize(
    ("written", "reference", "expected"),
    [
        ("Sure.\n" + tagged({"b": 2.0, "a": 1}), [{"a": 1, "b": 2, "c": None}], 1),
        (tagged({"a": 2}) + tagged({"a": 1}), [{"a": 1}, {"a": 2}], 1),
        (f"<think>{tagged({'a': 2})}</think>{tagged({'a': 1})}", [{"a": 1}], 1),
        ("It is sunny.", [], 1),
        ("It is sunny.", [{}], 0),
        (tagged({"a": 1}) * 2, [{"a": 1}], 0),
        (tagged({"a": True}), [{"a": 1}], 0),
        (tagged({"a": "1"}), [{"a": 1}], 0),
        (tagged({}, "timer"), [{}], 0),
        (tagged({}) + "<tool_call>{", [{}], 0),
        (tagged({}).replace("}}", "}}}"), [{}], 0),
        ("<tool_call>{", [], 0),
        ('{"name": "weather", "arguments": {}}', [{}], 0),
    ],
)
def test_what_counts_as_the_same_calls(written, reference, expected):
    tokenizer = load_tokenizer(TokenizerOptions(tokenizer=tiny_tokenizer(), chat_template="chatml"), None)
    assert score(tokenizer, written, calling(*reference)) == expected


def test_an_answer_column_may_hold_the_calls():
    call = {"name": "weather", "arguments": {"a": 1}}
    answers = [call, [call], json.dumps([call]), tagged({"a": 2})]
    scores = Rewards("tool_call_match").score(
        [""] * 4, [tagged({"a": 1})] * 4, [[]] * 4, {"answer": answers}, "abcd"
    )
    assert scores[:, 0].tolist() == [1, 1, 1, 0]


def test_a_syntax_that_cannot_be_read_is_reported(caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} CALL {{ m.tool_calls }}{% endfor %}"
    score(tokenizer, "", calling({}))
    assert "which crosstune can't read" in caplog.text
