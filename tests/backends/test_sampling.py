"""`Learner.sample` against transformers' `generate`, one prompt at a time."""

import logging

import numpy as np
import peft
import pytest
import torch

import crosstune
from crosstune.backend import Pass, Visits
from crosstune_jax.decoder import CPU_SHAPES
from crosstune_torch.decoder import padded
from tests import reference, runs
from tools.sweep import trial
from tools.sweep.tiny import save_tiny

SHARED = np.random.default_rng(0).integers(3, 90, 37).tolist()
PROMPTS = [[*SHARED, 5, 6, 7], [9], [*SHARED, *range(20, 50)], [8, 4], SHARED]
DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "smollm3", "gpt2"]
RECENT = ["qwen3_5", "qwen3_5_moe", "qwen3_moe", "gemma4", "gpt_oss", "lfm2", "mistral3"]


@pytest.fixture(autouse=True)
def one_shape(monkeypatch):
    """So that a test on jax waits for two compiles."""
    shapes = CPU_SHAPES._replace(replies=(16,), prefill_tokens=(48,), chunk_scores=256)
    monkeypatch.setattr("crosstune_jax.decoder.CPU_SHAPES", shapes)


def generated(model, prompt, count, **rules):
    """Without any stop."""
    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **rules
    )
    return output[0, len(prompt) :].tolist()


def assert_logprobs_fit(model, reply, temperature=1.0):
    logits = torch.tensor(reference.logits(model, reply.prompt_ids + reply.token_ids)) / temperature
    expected = logits[len(reply.prompt_ids) - 1 : -1].log_softmax(1)[
        range(len(reply.token_ids)), reply.token_ids
    ]
    assert reply.logprobs == pytest.approx(expected.numpy(), abs=1e-4)


def assert_greedy(learner, expected, model, **rules):
    for group, ids in zip(learner.sample(PROMPTS, 2, 12, temperature=0, **rules), expected, strict=True):
        for reply in group:
            assert reply.token_ids == (ids[: len(reply.token_ids)] if reply.finish_reason == "stop" else ids)
        assert_logprobs_fit(model, reply)


def ids_of(groups):
    return [[reply.token_ids for reply in group] for group in groups]


