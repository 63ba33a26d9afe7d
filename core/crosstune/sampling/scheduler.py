"""Continuous batching: finished replies leave and waiting ones join, inside a cache of a fixed size."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from crosstune.sampling.choice import Chooser
from crosstune.sampling.decoder import Decoder, DecoderSizes
from crosstune.sampling.passes import Pass, take_pass
from crosstune.sampling.responses import Responses
from crosstune.sampling.rollout import Rollout, next_draws
from crosstune.sampling.spans import EMPTY, PAGE, SPARE, Pool, PromptImages, Span, page_count, prefix_tree

AHEAD = 512
"""A reply joins with room for this many more tokens. If it later finds no more, it waits and is rerun."""
JOINING_SHARE = 8
"""Replies join when one place in this many is free, so that their prompts share a pass."""


def in_batches(
    decoder: Decoder,
    rollouts: Sequence[Rollout],
    choose: Chooser,
    responses: Responses,
    *,
    replicas: int,
    memory: int,
) -> Iterator[list[Rollout]]:
    """Run the rollouts to their ends. After each pass, yields those that have changed.

    Every process schedules for all the replicas, and so all of them make the same calls.
    """
    sizes, cuts = decoder.sizes, [len(rollouts) * index // replicas for index in range(replicas + 1)]
    queues = [Queue(rollouts[start:stop], sizes) for start, stop in pairwise(cuts)]
    pages = states = 0
    while any(queue.pending or queue.running for queue in queues):
        fits = [queue.admit() for queue in queues]
        if not all(fits):  # At first, or for a reply longer than the budget.
            wanted = [queue.cache_size(memory) for queue in queues]
            pages, states = map(max, zip((pages, states), *wanted, strict=True))
            decoder.reserve(pages, states)
            for queue in queues:
                queue.restart(Pool(pages, states))
            continue
        batches = [queue.batch() for queue in queues]
        while any(queue.unstored() for queue in queues):
            decoder.prefill([queue.prefill() for queue in queues])

        changed = [rollout for batch in batches for rollout in batch]
        if changed:
            passes = [queue.decode(batch) for queue, batch in zip(queues, batches, strict=True)]
            draws = [next_draws(batch, choose, sizes.vocabulary) for batch in batches]
            for batch, (tokens, logprobs) in zip(batches, decoder.decode(passes, draws, choose), strict=True):
                for rollout, token, logprob in zip(batch, tokens.tolist(), logprobs.tolist(), strict=False):
                    rollout.add(token, logprob)
        if waiting := [each for queue in queues for each in queue.running if each.status == "waiting"]:
            changed += responses.deliver(waiting, block=not changed)
        for queue in queues:
            queue.settle()
        yield list(dict.fromkeys(changed))


class Queue:
    """One replica's rollouts, and their places in its cache.

    A rollout's own span starts with its prompt's last token. So its first token is decoded like any other,
    and a prompt leaves nothing behind but its keys, values and state.
    """

    def __init__(self, rollouts: Sequence[Rollout], sizes: DecoderSizes) -> None:
        self._sizes, self._pool = sizes, Pool(0, 0)
        groups: dict[int, list[Rollout]] = {}
        for rollout in rollouts:
            groups.setdefault(rollout.index, []).append(rollout)
        members = list(groups.values())
        self._spans = {
            rollout: Span(rollout.prompt[-1:], parent)
            for index, parent in prefix_tree([group[0].prompt[:-1] for group in members])
            for rollout in members[index]
        }
        images = {index: PromptImages.of(one.prompt, one.images) for index, (one, *_) in groups.items()}
        for rollout, own in self._spans.items():
            for span in own.lineage():
                span.readers += 1
                span.images = images[rollout.index]
        self.pending, self.running = deque(self._spans), list[Rollout]()

    def cache_size(self, memory: int) -> tuple[int, int]:
        """Pages and states: what the rollouts can use and `memory` allows, but enough for the next one."""
        sizes, owns = self._sizes, {span: self._room(each, each.room) for each, span in self._spans.items()}
        shared = {span for own in owns for span in own.lineage()[:-1]}
        replies, first = min(len(owns), sizes.replies), self._needs(self.pending[0]) if self.pending else {}

        states = _rounded(2 * replies + 2)
        if sizes.state_bytes:
            states = min(states, memory // 2 // sizes.state_bytes)
        longest = heapq.nlargest(replies, owns.values()) + heapq.nlargest(
            replies + 1, (len(s.ids) for s in shared)
        )
        affordable = (memory - states * sizes.state_bytes) // max(1, PAGE * sizes.token_bytes)
        pages = min(_rounded(sum(map(page_count, longest)) + 1), affordable)
        least = SPARE + 1 + sum(map(page_count, first.values()))
        return pages if pages >= least else _rounded(least), max(states, EMPTY + 1 + len(first))

    def restart(self, pool: Pool) -> None:
        """With an empty cache. Those that were running keep their tokens, which are stored again."""
        self._pool.clear()
        self._pool = pool
        self.pending.extendleft(reversed(self.running))
        self.running = []

    def admit(self) -> bool:
        """Let in as many as there is room for. False if the cache can never hold the next one."""
        free = self._sizes.replies - sum(each.status == "sampling" for each in self.running)
        if free < min(len(self.pending), self._sizes.replies // JOINING_SHARE):
            return True
        for _ in range(min(free, len(self.pending))):
            if not self._pool.lend(self._needs(self.pending[0])):
                return bool(self.running)
            self.running.append(self.pending.popleft())
        return True

    def batch(self) -> list[Rollout]:
        """Those to decode now. One that finds no page for its latest token gives up all its own."""
        for rollout in [each for each in self.running if len(self._spans[each].ids) > self._held(each)]:
            span = self._spans[rollout]
            if not self._pool.lend({span: len(span.ids)}):
                self._pool.take_back(span)
                self.running.remove(rollout)
                self.pending.appendleft(rollout)
        return [each for each in self.running if each.status == "sampling"][: self._sizes.replies]

    def unstored(self) -> dict[Span, int]:
        """For each span, parents first, how many of its tokens come before any that is to be decoded."""
        counts: dict[Span, int] = {}
        for rollout in self.running:
            *shared, own = self._spans[rollout].lineage()
            counts |= {span: len(span.ids) - span.stored for span in shared}
            counts[own] = len(own.ids) - own.stored - 1
        return {span: count for span, count in counts.items() if count > 0}

    def prefill(self) -> Pass:
        counts, room = {}, self._sizes.prefill_tokens
        for span, count in self.unstored().items():
            if room > 0:
                counts[span] = span.to_end_of_image(min(count, room))
                room -= counts[span]
        return take_pass(counts, decoding=False)

    def decode(self, batch: Sequence[Rollout]) -> Pass:
        return take_pass({self._spans[rollout]: 1 for rollout in batch}, decoding=True)

    def settle(self) -> None:
        """Note what has been added to the rollouts, and free what only the finished ones read."""
        for rollout in self.running:
            own = self._spans[rollout]
            own.ids += rollout.added[len(own.ids) - 1 :]
            if rollout.status == "done":
                for span in self._spans.pop(rollout).lineage():
                    span.readers -= 1
                    if not span.readers:
                        self._pool.take_back(span)
        self.running = [each for each in self.running if each.status != "done"]

    def _needs(self, rollout: Rollout) -> dict[Span, int]:
        *shared, own = self._spans[rollout].lineage()
        return {span: len(span.ids) for span in shared} | {own: self._room(rollout, AHEAD)}

    def _room(self, rollout: Rollout, ahead: int) -> int:
        """For its own tokens and `ahead` more. The last of all is never stored."""
        return max(len(self._spans[rollout].ids), min(len(rollout.added) + ahead, rollout.room))

    def _held(self, rollout: Rollout) -> int:
        return PAGE * len(self._spans[rollout].pages)


def _rounded(count: int) -> int:
    """Up to 8, 12, 16, 24, 32 and so on, so that a compiler meets few sizes."""
    power = max(8, 1 << (count - 1).bit_length())
    return power * 3 // 4 if 8 < count <= power * 3 // 4 else power
