import re

import attrs
import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoConfig

from crosstune import UserError
from crosstune.backend import SHARED_FAMILIES, ModelSpec
from crosstune_jax.models.runs import patterns
from crosstune_jax.plugin import FAMILIES as REGISTERED
from tests.jax_backend import image_cases, reference
from tests.jax_backend.cases import (
    DECODERS,
    ENCODERS,
    FAMILIES,
    PAD,
    TEXTS,
    WRAPPERS,
    assert_close,
    assert_each_close,
    batch_of,
    branching_ids,
    first_gradients,
    make_engine,
    random_ids,
    sample,
    take_step,
    tiny_config,
)
from tests.jax_backend.reference import torch


def test_every_family_is_registered_and_tested():
    assert set(REGISTERED) == {*FAMILIES, *TEXTS, *WRAPPERS, *image_cases.CONFIGS} >= SHARED_FAMILIES


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_equals_transformers_packed_and_as_a_tree(family, tmp_path):
    model, spec = reference.saved_model(tmp_path, tiny_config(family))
    samples = [sample(ids) for ids in branching_ids()]
    logprobs = reference.all_logprobs(model, samples)
    expected = reference.gradients(model, -logprobs.sum())

    # The two layouts are given one shape, to compile once.
    plain = batch_of(samples)
    tree = batch_of(samples, share=True).padded(*plain.sizes)
    engine = make_engine(spec, adam_beta1=0.0)
    for batch in (plain, tree):
        assert_close(engine.predict([batch])[0][: len(logprobs)], logprobs.detach())
        loss, _ = take_step(engine, [batch])
        assert loss == pytest.approx(-logprobs.sum().item(), rel=1e-5)
        assert_close({name: each / 10 for name, each in first_gradients(engine).items()}, expected)

    sequence = samples[0].sequences[0]
    assert_close(engine.native(sequence.input_ids), reference.logits(model, sequence).detach())


# A wrapper's case covers its text family. Gemma 4's two cases are its two variants.
@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2", "gpt_oss", "gemma4_text", *WRAPPERS])
def test_hybrids_mixtures_and_wrappers_equal_transformers_tensor_by_tensor(family, tmp_path):
    model, spec = reference.saved_model(tmp_path / "base", tiny_config(family))
    samples = [sample(ids) for ids in branching_ids()]
    logprobs = reference.all_logprobs(model, samples)
    expected = reference.as_stored(model, reference.gradients(model, -logprobs.sum()), tmp_path / "gradients")

    plain = batch_of(samples)
    tree = batch_of(samples, share=True).padded(*plain.sizes)
    engine = make_engine(spec, adam_beta1=0.0)
    for batch in (plain, tree):
        assert take_step(engine, [batch])[0] == pytest.approx(-logprobs.sum().item(), rel=1e-5)
        assert_each_close({name: each / 10 for name, each in first_gradients(engine).items()}, expected)

    # Towers and buffers too come out as they went in.
    engine.native.save_pretrained(tmp_path / "out")
    assert_each_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("out", "base")), 0)


@pytest.mark.parametrize("family", [*ENCODERS, "gemma2", "gpt2"])
def test_a_classifier_equals_transformers(family, tmp_path):
    model, spec = reference.saved_model(tmp_path, tiny_config(family, num_labels=3), "classes")
    samples = [sample(ids, first_target=999, label=i % 3) for i, ids in enumerate(random_ids(70, 5, 33, 90))]
    if family in ("bert", "gpt2"):
        for i, each in enumerate(samples):
            (sequence,) = each.sequences
            types = (np.arange(len(sequence)) > 3).astype(np.int32)
            samples[i] = attrs.evolve(each, sequences=(attrs.evolve(sequence, token_type_ids=types),))
    logits = torch.stack([reference.logits(model, each.sequences[0]) for each in samples])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 2, 0]), reduction="sum")

    batch = batch_of(samples, unit="sample", classifies=True, causal=spec.causal, pad_id=PAD)
    engine = make_engine(spec)
    assert_close(engine.predict([batch])[0][:4], logits.detach())
    assert take_step(engine, [batch])[0] == pytest.approx(loss.item(), rel=1e-5)
    assert_close(first_gradients(engine), reference.gradients(model, loss))
    short = samples[1].sequences[0]
    assert_close(engine.native(short.input_ids, short.token_type_ids), logits[1].detach())


