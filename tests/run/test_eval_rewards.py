"""`eval_reward_funcs`: which rows are asked, what is logged, and what a faulty reward costs."""

import html
import json
import math
import re
import statistics
from pathlib import Path

import pytest

import crosstune
from crosstune import SFTConfig, SFTTrainer, UserError
from crosstune.config.files import read_config
from crosstune.run.learner import Learner
from crosstune.testing import tiny_pairs, tiny_rows
from tests import runs

LETTERS = [{"question": "?" * size, "answer": "<b>", "size": size} for size in (1, 2, 3, 6)]
SHORT = {"eval_max_new_tokens": 4, "max_steps": 2}
NOTES_ITS_CALLS = """
from pathlib import Path

def first_id(completion_ids):
    Path(__file__).with_name("calls").touch()
    return [ids[0] for ids in completion_ids]
"""


def size(size):
    return size


class Spy:
    def __init__(self):
        self.calls = []

    def __call__(self, completions, **given):
        self.calls.append(given | {"completions": completions})
        return [0] * len(completions)


def evaluations(folder):
    return [line for line in runs.lines(folder) if "eval_loss" in line]


def replies(folder):
    return [json.loads(line) for line in Path(folder, "eval_replies.jsonl").read_text().splitlines()]


def test_a_score_rises_picks_the_best_model_and_is_reported(cli, tiny, tmp_path):
    out = tmp_path / "out"
    keys = {"dataset": LETTERS, "eval_dataset": LETTERS, "eval_reward_funcs": ["exact_match", size]}
    keys |= {"eval_max_new_tokens": 5, "max_steps": 40, "eval_steps": 20, "learning_rate": 3e-2}
    runs.train(tiny, out, **keys, metric_for_best_model="rewards/exact_match", load_best_model_at_end=True)

    lines = evaluations(out)
    assert [(line["step"], line["eval_rewards/exact_match"]) for line in lines] == [(0, 0), (20, 1), (40, 1)]
    assert lines[0]["eval_rewards/size"] == 3
    assert lines[0]["eval_reward_stderr/size"] == pytest.approx(statistics.stdev([1, 2, 3, 6]) / 2)
    runs.assert_same_bits(out, out / "checkpoint-20")
    assert "| `eval_rewards/exact_match` | 1 |" in (out / "README.md").read_text()
    assert read_config(out / "run.yaml")["eval_reward_funcs"] == ["exact_match", {"python_only": "size"}]

    assert cli("report", out, "--output", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    table = re.findall(r"<td>(.*?)</td>", re.search(r'id="rewards".*?</table>', page, re.DOTALL)[0])
    assert table[:5] == ["4", "0 to 40", "0.000 ± 0.000", "1.000 ± 0.000", "+1.000 ± 0.000"]
    assert table[7:] == ["3.000 ± 1.080", "3.000 ± 1.080", "+0.000 ± 0.000"]
    assert "Better: 4 of 4 rows" in page and "<b>" not in page
    assert '<b><div class="note">exact_match 1, size 6' in html.unescape(page)
    assert "stderr</figcaption>" not in page and "stderr/size</figcaption>" not in page
    assert page.count("<polygon") == 1


def test_scoring_changes_nothing_that_is_learned(tiny, tmp_path):
    keys = {"lora_r": 2, "lora_dropout": 0.5, "eval_dataset": LETTERS, "eval_steps": 1, **SHORT}
    scored = runs.train(tiny, tmp_path / "scored", eval_reward_funcs=size, eval_temperature=1, **keys)
    assert runs.untimed(scored) == runs.untimed(runs.train(tiny, tmp_path / "plain", **keys))
    assert not (tmp_path / "plain/eval_replies.jsonl").exists()


def test_the_replies_are_the_learners_own(tiny):
    spy, rows = Spy(), [row | {"system": "Be brief."} for row in tiny_rows(3)]
    config = {"model": tiny, "backend": "torch", "seed": 5, "precision": "fp32"}
    crosstune.evaluate(config, dataset=rows, eval_reward_funcs=spy, eval_temperature=0.7, **SHORT)
    sampled = crosstune.load(config).sample(rows, max_new_tokens=4, temperature=0.7, seed=5)
    (call,) = spy.calls
    assert call["completion_ids"] == [reply.token_ids for (reply,) in sampled]
    assert call["completions"] == [[{"role": "assistant", "content": reply.text}] for (reply,) in sampled]
    assert call["answer"] == [row["messages"][1]["content"] for row in rows]
    assert [message["role"] for message in call["prompts"][0]] == ["system", "user"]


def test_only_held_out_rows_are_asked(tiny, tmp_path):
    def doubled(rows):
        return (row | {"answer": answer} for row in rows if row["size"] % 4 for answer in "ab")

    spy, rows = Spy(), [{"question": "?" * size, "answer": "", "size": size} for size in range(1, 17)]
    keys = {"dataset": [{"path": rows[:8]}, {"path": rows[8:]}], "eval_dataset": 0.5, "transforms": [doubled]}
    keys |= {"eval_reward_funcs": spy, "packing": True, "max_length": 128, **SHORT}
    trainer = SFTTrainer(SFTConfig(**runs.settings(tiny, tmp_path, **keys)))
    trainer.evaluate()

    trained = trainer._learner.plan.data.train.samples()
    sizes = {trainer._learner.tokenizer.decode(each.sequences[0].input_ids).count("?") for each in trained}
    (call,) = spy.calls
    assert call["size"][::2] == call["size"][1::2] == [n for n in range(1, 17) if n % 4 and n not in sizes]
    assert call["answer"] == ["a", "b"] * 6


def test_named_sets_beside_a_stream(tiny, tmp_path):
    def no_error(size, log_metric, log_extra):
        log_metric("rows", len(size))
        log_extra("seen", size)
        return size

    sets = {"sized": LETTERS, "other": [*tiny_rows(1), {"bad": "row"}]}
    keys = {"eval_dataset": sets, "eval_reward_funcs": no_error, "streaming": True, "on_bad_row": "skip"}
    runs.train(tiny, tmp_path, **keys, metric_for_best_model="sized_rewards/no_error", **SHORT)
    last = runs.lines(tmp_path)[-1]
    assert (last["eval_sized_rewards/no_error"], last["eval_other_rewards/no_error"]) == (3, None)
    assert (last["eval_sized_reward_metrics/rows"], last["eval_other_reward_metrics/rows"]) == (4, 1)
    assert [each["extra"]["seen"] for each in replies(tmp_path)] == [1, 2, 3, 6, None] * 2


def test_rows_are_read_as_the_trainer_reads_them(tiny):
    spy, config = Spy(), {"model": tiny, "backend": "torch", **SHORT}
    crosstune.evaluate(config, trainer="simpo", dataset=tiny_pairs(2), eval_reward_funcs=spy)
    assert spy.calls[0]["prompts"] == [row["prompt"] for row in tiny_pairs(2)]
    assert spy.calls[0]["answer"] == [row["chosen"][0]["content"] for row in tiny_pairs(2)]

    def formatting(row):
        return {"prompt": f"{row['n']} doubled is", "completion": f" {2 * row['n']}"}

    arguments = SFTConfig(**config, eval_reward_funcs=spy)
    SFTTrainer(arguments, eval_dataset=[{"n": 4}], formatting_func=formatting).evaluate()
    assert [spy.calls[1][key] for key in ("prompts", "answer", "n")] == [["4 doubled is"], [" 8"], [4]]
    assert isinstance(spy.calls[1]["completions"][0], str)


def test_a_reward_that_raises_saves_the_run(tiny, tmp_path):
    def fussy(size, trainer_state):
        return [1 / (each - 3) if trainer_state.global_step == 2 else each for each in size]

    held_out = runs.write_jsonl(tmp_path / "held.jsonl", LETTERS)
    keys = {"eval_dataset": held_out, "eval_steps": 1, **SHORT, "max_steps": 3}
    with pytest.raises(UserError, match=r"'fussy' failed on .*held.jsonl, line 3. It raised ZeroDivision"):
        runs.train(tiny, tmp_path / "out", eval_reward_funcs=fussy, **keys)
    assert runs.checkpoints(tmp_path / "out") == [2]

    runs.train(tiny, tmp_path / "out", eval_reward_funcs=size, resume=True, **keys)
    runs.train(tiny, tmp_path / "whole", eval_reward_funcs=size, **keys)
    assert [line["step"] for line in evaluations(tmp_path / "out")] == [0, 1, 2, 3]
    resumed, whole = ([(r["step"], r["reply"]) for r in replies(tmp_path / n)] for n in ("out", "whole"))
    assert resumed == whole

    runs.train(tiny, tmp_path / "new", eval_reward_funcs=size, resume=f"{tmp_path}/out/checkpoint-2", **keys)
    assert replies(tmp_path / "new") == replies(tmp_path / "out")
    runs.train(tiny, tmp_path / "new", overwrite_output_dir=True, max_steps=1)
    assert replies(tmp_path / "new") == []


def test_a_models_folder_never_chooses_the_code_that_runs(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("noting.py").write_text(NOTES_ITS_CALLS)
    rows = runs.write_jsonl("rows.jsonl", LETTERS)
    runs.train(tiny, "out", dataset=rows, eval_dataset=rows, eval_reward_funcs="noting.py:first_id", **SHORT)
    Path("calls").unlink()
    status, out, err = cli("evaluate", "--model", "out", "--dataset", rows)
    assert (status, list(json.loads(out))) == (0, ["eval_loss"]) and not Path("calls").exists()
    assert "`eval_reward_funcs`" in err

    monkeypatch.chdir("out")
    scores = json.loads(cli("evaluate", "run.yaml")[1])
    assert scores["eval_rewards/first_id"] == evaluations(".")[-1]["eval_rewards/first_id"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_dataset": None}, "`eval_reward_funcs` needs evaluation data"),
        ({"eval_reward_funcs": "exact"}, "`eval_reward_funcs`: Unknown reward 'exact'"),
        ({"eval_reward_funcs": lambda solution: []}, "needs `solution`"),
        ({"eval_reward_funcs": "tool_call_match"}, "calls a tool"),
        ({"eval_dataset": ["Plain text."]}, "which the rows lack"),
        ({"trainer": "reward", "dataset": tiny_pairs(), "eval_dataset": 0.2}, "Remove `eval_reward_funcs`"),
        ({"eval_dataset": [{"prompt": "", "completion": "ab"}]}, "row 0. Its prompt has 0 tokens"),
        ({"eval_temperature": -1}, "at least 0"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(keys, message, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "__init__", lambda *_: pytest.fail("the model loaded"))
    with pytest.raises(UserError, match=message):
        runs.train(tiny, tmp_path, **{"eval_dataset": LETTERS, "eval_reward_funcs": "exact_match", **keys})


def test_a_misspelt_best_metric_is_refused_before_any_reward_runs(tiny, tmp_path):
    keys = {
        "eval_dataset": LETTERS,
        "eval_reward_funcs": (spy := Spy()),
        "metric_for_best_model": "rewards/spy",
    }
    with pytest.raises(UserError, match="Did you mean 'eval_rewards/Spy'"):
        runs.train(tiny, tmp_path, **keys)
    assert not spy.calls


def test_a_trainers_own_key_of_the_same_name_is_left_to_it(tiny):
    @crosstune.options
    class Config(SFTConfig):
        eval_reward_funcs: str = crosstune.option(default="theirs", help="A plugin's.")

    class Theirs(SFTTrainer):
        config_class = Config

    scores = Theirs(Config(model=tiny, backend="torch", eval_dataset=LETTERS)).evaluate()
    assert list(scores) == ["eval_loss"] and math.isfinite(scores["eval_loss"])
