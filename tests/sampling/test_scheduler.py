"""The scheduler on a stand-in model, whose logits are a hash of all that a token finds in the cache."""

import contextlib
import threading
import zlib

import array_api_compat.numpy as xp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crosstune.backend import PAGE, Chooser, DecoderSizes
from crosstune.sampling import scheduler
from crosstune.sampling.one_by_one import one_by_one
from crosstune.sampling.responses import Responses
from crosstune.sampling.rollout import Rollout, Stops

VOCABULARY, STOP = 24, 0
CHOOSE = Chooser(temperature=1.0)


def logits_after(ids):
    generator = np.random.default_rng(zlib.crc32(bytes(ids)))
    return generator.normal(size=VOCABULARY).astype(np.float32)


def generate(prompt, limit, choose):
    ids = list(prompt)
    for _ in range(limit):
        ids.append(choose(logits_after(ids)))
        yield ids[-1]


class Hashing:
    """A key is a token's id, and a recurrent state is all the ids so far."""

    def __init__(self, replicas=1, replies=8, state_bytes=0):
        self.sizes = DecoderSizes(
            vocabulary=VOCABULARY, token_bytes=1, state_bytes=state_bytes, replies=replies, prefill_tokens=50
        )
        self.replicas, self.reserved, self.computed, self.widths = replicas, [], [0] * replicas, []

    def reserve(self, pages, states):
        self.reserved.append(pages * PAGE + states * self.sizes.state_bytes)
        self.caches = [(np.zeros((pages, PAGE), int), [[]] * states) for _ in range(self.replicas)]

    def prefill(self, passes):
        assert all(len(each.input_ids) <= self.sizes.prefill_tokens for each in passes)
        for replica, step in enumerate(passes):
            self._sequences(replica, step)

    def decode(self, passes, draws, choose):
        self.widths.append(max(len(each.input_ids) for each in passes))
        assert self.widths[-1] <= self.sizes.replies
        for replica, step in enumerate(passes):
            logits = np.array([logits_after(ids) for ids in self._sequences(replica, step)])
            yield choose(logits, draws[replica], xp, None) if len(logits) else (np.zeros(0),) * 2

    def _sequences(self, replica, step):
        (keys, states), found = self.caches[replica], [[] for _ in step.input_ids]
        self.computed[replica] += len(found)
        keys.flat[step.slots] = step.input_ids
        for visits in step.visits:
            for visit, query, key in zip(*visits.sees(None).nonzero(), strict=True):
                token = keys[visits.pages[visit, key // PAGE], key % PAGE]
                found[visits.queries[visit, query]].append((visits.key_positions[visit, key], token))
        sequences = []
        for index, pairs in enumerate(map(sorted, found)):
            assert [position for position, _ in pairs] == list(range(step.position_ids[index] + 1))
            sequences.append([int(token) for _, token in pairs])
            assert [*states[step.states_before[index]], step.input_ids[index]] == sequences[-1]
            states[step.states_after[index]] = sequences[-1]
        return sequences


def rollouts_of(prompts, n=1, room=40, stops=(STOP,), has_turns=False):
    rules = {"seed": 3, "room": room, "stops": Stops(stops, (), str), "has_turns": has_turns}
    return [
        Rollout(prompt=ids, index=i, number=j, **rules) for i, ids in enumerate(prompts) for j in range(n)
    ]


def answering(respond):
    return contextlib.closing(Responses(respond, lambda work: work()))


def run(decoder, rollouts, memory=10**6, respond=None):
    with answering(respond) as responses:
        list(
            scheduler.in_batches(
                decoder, rollouts, CHOOSE, responses, replicas=decoder.replicas, memory=memory
            )
        )
    return rollouts


def turns(rollouts):
    return [[(t.token_ids, t.logprobs.tolist(), t.finish_reason) for t in each.turns] for each in rollouts]


PARTS = st.lists(st.sampled_from([[1], [2, 3], [4] * 20, [5] * 33, [4] * 17 + [6]]), min_size=1, max_size=4)


@given(
    parts=st.lists(PARTS, min_size=1, max_size=5),
    n=st.integers(1, 3),
    replicas=st.integers(1, 3),
    replies=st.sampled_from([1, 4, 16]),
    memory=st.sampled_from([0, 300, 10**6]),
    state_bytes=st.sampled_from([0, 40]),
    ahead=st.sampled_from([1, 512]),
    has_turns=st.booleans(),
)
def test_replies_do_not_depend_on_the_schedule(
    parts, n, replicas, replies, memory, state_bytes, ahead, has_turns
):
    def respond(index, number, reply):
        return [7] * (5 * number) if len(reply.token_ids) % 3 else None

    prompts = [[token for part in each for token in part] for each in parts]
    expected, got = (rollouts_of(prompts, n, 70, has_turns=has_turns) for _ in range(2))
    with answering(respond) as responses:
        for rollout in expected:
            list(one_by_one(generate, rollout, CHOOSE, responses))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "AHEAD", ahead)
        run(Hashing(replicas, replies, state_bytes), got, memory, respond)
    assert turns(got) == turns(expected)


def test_what_prompts_share_is_computed_and_stored_once():
    decoder, system = Hashing(replies=12), [1, 2, 3, 4] * 80
    run(decoder, rollouts_of([[*system, *[5 + i] * 20, 9] for i in range(3)], n=4, room=10, stops=()))
    assert decoder.computed == [320 + 3 * 20 + 12 * 10]
    assert decoder.widths == [12] * 10
    assert decoder.reserved[0] <= 1.5 * PAGE * (10 + 3 + 12 + 1)


def test_many_prompts_need_no_more_memory_than_few_and_keep_the_batch_full():
    few, many = Hashing(), Hashing()
    for decoder, count in ((few, 20), (many, 300)):
        run(decoder, rollouts_of([[1 + i // 20, 1 + i % 20, 3] for i in range(count)], room=12))
    assert many.reserved == few.reserved and len(many.reserved) == 1
    assert np.mean(many.widths) > 7.5


def test_the_cache_keeps_to_its_budget():
    decoder = Hashing(state_bytes=20)
    run(decoder, rollouts_of([[i] * 30 for i in range(1, 9)], n=2), memory=400)
    assert max(decoder.reserved) <= 400


def test_replicas_share_the_prompts():
    decoder = Hashing(replicas=2)
    run(decoder, rollouts_of([[i] * 5 for i in range(1, 5)], room=6, stops=()))
    assert decoder.computed == [2 * (4 + 6)] * 2


def test_a_slow_response_holds_up_no_other_rollout_and_turns_keep_their_cache():
    other_is_done, decoder = threading.Event(), Hashing()
    rollouts = rollouts_of([[1] * 40], n=2, room=500, stops=range(8), has_turns=True)

    def respond(index, number, reply):
        if number == 0:
            assert other_is_done.wait(20)
        if len(rollouts[number].turns) < 4:
            return [9, 9]
        other_is_done.set()
        return None

    run(decoder, rollouts, respond=respond)
    assert [len(each.turns) for each in rollouts] == [4, 4]
    assert decoder.computed == [39 + sum(len(each.added) for each in rollouts)]
