import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crosstune.backend.objective import Objective
from crosstune.data.samples import Sample, TokenSequence
from crosstune.layout.build import Reading, build_batch
from crosstune.layout.rounds import Layout
from crosstune.layout.split import split_plain, split_shared
from crosstune.layout.tree import build_tree, distinct_tokens

# Three tokens, so that prefixes are often shared.
ids = st.lists(st.integers(0, 2), min_size=2, max_size=12).map(lambda each: np.array(each, np.int32))


@st.composite
def sequences(draw):
    tokens = draw(ids)
    targets = draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1))
    return TokenSequence(
        tokens, np.array([t if i in targets else -100 for i, t in enumerate(tokens)], np.int32)
    )


pairs = st.lists(st.tuples(sequences(), sequences()).map(Sample), min_size=1, max_size=9)


def context(batch, token):
    return [int(batch.input_ids[k]) for k in range(token + 1) if token < batch.ends[k]]


@given(st.lists(ids, min_size=1, max_size=8), st.booleans())
def test_each_token_sees_exactly_its_own_past(given_ids, share):
    tree = build_tree(given_ids, share=share)
    for tokens, path in zip(given_ids, tree.paths, strict=True):
        assert tree.position_ids[path].tolist() == list(range(len(tokens)))
        assert [context(tree, at) for at in path] == [tokens[: i + 1].tolist() for i in range(len(tokens))]
    prefixes = {tuple(tokens[: i + 1]) for tokens in given_ids for i in range(len(tokens))}
    assert distinct_tokens(given_ids) == len(prefixes)
    assert len(tree.ends) == (len(prefixes) if share else sum(map(len, given_ids)))


@given(pairs, st.integers(1, 60), st.integers(1, 3), st.sampled_from([False, True, "auto"]))
def test_any_layout_has_every_target_once_in_its_own_context(samples, limit, replicas, share):
    layout = Layout(
        reading=Reading(), collator=lambda b: b, micro_batch_tokens=limit, replicas=replicas, share=share
    )
    found = []
    for each in layout.rounds(samples):
        assert len(each.batches) == replicas
        for batch, members in zip(each.batches, each.samples, strict=True):
            alone = max((sample.token_count for sample in members), default=99)
            assert batch.sizes[0] <= max(limit, alone)
            targets = zip(batch.target_tokens, batch.target_ids, batch.unit_weights, strict=True)
            found += [(context(batch, token), target) for token, target, weight in targets if weight]
    every = [s for sample in samples for s in sample.sequences]
    expected = [
        (s.input_ids[:i].tolist(), label) for s in every for i, label in enumerate(s.labels) if label >= 0
    ]
    assert sorted(found) == sorted(expected)


@given(pairs, st.sampled_from(["target", "sample", "group"]), st.integers(0, 300), st.integers(0, 31))
def test_padding_changes_no_total_and_divides_nothing_by_zero(samples, unit, targets, rows):
    def loss(outputs, xp):
        means = outputs.mean(outputs.logprobs)
        values = {"target": outputs.logprobs, "sample": means}.get(unit)
        return outputs["scale"] * (np.subtract(*outputs.members(means)) if values is None else values)

    def total(batch):
        logprobs = np.sin(batch.target_tokens + batch.target_ids).astype(np.float32)
        with np.errstate(all="raise"):
            return Objective(loss=loss).totals(batch, {"logprobs": logprobs}, np)["loss"]

    scaled = [
        attrs.evolve(sample, values={"scale": np.array(index + 1.0)}) for index, sample in enumerate(samples)
    ]
    batch = build_batch(scaled, Reading(unit=unit))
    np.testing.assert_allclose(total(batch.padded(200, targets, rows)), total(batch), atol=1e-3)


def test_ranks_get_even_costs():
    samples = [[np.zeros(length, np.int32)] for length in (90, 10, 50, 40, 5, 5)]
    assert sorted(sum(len(samples[i][0]) for i in part) for part in split_plain(samples, 1000, 2)) == [
        100,
        100,
    ]


def test_samples_that_start_alike_stay_together():
    samples = [[np.array([index % 2] * 50 + [index], np.int32)] for index in range(8)]
    assert split_shared(samples, 60, 1) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_micro_batch_stretches_only_for_a_prefix_that_is_worth_it():
    def sizes(prefix, own):
        rows = [np.array([0] * prefix + [index + 1] * own, np.int32) for index in range(4)]
        samples = [Sample((TokenSequence(row, np.r_[-100, row[1:]]),)) for row in rows]
        layout = Layout(
            reading=Reading(), collator=lambda b: b, micro_batch_tokens=100, stretch_tokens=400, share=True
        )
        return [each.batches[0].sizes[0] for each in layout.rounds(samples)]

    assert sizes(prefix=120, own=11) == [160]
    assert sizes(prefix=5, own=41) == [85, 85]


@pytest.mark.parametrize(("worthwhile", "micro_batches"), [(1.1, 1), (1.3, 2)])
def test_a_micro_batch_stretches_only_for_a_saving_that_is_worth_it(worthwhile, micro_batches):
    ids = [np.r_[np.arange(20), np.full(21, 100 + reply)].astype(np.int32) for reply in range(4)]
    samples = [Sample((TokenSequence(each, each),)) for each in ids]
    sizes = {"micro_batch_tokens": 64, "stretch_tokens": 128, "worthwhile_stretch": worthwhile}
    layout = Layout(reading=Reading(), collator=lambda batch: batch, share=True, **sizes)
    assert len(layout.rounds(samples)) == micro_batches
