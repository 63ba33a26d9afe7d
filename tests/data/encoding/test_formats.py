import json
import re

import numpy as np
import pytest

from crosstune import Chat, Completion, RowError, Text, read_example, read_messages
from crosstune.data.formats.rows import view
from crosstune.data.samples import SourceRow

HI = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief."}


def content(row, **columns):
    return read_example(view(SourceRow(row, 0, "here", columns))).contents[0]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "007"}, Text("007")),
        ({" Text ": "a", "id": 1}, Text("a")),
        ({"text": "a", "messages": None}, Text("a")),
        ({"text": json.dumps(HI)}, Text(json.dumps(HI))),
        ({"messages": HI}, Chat(HI)),
        ({"messages": json.dumps(HI), "tools": "", "system": ""}, Chat(HI)),
        ({"messages": repr(HI), "tools": "[]"}, Chat(HI)),
        ({"messages": np.array(HI)}, Chat(HI)),
        ({"messages": HI, "prompt": "Hi"}, Chat(HI)),
        ({"messages": HI, "system": "Be brief."}, Chat([SYSTEM, *HI])),
        ({"messages": HI, "chat_template_kwargs": '{"a": 1, "b": null}'}, Chat(HI, None, {"a": 1})),
        ({"Conversations": [{"From": " Human", "value": "Hi"}, {"from": "GPT", "Value": "Hello"}]}, Chat(HI)),
        ({"prompt": "1+1=", "completion": 2}, Completion("1+1=", "2")),
        ({"prompt": '[{"a": 1}]', "completion": "[]"}, Completion('[{"a": 1}]', "[]")),
        ({"prompt": HI[:1], "completion": HI[1:]}, Chat(HI, prompt_messages=1)),
        ({"prompt": json.dumps(HI[:1]), "completion": "Hello"}, Chat(HI, prompt_messages=1)),
        (
            {"prompt": "Hi", "completion": HI[1], "system": "Be brief."},
            Chat([SYSTEM, *HI], prompt_messages=2),
        ),
        ({"QUESTION": "Hi", "Answer": "Hello"}, Chat(HI)),
        ({"instruction": "Hi", "input": " ", "output": "Hello"}, Chat(HI)),
        ({"instruction": "Hi", "response": "Hello", "history": [["Hi", "Hello"]]}, Chat(HI * 2)),
        (
            {"instruction": "A", "input": "B", "output": "Hello"},
            Chat([{**HI[0], "content": "A\n\nB"}, HI[1]]),
        ),
    ],
)
def test_each_format_is_detected(row, expected):
    assert content(row) == expected


def test_columns_rename_and_choose():
    row = {"question": "Hi", "answer": "Hello", "text": "other"}
    assert content(row, prompt="Question", completion="answer") == Completion("Hi", "Hello")
    assert content(row, text="answer") == Text("Hello")
    assert content(row, question="question") == Chat(HI)
    assert content({"chosen": HI, "rejected": HI}, messages="chosen") == Chat(HI)
    with pytest.raises(RowError, match="column 'bdy', which this row lacks"):
        content({"body": "a", "messages": HI}, text="bdy")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"title": "a", "body": "b"}, "fits no format (columns: 'title', 'body')"),
        ({"question": "a", "answer": None}, "'answer' (null)"),
        ({"text": "a", "messages": HI}, "formats text and messages (columns: 'text', 'messages')"),
        ({"sentence": "a", "label": 1}, "`trainer: classify`"),
        ({"input_ids": [1, 2], "labels": 1}, "`trainer: classify`"),
        ({"conversations": HI[:1], "chosen": HI[1], "rejected": HI[1]}, "`trainer: dpo`"),
        ({"Text": "a", "TEXT": "b"}, "could each be `text`"),
        ({"text": True}, "must be text, not True"),
        ({"text": float("nan")}, "must be text, not nan"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": "[" * 100_000}, "nested too deeply"),
        ({"messages": ["Hi"]}, "Message 1 must be an object"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "in `text`, rename"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "type 'video'"),
        ({"messages": [{**HI[1], "weight": 0.5}]}, "`weight` 0.5"),
        ({"messages": [{**HI[1], "tool_calls": [{"name": "f", "arguments": "{a"}]}]}, "`arguments` of 'f'"),
        ({"messages": [SYSTEM, *HI], "system": "Other."}, "different system prompts"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [[1], [2, 3]]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, "1 entries for 2"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "only 0 and 1"),
    ],
)
def test_a_bad_row_says_why(row, message):
    with pytest.raises(RowError, match=re.escape(message)):
        content(row)


def test_every_spelling_of_a_tool_call_reads_the_same():
    function = {"name": "f", "arguments": {"a": 1, "c": None}}
    as_text = {"name": "f", "arguments": '{"a": 1, "c": null}'}
    expected = [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    ]
    for turn in [
        expected[0],
        {
            "role": "assistant",
            "content": None,
            "name": None,
            "tool_calls": [{"id": None, "function": as_text}],
        },
        {"role": "assistant", "tool_calls": json.dumps([function])},
        {"role": "assistant", "function_call": as_text},
        {"from": "function_call", "value": json.dumps(function)},
    ]:
        assert read_messages(turn) == expected


def test_content_becomes_text():
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo", "image": None}]
    turns = [{"role": "assistant", "content": parts}, {"role": "observation", "content": {"é": [1]}}]
    assert read_messages(turns) == [HI[1], {"role": "tool", "content": '{"é": [1]}'}]


def test_a_view_notes_what_is_read_and_explains_what_is_missing():
    row = view(SourceRow({"Body": "a", "Score ": 2, "id": 3}, 0, "here", {"text": "body"}))
    assert list(row) == ["text", "Score ", "id"]
    assert (row["text"], row["score"], row.get("weight"), "id" in row) == ("a", 2, None, True)
    assert row.read == {"Body", "Score "}
    with pytest.raises(RowError, match="no column 'scores'"):
        row["scores"]
