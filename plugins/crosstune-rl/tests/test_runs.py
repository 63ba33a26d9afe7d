"""Whole runs: what is sampled, what is computed, what is logged, and resuming."""

import json
import logging
import math
from pathlib import Path

import numpy as np
import pytest

import crosstune
from crosstune import UserError
from crosstune.cli.main import main
from crosstune.testing import tiny_model, tiny_tokenizer
from crosstune_rl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

TOKENIZER = tiny_tokenizer()
BUSY = {"num_iterations": 2, "beta": 0.05, "generation_batch_size": 16, "temperature": 0.9}


def constant(value):
    return lambda completions: [value] * len(completions)


def prompt_ids(settings, row):
    prompt = settings()["dataset"][row]["prompt"]
    return TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def test_ten_steps_have_the_same_rollouts_on_both_backends(train):
    on_torch, on_jax = (train(each, each, max_steps=10, learning_rate=3e-3) for each in ("torch", "jax"))
    on_jax.assert_same_run(on_torch)
    assert len({tuple(line["completion_ids"]) for line in on_torch.completions}) > 40
    # Seven prompts, two a step: each epoch asks each once, and ends on a short step.
    rows = [line["row"] for line in on_torch.completions[::4]]
    assert sorted(rows[:7]) == sorted(rows[7:14]) == list(range(7)) and rows[:7] != rows[7:14]
    assert on_torch["epoch"] == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert train("reseeded", seed=1, max_steps=1).completions != on_torch.completions[:8]


@pytest.mark.parametrize("trainer", ["grpo", "rloo"])
def test_it_learns_what_is_rewarded(train, trainer):
    def count(completions):
        return [each[0]["content"].count("b") / 6 for each in completions]

    keys = {"eval_dataset": 0.3, "num_generations_eval": 8, "learning_rate": 3e-2, "beta": 0.0}
    before, after = train(trainer=trainer, reward_funcs=count, max_steps=15, **keys).evaluations
    assert (before["step"], after["step"]) == (0, 15)
    assert before["eval_reward"] < 0.3 and 0.7 < after["eval_rewards/count"] == after["eval_reward"]


@pytest.mark.parametrize("changes", [{}, {"lora_r": 2, "streaming": True}], ids=["full", "lora-stream"])
def test_a_resume_between_two_uses_of_the_rollouts(train, changes, tmp_path):
    """Rollouts serve four steps here, so checkpoint 3 holds some, and checkpoint 4 none."""
    keys = BUSY | changes | {"max_steps": 9, "save_steps": 1}
    whole = train("whole", **keys)
    assert sorted({line["step"] for line in whole.completions}) == [1, 5, 9] and min(whole["kl"][1:]) > 0
    for step in (3, 4):
        resumed = train(f"from-{step}", resume=whole.folder / f"checkpoint-{step}", **keys)
        assert (resumed.steps, resumed.completions) == (whole.steps, whole.completions)
        assert all(np.array_equal(resumed.weights[name], each) for name, each in whole.weights.items())
    if changes:
        train("on-jax", "jax", resume=whole.folder / "checkpoint-3", **keys).assert_same_run(whole)


def test_a_reward_that_fails_loses_no_step_and_the_run_resumes_in_its_folder(train, settings, tmp_path):
    broken = [True]

    def moody(completion_ids, trainer_state):
        if trainer_state.global_step == 2 and broken[0]:
            raise OSError("The judge is down.")
        return list(map(sum, completion_ids))

    with pytest.raises(UserError, match=r"'moody' failed on dataset, row \d.*The judge is down"):
        train(reward_funcs=moody, max_steps=4)
    broken[0] = False
    resumed, whole = (train(name, reward_funcs=moody, max_steps=4, resume=True) for name in ("out", "whole"))
    assert (resumed.steps, resumed.completions) == (whole.steps, whole.completions)


