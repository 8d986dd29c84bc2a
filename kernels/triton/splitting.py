"""Shares attention's work out evenly, by splitting the long contexts into several tasks."""

import numpy as np

from manylora.kernels.batching import spread
from manylora.protocol.commands import Ints

TASK_WORDS = 8  # a tile's four; which split this is, and of how many; the tile's first partial result; and padding


def task_list(tiles: Ints, keys: Ints, most_tiles: int, filling: int, most_extra: int, least_keys: int) -> Ints:
    """Returns [1 + most_tiles + most_extra, TASK_WORDS], for tiles that read these numbers of keys.

    Contexts are split until there are `filling` tasks, and until none is over twice as long as the mean context. Then
    no task has over three times the mean task's work. Splitting adds at most `most_extra` tasks, and so needs at most
    twice that many partial results. Work is counted in units of `least_keys`.

    The first row has the numbers of tasks and of split tiles. The first task of each split tile follows, for the merge.
    Then come the others, longest first, so that the short ones fill the end of the launch.
    """
    assert len(tiles) <= most_tiles
    table = np.zeros((1 + most_tiles + most_extra, TASK_WORDS), np.int32)
    if not len(tiles):
        return table
    work = -(-keys // least_keys)
    total = int(work.sum())
    share = max(-(-total // most_extra), min(-(-total // filling), 2 * total // len(tiles)))
    splits = -(-work // share)
    partials = np.where(splits > 1, splits, 0)
    tile, split = np.repeat(np.arange(len(tiles)), splits), spread(np.zeros_like(splits), splits)
    order = np.lexsort(((-work // splits)[tile], (split > 0) | (partials[tile] == 0)))
    tile, tasks = tile[order], table[1 : 1 + len(order)]
    tasks[:, :4], tasks[:, 4] = tiles[tile], split[order]
    tasks[:, 5], tasks[:, 6] = splits[tile], (partials.cumsum() - partials)[tile]
    table[0, :2] = len(tasks), np.count_nonzero(partials)
    return table
