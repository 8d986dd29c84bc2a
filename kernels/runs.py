"""Cuts a quantised matrix's columns into runs: up to RUN columns of one group. Inputs are rounded by the run."""

import numpy as np

from manylora.kernels.batching import spread
from manylora.protocol.commands import Ints

RUN = 32


def runs_of(groups: Ints) -> tuple[Ints, Ints]:
    """Returns each run's columns as [runs, RUN], with -1 after the last, and each run's group. Groups come in order."""
    sizes = np.bincount(groups).astype(np.int32)
    counts = -(-sizes // RUN)
    columns = np.full(counts.sum() * RUN, -1, np.int32)
    columns[spread((counts.cumsum() - counts) * RUN, sizes)] = np.argsort(groups, kind="stable")
    return columns.reshape(-1, RUN), np.repeat(np.arange(len(sizes), dtype=np.int32), counts)
