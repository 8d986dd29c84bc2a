"""Cuts a step's tokens into the tiles that attention reads, and the chunks that LoRA reads."""

import numpy as np

from manylora.protocol.commands import NO_ADAPTER, Ints


def spread(starts: Ints, lengths: Ints) -> Ints:
    """Returns range(start, start + length) for each start and length, concatenated."""
    offsets = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return np.asarray(offsets + np.arange(len(offsets)), np.int32)


def cut(lengths: Ints, longest: int, *labels: Ints) -> Ints:
    """Cuts adjacent runs into parts of at most `longest`. Returns a row per part: start, length, its run's labels."""
    parts = -(-lengths // longest)
    run = np.repeat(np.arange(len(lengths)), parts)
    within = spread(np.zeros_like(parts), parts) * longest
    starts = (lengths.cumsum() - lengths)[run] + within
    columns = [starts, np.minimum(lengths[run] - within, longest), *(label[run] for label in labels)]
    return np.stack(columns, 1).astype(np.int32)


def group_by_adapter(slots: Ints, longest: int) -> tuple[Ints, Ints]:
    """Returns a Routing's order and chunks, for tokens with these slots."""
    used, counts = np.unique(slots, return_counts=True)
    chunks = cut(counts.astype(np.int32), longest, used, np.zeros_like(used))
    return np.argsort(slots, kind="stable").astype(np.int32), chunks[chunks[:, 2] != NO_ADAPTER]
