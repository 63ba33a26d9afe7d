"""Sequences stored end to end, or merged into a prefix tree so that a shared token is stored once."""

from collections.abc import Sequence

import attrs
import numpy as np

from crosstune.data.samples import Ids


@attrs.frozen(eq=False)
class PrefixTree:
    """T tokens in depth-first order. Without sharing, each sequence is a tree with no branches."""

    input_ids: Ids
    position_ids: Ids
    ends: Ids
    paths: list[Ids]
    """For each sequence, in the order given, where each of its tokens is stored."""


def build_tree(sequences: Sequence[Ids], *, share: bool) -> PrefixTree:
    order = list(range(len(sequences)))
    if share:  # In sorted order, a sequence shares no more with any earlier one than with the one before it.
        order.sort(key=lambda i: sort_key(sequences[i]))
    capacity = sum(map(len, sequences))
    has_keys = any(ids.dtype == np.int64 for ids in sequences)
    input_ids: Ids = np.empty(capacity, np.int64 if has_keys else np.int32)
    position_ids, ends = np.empty((2, capacity), np.int32)
    path = np.empty(0, np.int32)
    paths = [path] * len(sequences)
    size = 0
    for index in order:
        ids = sequences[index]
        shared = common_prefix(input_ids[path], ids) if share else 0
        ends[path[shared:]] = size
        new = np.arange(size, size + len(ids) - shared, dtype=np.int32)
        input_ids[new], position_ids[new] = ids[shared:], np.arange(shared, len(ids))
        paths[index] = path = np.concatenate([path[:shared], new])
        size += len(new)
    ends[path] = size
    return PrefixTree(input_ids[:size], position_ids[:size], ends[:size], paths)


def distinct_tokens(sequences: Sequence[Ids]) -> int:
    """The size of the prefix tree of `sequences`."""
    ordered = sorted(sequences, key=sort_key)
    return sum(map(len, ordered)) - sum(map(common_prefix, ordered, ordered[1:]))


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def sort_key(ids: Ids) -> bytes:
    return ids.astype(">u8").tobytes()