@pytest.mark.parametrize("family", DENSE + RECENT)
def test_greedy_replies_are_those_of_transformers(family, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = (reference.save_family if family in DENSE else save_tiny)(tmp_path, family)
    model = trial.load_published(folder)
    expected = [generated(model, prompt, 12, repetition_penalty=1.3) for prompt in PROMPTS]
    for backend in ("torch", "jax"):
        assert_greedy(
            crosstune.load(model=str(folder), backend=backend), expected, model, repetition_penalty=1.3
        )
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize(
    ("family", "is_batched"),
    [
        ("gemma4_unified", True),
        ("falcon_h1", True),
        ("llama4_text", False),
        ("bloom", False),
        ("mamba", False),
    ],
)
def test_a_model_that_cannot_be_proved_uses_its_own_cache_and_says_so(family, is_batched, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = (reference.save_family if family in reference.FAMILIES else save_tiny)(tmp_path, family)
    model, learner = trial.load_published(folder), crosstune.load(model=str(folder), backend="torch")
    assert_greedy(learner, [generated(model, prompt, 12) for prompt in PROMPTS], model)
    learner.sample(PROMPTS[:1], max_new_tokens=1)
    assert caplog.text.count("Replies are made one at a time") == (0 if is_batched else 1)


def test_a_model_whose_own_cache_fails_does_without(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    assert trial.check_sampling(save_tiny(tmp_path, "bart"), "torch", trial.nested_rows())
    assert "own cache isn't used" in caplog.text


def test_a_wrong_decoder_is_caught_by_its_probe(tiny, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    sees = Visits.sees
    monkeypatch.setattr(Visits, "sees", lambda self, window, whole_images: sees(self, 2, whole_images))
    model, learner = reference.load(tiny), crosstune.load(model=tiny, backend="torch")
    assert_greedy(learner, [generated(model, prompt, 12) for prompt in PROMPTS], model)
    assert "other results from a cache" in caplog.text


def test_one_seed_gives_the_same_replies_on_any_backend_in_any_company_at_any_budget(tmp_path):
    folder = str(reference.save_family(tmp_path, "lfm2"))
    rules = {
        "n": 5,
        "max_new_tokens": 40,
        "temperature": 0.8,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.02,
        "seed": 4,
    }
    learner = crosstune.load(model=folder, backend="torch")
    replies = learner.sample(PROMPTS, **rules)
    expected = ids_of(replies)
    assert len({tuple(ids) for group in expected for ids in group}) == 25
    assert {reply.finish_reason for group in replies for reply in group} == {"stop", "length"}
    assert_logprobs_fit(reference.load(folder), replies[2][3], 0.8)

    assert ids_of(learner.sample(PROMPTS[:1], **rules | {"n": 1})) == [expected[0][:1]]
    assert ids_of(learner.sample([[7] * 90, PROMPTS[1]], **rules))[1] == expected[1]
    assert ids_of(learner.sample(PROMPTS, **rules | {"seed": 5})) != expected
    for backend, budget in (("torch", 1e-6), ("jax", 1e-6), ("jax", "auto")):
        other = crosstune.load(model=folder, backend=backend, sampling_memory_gb=budget)
        assert ids_of(other.sample(PROMPTS, **rules)) == expected


def test_frequencies_fit_transformers_own_filters(backend, tmp_path):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    folder, count = reference.save_family(tmp_path, "llama"), 2000
    scores = torch.tensor(reference.logits(reference.load(folder), [8, 4])[-1:])
    for warper in (TemperatureLogitsWarper(0.4), TopKLogitsWarper(12), TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy()
    learner = crosstune.load(model=str(folder), backend=backend)
    (replies,) = learner.sample([[8, 4]], count, 1, temperature=0.4, top_k=12, top_p=0.8)
    frequencies = np.bincount([reply.token_ids[0] for reply in replies], minlength=len(expected)) / count
    assert 3 < np.count_nonzero(expected) < 12
    assert (abs(frequencies - expected) <= 3.5 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.parametrize("lora", [{}, {"lora_r": 2, "lora_dropout": 0.5}], ids=["full", "lora"])
def test_replies_come_from_the_weights_being_trained(backend, lora, tiny, tmp_path):
    learner = crosstune.load(**runs.settings(tiny, tmp_path / "out", backend, dataset=None, **lora))
    before = learner.sample(PROMPTS, 2, 12)
    learner.step(runs.token_rows(), learning_rate=0.05)
    after = learner.sample(PROMPTS, 2, 12)
    assert ids_of(after) != ids_of(before)

    learner.save(tmp_path / "out")
    model = reference.load(tiny if lora else tmp_path / "out")
    model = peft.PeftModel.from_pretrained(model, tmp_path / "out").eval() if lora else model
    assert_logprobs_fit(model, after[0][0])
    assert_as_in_training(learner, after)


def assert_as_in_training(learner, groups):
    replies = [reply for group in groups for reply in group]
    rows = [
        {
            "input_ids": each.prompt_ids + each.token_ids,
            "labels": [-100] * len(each.prompt_ids) + each.token_ids,
        }
        for each in replies
    ]
    for reply, expected in zip(replies, learner.logprobs(rows), strict=True):
        assert reply.logprobs == pytest.approx(expected, abs=1e-4)


def test_a_base_in_4_bits_is_sampled_in_batches(tmp_path):
    folder = reference.save_family(tmp_path, "llama", hidden_size=64, intermediate_size=128)
    learner = crosstune.load(
        model=str(folder), backend="torch", lora_r=2, load_in_4bit=True, precision="fp32"
    )
    assert learner.engine.why_no_decoder() is None
    assert_as_in_training(learner, learner.sample(PROMPTS, 2, 12))


def test_replies_that_cross_the_length_where_rope_changes_are_right(backend, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0, 5.0, 7.0, 9.0]}
    folder = reference.save_family(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=44
    )
    model, learner = reference.load(folder), crosstune.load(model=str(folder), backend=backend)
    replies = ids_of(learner.sample(PROMPTS, max_new_tokens=12, temperature=0))
    for prompt, (got,) in zip(PROMPTS, replies, strict=True):
        assert got == [int(reference.logits(model, prompt + got[:at])[-1].argmax()) for at in range(len(got))]
    assert "where RoPE changes" in caplog.text


def test_a_conversation_goes_on_from_its_cache(backend, tmp_path):
    folder = reference.save_family(tmp_path, "lfm2")
    learner = crosstune.load(model=str(folder), backend=backend)
    stop = [learner.tokenizer.decode([token]) for token in range(70, 100)]
    groups = learner.converse(
        PROMPTS, lambda index, n, reply: [index + 3] * 5, n=2, max_new_tokens=60, stop=stop
    )
    turns = groups[2][1]
    assert len(turns) > 2 and turns[0].response_ids == [5] * 5
    context = PROMPTS[2] + [token for turn in turns[:-1] for token in turn.token_ids + turn.response_ids]
    last = crosstune.Reply("", turns[-1].token_ids, turns[-1].logprobs, "stop", context)
    assert_logprobs_fit(reference.load(folder), last)


def test_a_decode_on_cuda_has_one_of_few_shapes():
    passes = (Pass.of_sequence([1] * length, length - 1, decoding=True) for length in range(1, 1000))
    shapes = {
        tuple(each.pages.shape for each in padded(step, "cuda", decoding=True).visits) for step in passes
    }
    assert len(shapes) == 3


def test_jax_compiles_two_programs_for_any_prompts_and_donates_its_cache(tiny, monkeypatch):
    learner, caches = crosstune.load(model=tiny, backend="jax"), []
    programs = learner.engine._programs
    extend = programs.extend
    monkeypatch.setattr(programs, "extend", lambda *given: caches.append(given[1]) or extend(*given))
    learner.sample(PROMPTS, 8, 40)
    learner.sample(PROMPTS[::-1], 8, 41, temperature=0.5, seed=1)
    assert extend._cache_size() == 2
    assert all(cache[0]["keys"].is_deleted() for cache in caches)
