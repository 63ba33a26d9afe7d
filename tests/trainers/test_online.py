"""The contract of online trainers, through the two in `examples/` and small ones of this file."""

from importlib.util import find_spec
from pathlib import Path

import pytest

import crosstune
from crosstune import Chat, Example, OnlineTrainer, Rollouts, Tokens, TrainerConfig, UserError
from crosstune.data.chat.template import ChatTemplate
from crosstune.data.tokens.follow_up import follow_up_ids
from crosstune.data.tokens.tokenizer import end_of_turn_ids
from crosstune.testing import check_trainer, tiny_model, tiny_rows, tiny_tokenizer
from tests import runs
from tests.plugins.fixtures import own_registry  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
BEST_OF_N = {"plugins": [EXAMPLES / "best_of_n.py"], "n": 4, "longest": 4}


@pytest.mark.usefixtures("own_registry")
def test_rejection_sampling_and_on_policy_distillation(tiny, tmp_path):
    check_trainer("best_of_n", backends=["torch"], reward={"name": "regex", "pattern": "[a-z]"}, **BEST_OF_N)
    never = {"trainer": "best_of_n", "reward": "exact_match", "max_steps": 2, "eval_dataset": tiny_rows(2)}
    crosstune.train(runs.settings(tiny, tmp_path / "never", **never, **BEST_OF_N))
    assert [(step["loss"], step["grad_norm"]) for step in runs.steps(tmp_path / "never")] == [(0, 0)] * 2

    keys = {"plugins": [EXAMPLES / "on_policy_distillation.py"], "trainer": "on_policy", "longest": 4}
    keys |= {"teacher": tiny_model(tmp_path / "teacher", seed=1), "eval_dataset": tiny_rows(4, seed=1)}
    crosstune.train(runs.settings(tiny, tmp_path / "taught", **keys))
    before, after = (line["eval_loss"] for line in runs.lines(tmp_path / "taught") if "eval_loss" in line)
    assert 0 < after < 0.8 * before


class Counting(OnlineTrainer):
    """Its state counts its rollouts. One of its two examples has no target."""

    unit, needs_reference, steps_per_rollout, temperature = "sample", True, 2, 0.5

    def rollout(self, learner, prompts):
        count = prompts.state.get("count", 0) + 1
        examples = [
            Example(Tokens([5, 6, 7]), count=count),
            Example(Tokens([5, 6], [-100, -100]), count=count),
        ]
        return Rollouts(examples, steps=[[0, 1], [0]], state={"count": count}, completions=[{"count": count}])

    def loss(self, outputs, xp):
        drift = outputs.sum(outputs.logprobs - outputs.reference_logprobs)
        return -outputs.sum(outputs.logprobs), {"count": outputs["count"], "drift": drift}


def counted(tiny, out, kind=Counting, **changes):
    kind(TrainerConfig(**runs.settings(tiny, out, save_steps=1, **changes))).train()
    return runs.untimed(runs.steps(out))


def test_state_and_unused_rollouts_outlast_a_resume(tiny, tmp_path):
    whole = counted(tiny, tmp_path / "whole")
    assert [step["count"] for step in whole] == [0.5, 1, 1, 2]
    assert whole[0]["drift"] == pytest.approx(0, abs=1e-6) and whole[1]["drift"] < whole[3]["drift"]
    for step in (1, 2):
        out = tmp_path / f"from-{step}"
        assert counted(tiny, out, resume=tmp_path / f"whole/checkpoint-{step}") == whole
        assert (out / "completions.jsonl").read_text() == '{"step": 1, "count": 1}\n{"step": 3, "count": 2}\n'


@pytest.mark.parametrize(
    ("rollouts", "message"),
    [
        ([], "must return `Rollouts`"),
        (Rollouts([Example(Chat([]))]), "`Tokens` that were sampled"),
        (Rollouts([Example(Tokens([1, 9999]))]), "Example 0 of the rollouts.*outside the vocabulary"),
        (Rollouts([], steps=[[0], []]), "2 lists of indices"),
        (Rollouts([], state={"seen": set()}), "must be JSON"),
    ],
)
def test_what_a_rollout_may_not_give(rollouts, message, tiny, tmp_path):
    with pytest.raises(UserError, match=message):
        counted(tiny, tmp_path, type("Wrong", (Counting,), {"rollout": lambda *_: rollouts}))


@pytest.mark.parametrize(
    "name",
    ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma4", "glm4moe", "mistral_medium_3_5"],
)
def test_a_response_is_what_the_template_writes_after_a_turn(name):
    if not (trl := find_spec("trl")):
        pytest.skip("The templates come with trl.")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8")
    template = ChatTemplate(tokenizer)
    tokenizer.add_tokens(sorted(set(template.marker.findall(template.source()))), special_tokens=True)
    stops = [*end_of_turn_ids(tokenizer), tokenizer.eos_token_id]
    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": 123}}}
    result = {"role": "tool", "name": "add", "content": "Six"}
    said = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    whole = tokenizer.encode(
        template.render(Chat([*said, result | {"tool_call_id": call["id"]}]), prompt=True)
    )

    ids = follow_up_ids(template, stops, [result])
    assert whole[-len(ids) :] == ids and whole[-len(ids) - 1] in stops
    assert "Six" in tokenizer.decode(ids) and "123" in tokenizer.decode(whole[: -len(ids)])
    both = tokenizer.decode(follow_up_ids(template, stops, [result, result | {"content": "Seven \ud800"}]))
    assert "Six" in both and "Seven ?" in both


def test_a_users_turn_follows_a_reply(tiny):
    learner = crosstune.load(model=tiny, backend="torch")
    chat = [*tiny_rows(1)[0]["messages"], {"role": "user", "content": "More"}]
    reply = [*learner.tokenizer.encode(chat[1]["content"]), learner.stop_ids[0]]
    assert learner.encode_prompt(chat[:1]) + reply + learner.encode_response(
        chat[2:]
    ) == learner.encode_prompt(chat)
    with pytest.raises(UserError, match="doesn't write a tool call"):
        learner.encode_response([{"role": "tool", "content": "6"}])
    for call in (learner.logits, learner.reference_logprobs):
        with pytest.raises(UserError, match="is for a"):
            call([])
