"""A packer."""

import heapq

import numpy as np
from numpy.typing import NDArray


def balanced(lengths: NDArray[np.int64], capacity: int) -> list[list[int]]:
    """Rows of nearly equal length, each with a mix of long and short samples.

    `bfd` fills rows with samples of like length and leaves the slack in the last few, so steps differ in
    how many samples they hold. Here each sample, longest first, goes to the emptiest row.
    """
    sizes = np.minimum(lengths, capacity).tolist()
    rows: list[list[int]] = [[] for _ in range(-(-sum(sizes) // capacity))]
    by_fill = [(0, row) for row in range(len(rows))]
    for sample in np.argsort(-lengths, kind="stable").tolist():
        if by_fill and by_fill[0][0] + sizes[sample] <= capacity:
            fill, row = heapq.heappop(by_fill)
        else:
            fill, row = 0, len(rows)
            rows.append([])
        rows[row].append(sample)
        heapq.heappush(by_fill, (fill + sizes[sample], row))
    return rows