def test_an_unchanged_policy_has_every_ratio_at_one(train, backend):
    rules = {"temperature": 0.7, "top_p": 0.9, "top_k": 5}
    run = train(backend=backend, learning_rate=0, num_iterations=2, epsilon=1e-4, **rules)
    assert run["clip_ratio"] == [0, 0] and max(run["sampling/logprob_gap"]) < 1e-5
    # The second step's old log-probabilities are the sampler's, so `clip_ratio` is what compares the two.
    assert run["grad_norm"][0] > 0 and run["loss"][1] == pytest.approx(run["loss"][0], abs=1e-6)


def test_only_bf16_takes_a_pass_for_the_old_logprobs(train, monkeypatch):
    passes, logprobs = [], crosstune.Learner.logprobs

    def counted(learner, examples):
        passes.append(learner.config.precision)
        return logprobs(learner, examples)

    monkeypatch.setattr(crosstune.Learner, "logprobs", counted)
    for precision in ("fp32", "bf16"):
        train(precision, precision=precision, num_iterations=2)
    assert passes == ["bf16"]


def test_the_sampled_ids_are_trained_on_and_either_end_token_stops_a_reply(train, settings, talker):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = train(batch_size=28, max_steps=1, temperature=0.8, loss_type="cispo")
    model, tokenizer = (kind.from_pretrained(talker) for kind in (AutoModelForCausalLM, AutoTokenizer))
    replies = [line["completion_ids"] for line in run.completions]
    assert {0, 2} <= {ids[-1] for ids in replies} and not any({0, 2} & set(ids[:-1]) for ids in replies)
    assert any(len(tokenizer.encode(tokenizer.decode(ids))) < len(ids) for ids in replies)

    loss = 0
    for line in run.completions:
        prompt, ids = prompt_ids(settings, line["row"]), line["completion_ids"]
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / 0.8
        loss -= (
            line["advantage"] * logits.log_softmax(-1)[range(len(ids)), ids].sum() / sum(map(len, replies))
        )
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
    assert [*run["loss"], *run["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
    assert run["completion_tokens"] == [sum(map(len, replies))]


@pytest.mark.parametrize("loss_type", ["bnpo", "grpo"])
def test_micro_batches_do_not_change_the_gradient(train, loss_type):
    keys = {"loss_type": loss_type, "batch_size": 20, "num_iterations": 2}
    one = train("one", **keys)
    for tokens in (1, 150, 400):
        split = train(f"{tokens}", micro_batch_tokens=tokens, share_prefixes=False, **keys)
        split.assert_same_run(one)
    assert one["computed_tokens"][0] < split["computed_tokens"][0] / 3


def test_a_reply_with_no_advantage_is_not_computed_but_counts_in_the_divisor(train, settings):
    def second_row(completion_ids, letter):
        return [sum(ids) if each == "b" else 0.1 for ids, each in zip(completion_ids, letter, strict=True)]

    keys = {"reward_funcs": second_row, "shuffle": False, "max_steps": 1, "share_prefixes": False}
    skipping, computing = train("skipping", **keys), train("computing", beta=1e-12, **keys)
    assert skipping["grad_norm"] == pytest.approx(computing["grad_norm"], rel=1e-5)
    lengths = [len(prompt_ids(settings, 1) + line["completion_ids"]) - 1 for line in skipping.completions[4:]]
    assert skipping["computed_tokens"] == [sum(lengths)] < computing["computed_tokens"]
    assert skipping["frac_reward_zero_std"] == [0.5]


@pytest.mark.parametrize("keys", [{"trainer": "rloo", "beta": 0}, {"scale_rewards": "none"}, {}])
def test_equal_rewards_give_no_advantage_and_a_warning_that_outlasts_a_resume(train, keys, caplog):
    keys = keys | {"reward_funcs": constant(0.1), "num_generations": 8, "resume": True}
    train(max_steps=6, **keys)
    assert "no signal" not in caplog.text
    run = train(max_steps=10, **keys)
    assert {line["advantage"] for line in run.completions} == {0} == set(run["grad_norm"] + run["loss"])
    assert "10 sets of rollouts in a row had no signal" in caplog.text and "entropy" not in run.steps[0]


def test_when_every_reply_is_cut_short_and_masked(train, backend, caplog):
    def endless(prompts, trainer):
        return {"prompt_ids": [[5]] * 8, "completion_ids": [[9, 9]] * 8, "logprobs": None}

    keys = {"rollout_func": endless, "temperature": 0.01, "beta": 0.1, "max_steps": 1}
    run = train(backend=backend, mask_truncated_completions=True, **keys)
    assert (run["completions/clipped_ratio"], run["completions/mean_length"]) == ([1], [2])
    assert all(map(math.isfinite, run.steps[0].values())) and run["grad_norm"] == [0]
    assert "Raise `max_completion_length`" in caplog.text


def test_rewards_that_give_none(train, caplog):
    run = train(reward_funcs=constant(None), max_steps=1)
    assert (run["reward"], run["loss"], run["grad_norm"]) == ([None], [0], [0])
    assert run.completions[0]["rewards"] == {"<lambda>": None} and "gave None" in caplog.text


def test_rewards_see_each_real_reply_once_with_its_row(train, settings):
    seen = []

    async def judge(prompts, completions, completion_ids, letter, note, log_metric, log_extra, trainer_state):
        seen.extend(zip(prompts, map(list, completion_ids), letter, note, strict=True))
        assert trainer_state.max_steps == 8
        log_metric("asked", len(prompts))
        log_extra("said", [each[0]["content"] for each in completions])
        for ids in completion_ids:
            ids.clear()
        return [1.0 if each == "a" else None for each in letter]

    rows = settings()["dataset"]
    rows = [rows[0] | {"note": "only here"}, *rows[1:]]
    keys = {"reward_funcs": [{"name": "regex", "pattern": "^a"}, judge], "reward_weights": [2, 0.5]}
    run = train(dataset=rows, num_iterations=2, max_steps=8, **keys)
    lines = run.completions
    asked = [(rows[line["row"]], line["completion_ids"]) for line in lines]
    assert seen == [(row["prompt"], ids, row["letter"], row.get("note")) for row, ids in asked]
    assert len(lines) == 28 and all(line["extra"] == {"said": line["completion"]} for line in lines)
    totals = [
        2 * each["regex"] + 0.5 * (each["judge"] or 0) for each in (line["rewards"] for line in lines[:8])
    ]
    assert run["reward"][:2] == [np.mean(totals)] * 2 and run["asked"] == [8] * 6 + [4] * 2


@pytest.mark.parametrize("by_name", [True, False])
def test_a_reward_model(train, by_name, settings, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(tiny_model(tmp_path / "judge"), num_labels=1)
    model.save_pretrained(tmp_path / "judge")
    given = str(tmp_path / "judge") if by_name else model
    for line in train(reward_funcs=given, max_steps=1).completions:
        chat = [
            *settings()["dataset"][line["row"]]["prompt"],
            {"role": "assistant", "content": line["completion"]},
        ]
        expected = model(torch.tensor([TOKENIZER.apply_chat_template(chat)["input_ids"]])).logits.item()
        assert line["rewards"] == {"judge": pytest.approx(expected, abs=1e-5)}


@pytest.mark.parametrize("start", ["adapter", "new adapter", "loaded model"])
def test_the_reference_is_the_model_as_it_was_loaded(train, settings, talker, start, caplog):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    caplog.set_level(logging.INFO)
    folder, kind = talker, AutoModelForCausalLM
    keys = {"lora_r": 2} if start == "new adapter" else {"model": kind.from_pretrained(talker)}
    if start == "adapter":
        folder, kind = train("earlier", lora_r=2, learning_rate=0.05).folder, AutoPeftModelForCausalLM
        keys = {"model": folder}
    learner = crosstune.load(settings(beta=0.1, dataset=None, **keys))
    first, second = (learner.step(settings()["dataset"][:3]).metrics["kl"] for _ in range(2))
    assert first == pytest.approx(0, abs=1e-9) and second > 1e-5 and "second copy" not in caplog.text

    ids = [5, 67, 68, 2]
    expected = kind.from_pretrained(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)[range(3), ids[1:]]
    examples = [crosstune.Example(crosstune.Tokens(ids))]
    now = learner.logprobs(examples)[0]
    np.testing.assert_allclose(learner.reference_logprobs(examples)[0], expected.detach(), rtol=1e-5)
    assert np.array_equal(learner.logprobs(examples)[0], now) and np.abs(now - expected.tolist()).max() > 1e-3


def test_trl_and_easydel_arguments(train, settings, talker, tmp_path, output):
    expected, given = train(batch_size=8, generation_batch_size=16), settings()
    keys = {key: given[key] for key in ("max_completion_length", "max_steps", "learning_rate", "precision")}
    keys |= {"log_completions": True, "backend": "torch", "gradient_accumulation_steps": 2}
    trl = GRPOConfig(
        tmp_path / "trl", num_generations=4, per_device_train_batch_size=4, steps_per_generation=4, **keys
    )
    GRPOTrainer(str(talker), given["reward_funcs"], trl, train_dataset=given["dataset"]).train()
    easydel = GRPOConfig(
        save_directory=tmp_path / "easydel",
        num_return_sequences=4,
        total_batch_size=1,
        generation_batch_size=16,
        max_prompt_length=64,
        **keys,
    )
    run = GRPOTrainer(easydel, talker, [given["reward_funcs"]], given["dataset"]).train()
    assert output(tmp_path / "trl").steps == output(tmp_path / "easydel").steps == expected.steps
    assert run.config.max_length == 70


@pytest.mark.parametrize(("ours", "name"), [(GRPOConfig, "GRPOConfig"), (RLOOConfig, "RLOOConfig")])
def test_every_key_of_trl_is_known_and_has_its_default(ours, name):
    import dataclasses

    theirs = getattr(pytest.importorskip("trl"), name)
    fields = [field for field in dataclasses.fields(theirs) if field.name in theirs.__annotations__]
    defaults = {field.name: field.default for field in fields}
    given, plain = ours(**defaults), ours()
    differing = {key for key in defaults if getattr(given, key, None) != getattr(plain, key, None)}
    assert differing == {"vllm_server_host"} and len(defaults) > 40


def test_the_commands(settings, tmp_path, capsys, monkeypatch, output):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        assert not ended.value.code, capsys.readouterr().err
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"{n} + 1?", "answer": "ab"[n % 2]} for n in range(4)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("mine.py").write_text(
        "def total(completion_ids):\n    return [sum(ids) % 5 for ids in completion_ids]"
    )
    config = settings(
        dataset="rows.jsonl", reward_funcs=["exact_match", "mine.py:total"], beta=0.01, max_steps=None
    )
    del config["trainer"], config["backend"]
    Path("job.json").write_text(json.dumps(config | {"num_iterations": 2, "output_dir": "out"}, default=str))

    shown = command("inspect", "job.json")
    assert "0 + 1?" in shown and "columns: question, answer" in shown and "steps in all: 12" in shown
    assert "replies to 2 prompts every 2 steps" in command("plan", "job.json")
    assert "VERIFIED" in command("verify", "job.json", "--backends", "torch", "--steps", 2)
    command("train", "job.json", "--max-steps", 2, "--eval-dataset", "rows.jsonl")
    command("report", "out")
    page = next(tmp_path.rglob("*.html")).read_text()
    titles = ["Reward", "rewards/total", "frac_reward_zero_std", "completions/clipped_ratio", "entropy", "kl"]
    assert all(
        f"<figcaption>{title}<" in page for title in [*titles, "clip_ratio", "completions/mean_length"]
    )

    monkeypatch.chdir("out")  # run.yaml finds the reward's file from anywhere.
    scores = json.loads(command("evaluate", "run.yaml"))
    assert scores["eval_reward"] == output(".").evaluations[-1]["eval_reward"]
    command("generate", "run.yaml", "--prompt", "Hi", "--max-new-tokens", 2)
    monkeypatch.chdir(tmp_path)
    Path("mine.py").rename(Path("out/mine.py"))
    command(
        "train",
        "job.json",
        "--resume",
        "--max-steps",
        3,
        "--reward-funcs",
        "exact_match",
        "out/mine.py:total",
    )


def test_a_prompt_column_is_the_prompt_whatever_else_a_row_has(train):
    seen = []

    def reward(prompts, answer):
        seen.extend(zip(prompts, answer, strict=True))
        return [0] * len(prompts)

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"prompt": "Go", "question": "Q", "answer": "A", "text": "T"}, {"messages": chat}]
    run = train(
        dataset=rows,
        reward_funcs=reward,
        shuffle=False,
        max_steps=1,
        eval_dataset=rows[1:],
        eval_reward_funcs="exact_match",
        eval_max_new_tokens=2,
    )
    assert seen[4:12:4] == [("Go", "A"), (chat[:1], "Hello")]
    assert run.evaluations[-1]["eval_rewards/exact_match"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_funcs": []}, "There is no reward"),
        ({"reward_funcs": lambda completions, solution: []}, "needs `solution`"),
        ({"reward_funcs": "final_number"}, "can't score these rows"),
        ({"reward_weights": [1, 2]}, "one for each of the 1 rewards"),
        ({"batch_size": 6}, "must be whole groups"),
        ({"generation_batch_size": 12}, "whole steps"),
        ({"generation_batch_size": 8, "steps_per_generation": 1}, "Keep one"),
        ({"total_batch_size": 2}, "Keep one size"),
        ({"num_generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"loss_type": "vespo"}, "must be one of dapo"),
        ({"entropy_coef": 0.1}, "would change the training"),
        ({"max_length": 30}, "row 0: The prompt has 24 tokens.*never cut|row 1.*never cut"),
        ({"eval_dataset": 0.3, "metric_for_best_model": "rewrd"}, "Did you mean 'eval_reward'"),
        ({"packing": True}, "`packing` has nothing to act on"),
        ({"sampler": "sglang"}, "builtin, vllm"),
        ({"dataset": [{"prompt": "Hi", "letter": "a", "image": "cat.png"}]}, "reads only text"),
        ({"dataset": [{"prompt": "Hi", "letter": b"a"}]}, r"ignore_keys: \[letter\]"),
        ({"rollout_func": lambda *_: {}}, "must return a dict with prompt_ids"),
        ({"rollout_func": print, "tools": [print]}, "Remove `tools`"),
        (
            {"rollout_func": lambda *_: dict.fromkeys(["prompt_ids", "completion_ids", "logprobs"], ([1],))},
            "got 8",
        ),
        ({"trainer": "sft"}, "belongs to `trainer: grpo`|num_generations"),
    ],
)
def test_mistakes(train, changes, message):
    with pytest.raises(UserError, match=message):
        train(**changes)


def test_a_language_model_is_no_reward_and_a_strangers_file_is_not_replaced(train, talker, tmp_path):
    with pytest.raises(UserError, match="no classifier with one output"):
        train(reward_funcs=str(talker))
    (tmp_path / "out/completions.jsonl").write_text('{"prompt": "Mine"}\n')
    with pytest.raises(UserError, match="crosstune didn't write"):
        train(overwrite_output_dir=True)


def test_a_rollout_func_may_use_the_learner_and_add_columns(settings, tmp_path, output, train):
    def rollout_func(prompts, trainer):
        replies = [each for (each,) in trainer.learner.sample(prompts, max_new_tokens=6, seed=trainer.seed)]
        found = {
            "prompt_ids": [r.prompt_ids for r in replies],
            "completion_ids": [r.token_ids for r in replies],
        }
        return found | {"logprobs": None, "bonus": list(range(len(prompts)))}

    def reward(bonus):
        return bonus

    config = RLOOConfig(
        **settings(trainer="rloo", reward_funcs=reward, max_steps=1), output_dir=tmp_path / "own"
    )
    RLOOTrainer(args=config, rollout_func=rollout_func).train()
    own, usual = output(tmp_path / "own"), train(max_steps=1)
    assert [x["completion_ids"] for x in own.completions] == [x["completion_ids"] for x in usual.completions]
    assert [line["advantage"] for line in own.completions] == pytest.approx([-2, -2 / 3, 2 / 3, 2] * 2)
