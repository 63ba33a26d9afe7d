"""Several turns. The model says a whole tool call in one token, so a random one often makes a call."""

import asyncio
import threading
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from crosstune import UserError, import_object

add, Till = (import_object(f"{Path(__file__).with_name('toys.py')}:{name}") for name in ("add", "Till"))

CHAT = {
    "chat_template": "chatml",
    "max_completion_length": 200,
    "reward_funcs": lambda completion_ids: list(map(len, completion_ids)),
}


def like_add(function):
    function.__name__, function.__doc__, function.__annotations__ = "add", add.__doc__, add.__annotations__
    return function


def results(line):
    messages = line["completion"] if isinstance(line["completion"], list) else []
    return [message["content"] for message in messages if message["role"] == "tool"]


def test_results_are_context_and_the_rest_is_trained_on_as_sampled(train, backend, settings):
    import torch
    from transformers import AutoModelForCausalLM

    one_shape = {"collator": {"name": "default", "smallest": 2048}} if backend == "jax" else {}
    run = train(
        backend=backend, tools=[add], batch_size=16, max_steps=1, loss_type="cispo", **CHAT, **one_shape
    )
    said = {text for line in run.completions for text in results(line)}
    failed = {
        "{'error': 'Tool launch not found.'}",
        str({"error": "unsupported operand type(s) for +: 'int' and 'str'"}),
    }
    assert said == {"3", *failed} and 0 < run["tools/failure_frequency"][0] < 1

    tokenizer = AutoTokenizer.from_pretrained(run.folder)
    model, terms = AutoModelForCausalLM.from_pretrained(settings()["model"]), []
    for line in run.completions:
        chat = settings()["dataset"][line["row"]]["prompt"]
        prompt = tokenizer.apply_chat_template(chat, tools=[add], add_generation_prompt=True)["input_ids"]
        ids, own, at = line["completion_ids"], [], 0
        assert len(ids) <= 200
        messages = line["completion"] if results(line) else [{"role": "assistant"}]
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                end = next((i + 1 for i in range(at, len(ids)) if ids[i] in (0, 2)), len(ids))
                own, at = own + list(range(at, end)), end
                continue
            header = "\n<|im_start|>assistant\n" if messages[index + 1]["role"] == "assistant" else ""
            between = tokenizer.encode(f"\n<|im_start|>tool\n{message['content']}<|im_end|>{header}")
            assert ids[at : at + len(between)] == between
            at += len(between)
        assert at == len(ids)
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        terms.append(-line["advantage"] * logits.log_softmax(-1)[range(len(ids)), ids][own])
    (loss := torch.cat(terms).mean()).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
    assert [*run["loss"], *run["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
    assert run["completion_tokens"] == [len(torch.cat(terms))] and run["sampling/logprob_gap"][0] < 1e-5


def test_a_slow_tool_holds_up_no_other_rollout_and_changes_nothing(train):
    calls, others_went_on = [], threading.Event()

    @like_add
    def slow(a, b):
        calls.append(b)
        if len(calls) == 1:
            assert others_went_on.wait(60)
        elif len(calls) == wanted:
            others_went_on.set()
        return a + b

    @like_add
    async def awaited(a, b):
        calls.append(b)
        await asyncio.sleep(0)
        return a + b

    expected = train("async", tools=[awaited], max_steps=1, batch_size=16, **CHAT)
    wanted, calls = len(calls) // 2, []
    assert (
        wanted > 2
        and train(tools=[slow], max_steps=1, batch_size=16, **CHAT).completions == expected.completions
    )


def test_turns_and_time_are_bounded(train):
    released = threading.Event()

    @like_add
    def hanging(a, b):
        released.wait(60)

    keys = CHAT | {"max_completion_length": 1000, "max_steps": 1, "batch_size": 28, "tool_timeout": 0.01}
    try:
        run = train(tools=[hanging], max_tool_calling_iterations=1, **keys)
    finally:
        released.set()
    chats = [line["completion"] for line in run.completions if results(line)]
    assert {sum(message["role"] == "assistant" for message in chat) for chat in chats} == {2}
    assert any("tool_calls" in chat[-1] for chat in chats) and run["tools/failure_frequency"] == [1]
    assert "{'error': 'No answer in 0.01 seconds.'}" in [
        text for line in run.completions for text in results(line)
    ]


class Quiet:
    def reset(self, **row):
        self.row = row


def test_each_rollout_has_an_environment_of_its_own(train, settings):
    seen = []

    def look(prompts, environments):
        assert len(set(environments)) == 8
        seen.extend(
            (type(e), e.row, prompt[-1]["content"]) for prompt, e in zip(prompts, environments, strict=True)
        )
        return [0] * 8

    rows = [
        {"environment": "till", "shop": 1},
        {"environment": "quiet", "prompt": [{"role": "user", "content": "Hi"}]},
    ]
    Till.made, keys = 0, CHAT | {"reward_funcs": look, "shuffle": False, "max_completion_length": 1000}
    run = train(
        dataset=rows, environment_factory={"till": Till, "quiet": Quiet}, max_steps=3, learning_rate=0, **keys
    )
    assert seen[3:5] == [(Till, {"shop": 1}, " Use the till."), (Quiet, {"prompt": rows[1]["prompt"]}, "Hi")]
    assert Till.made == 4 and any(run["reward"])
    for line in run.completions:
        totals = [int(text) for text in results(line) if text.isdigit()]
        assert totals == [3 * n for n in range(1, len(totals) + 1)] and not (line["row"] and results(line))
        assert line["rewards"]["Till"] == (None if line["row"] else 3 * len(totals))


def test_an_environment_needs_no_dataset_and_no_other_reward(train, toy):
    run = train(dataset=None, environment_factory=toy("Till"), max_steps=1, **CHAT | {"reward_funcs": []})
    assert run["rewards/Till"] == run["reward"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": [add], "chat_template": None}, "would hide them.*chatml"),
        ({"tools": [add], "dataset": [{"prompt": "Hi"}]}, "need a chat"),
        ({"tools": [lambda x: x]}, "can't be described"),
        ({"tools": [{"name": "add"}]}, "takes functions"),
        ({"tools": ["add"]}, "file.py:name"),
        ({"tools": [add], "environment_factory": Till}, "the same name"),
        ({"environment_factory": dict}, "needs a method `reset"),
        ({"environment_factory": {"till": Till}}, "row 0: Its `environment` is None"),
        ({"environment_factory": Quiet, "dataset": [{"shop": 1}]}, "row 0 has no `prompt`"),
    ],
)
def test_mistakes(train, changes, message):
    with pytest.raises(UserError, match=message):
        train(**CHAT | changes)
