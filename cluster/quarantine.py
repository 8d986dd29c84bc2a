"""Finds the request or the adapter that makes the ranks fail, so that it can fail alone."""

from collections import Counter
from collections.abc import Iterable

from manylora.cluster.scheduling.adapter_cache import AdapterCache, CachedAdapter
from manylora.cluster.scheduling.scheduler import Scheduler
from manylora.cluster.scheduling.sequence import Sequence, SequenceGroup

MAX_FAULTS = 3  # in a row. A group runs alone after its first, so the other faults are its own


class Quarantine:
    """The groups of a step that never came back are suspects. They run one at a time, until each is cleared."""

    def __init__(self, scheduler: Scheduler, adapters: AdapterCache) -> None:
        self._scheduler = scheduler
        self._adapters = adapters
        self._outputs_owed: dict[SequenceGroup, int] = {}  # by suspect; it is cleared once it has had them
        self._faults = Counter[SequenceGroup]()

    def __bool__(self) -> bool:
        return bool(self._outputs_owed)

    def blame_groups(self) -> list[SequenceGroup]:
        """Counts a fault against the groups in flight. Returns those that have now had too many."""
        rows = self._scheduler.batch.rows
        owed = Counter[SequenceGroup]()
        for step in self._scheduler.in_flight:
            for (row, _, _, num_outputs), epoch in zip(step.command.segments.tolist(), step.epochs, strict=True):
                if rows.epoch[row] == epoch:
                    owed[rows.sequences[row].group] += num_outputs
        for group, count in owed.items():
            self._outputs_owed[group] = max(1, count)
            self._faults[group] += 1
        return [group for group in owed if self._faults[group] >= MAX_FAULTS]

    def blame_adapter(self) -> CachedAdapter | None:
        """Counts a fault against the adapter that the ranks were loading. Returns it if it has now had too many."""
        if (adapter := next(iter(self._adapters.loading), None)) is None:
            return None
        adapter.faults += 1
        return adapter if adapter.faults >= MAX_FAULTS else None

    def isolate(self) -> list[SequenceGroup]:
        """Preempts all but the first suspect, and returns it once nothing else could cause a fault."""
        scheduler = self._scheduler
        suspect = next(iter(self._outputs_owed))
        for group in [group for group in scheduler.batch.running if group is not suspect]:
            scheduler.batch.preempt(group)
        is_busy = scheduler.batch.running or scheduler.in_flight or self._adapters.loading
        return [suspect] if not is_busy and self._adapters.is_ready(suspect.adapter) else []

    def credit(self, sequences: Iterable[Sequence]) -> None:
        """Counts an output for each of these sequences."""
        for sequence in sequences:
            if (group := sequence.group) in self._outputs_owed:
                self._outputs_owed[group] -= 1
                if not self._outputs_owed[group]:
                    self.clear(group)

    def clear(self, group: SequenceGroup) -> None:
        self._outputs_owed.pop(group, None)
        self._faults.pop(group, None)
