"""The tiles and chunks into which kernels want a step cut."""

import numpy as np

from manylora.protocol.commands import NO_ADAPTER, Ints


def spread(starts: Ints, lengths: Ints) -> Ints:
    """range(start, start + length) for each pair, joined."""
    offsets = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return np.asarray(offsets + np.arange(len(offsets)), np.int32)


def cut(lengths: Ints, longest: int, *labels: Ints) -> Ints:
    """Cuts runs that lie end to end into pieces. A row is a piece's start, its length and its run's labels."""
    pieces = -(-lengths // longest)
    run = np.repeat(np.arange(len(lengths)), pieces)
    within = spread(np.zeros_like(pieces), pieces) * longest
    starts = (lengths.cumsum() - lengths)[run] + within
    columns = [starts, np.minimum(lengths[run] - within, longest), *(label[run] for label in labels)]
    return np.stack(columns, 1).astype(np.int32)


def group_by_adapter(slots: Ints, longest: int) -> tuple[Ints, Ints]:
    """A Routing's order and chunks."""
    used, counts = np.unique(slots, return_counts=True)
    chunks = cut(counts.astype(np.int32), longest, used, np.zeros_like(used))
    return np.argsort(slots, kind="stable").astype(np.int32), chunks[chunks[:, 2] != NO_ADAPTER]