@pytest.mark.parametrize(
    ("kinds", "shapes"),
    [
        ("aaaa", [[(4,)]]),
        ("aaab" * 8, [[(8, 3), (8, 1)]]),
        ("ccaccaccacacacac", [[(3, 2), (3, 1)], [(3, 1), (3, 1)], [(1,)]]),
        ("d" + "ssf" * 2 + "SSF" * 3, [[(1,)], [(2, 2), (2, 1)], [(3, 2), (3, 1)]]),
    ],
)
def test_a_repeating_pattern_has_one_stack_for_each_of_its_runs(kinds, shapes):
    found = patterns(kinds)
    assert [[stack.shape for stack in pattern] for pattern in found] == shapes
    in_order = (
        np.hstack([np.reshape(s.layers, (s.repeats, -1)) for s in pattern]).ravel() for pattern in found
    )
    assert np.concatenate(list(in_order)).tolist() == list(range(len(kinds)))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2", "gpt_oss", "gemma3", "gemma4", "gemma4_text"])
def test_from_scratch_has_the_tensors_and_distributions_of_transformers(family, tmp_path):
    config = tiny_config(family)
    reference.new_model(config).save_pretrained(tmp_path)
    expected = load_file(tmp_path / "model.safetensors")
    found = dict(make_engine(ModelSpec(config=config)).weights())
    assert set(found) == {name for name in expected if not re.search("vis|projector", name)}
    for name, tensor in found.items():
        if not expected[name].std():
            assert np.array_equal(tensor, expected[name]), name
        elif name.endswith("A_log"):
            assert 0.01 <= np.exp(tensor).min() < np.exp(tensor).max() <= 16
        else:
            assert 0 < np.abs(tensor).max() < 6 * 0.02, name


ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 5.0, 9.0], **ORIGINAL}
SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "yarn", "factor": 2.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, **ORIGINAL},
    {"rope_type": "longrope", "factor": 2.0, **LONGROPE},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rope_scalings_in_both_spellings_on_both_sides_of_their_threshold(scaling, tmp_path):
    older = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    new = tiny_config(max_position_embeddings=64, rope_parameters={**scaling, "rope_theta": 50.0})
    old = tiny_config(max_position_embeddings=64, rope_scaling=older, rope_theta=50.0)
    model, spec = reference.saved_model(tmp_path, new)
    # Shortest first, because transformers keeps the dynamic frequencies of the longest it has seen.
    pair = sample(*random_ids(20, 80))
    expected = reference.all_logprobs(model, [pair]).detach()

    batch = batch_of([pair], rope_threshold=spec.rope_threshold)
    for config in (new, old):
        assert_close(
            make_engine(attrs.evolve(spec, config=config)).predict([batch])[0][: len(expected)], expected
        )


@pytest.mark.parametrize(
    ("config", "head", "named"),
    [
        (lambda: AutoConfig.for_model("bloom"), "tokens", "'bloom'"),
        (lambda: tiny_config(hidden_act="xielu"), "tokens", "xielu"),
        (lambda: tiny_config(partial_rotary_factor=0.5), "tokens", "partial_rotary_factor"),
        (lambda: tiny_config("gemma3_text", use_bidirectional_attention=True), "classes", "bidirectional"),
        (lambda: tiny_config("gemma4_text", use_bidirectional_attention="all"), "classes", "bidirectional"),
        (lambda: tiny_config(per_layer_config={1: {"intermediate_size": 8}}), "tokens", "intermediate_size"),
        (
            lambda: tiny_config("lfm2", layer_types=["conv", "conv", "sliding_attention"]),
            "tokens",
            "sliding_attention",
        ),
        (
            lambda: tiny_config("gemma4_text", hidden_size_per_layer_input=4, vocab_size_per_layer_input=9),
            "tokens",
            "vocab_size_per_layer_input",
        ),
        (lambda: tiny_config("gpt2", add_cross_attention=True), "tokens", "add_cross_attention"),
        (lambda: tiny_config("bert", position_embedding_type="relative_key"), "classes", "relative_key"),
        (lambda: tiny_config("bert"), "tokens", "language model"),
    ],
)
def test_what_is_not_implemented_is_refused_before_weights_are_read(config, head, named):
    with pytest.raises(UserError, match=f"{named}.*--backend torch"):
        make_engine(ModelSpec(config=config(), head=head, source="./no/such/folder"))
