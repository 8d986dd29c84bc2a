"""The groups that wait to run: first for room for their adapter, and then for room in the batch."""

from collections import deque
from collections.abc import Iterator

from manylora.cluster.scheduling.residency import Residency
from manylora.cluster.scheduling.sequence import Group


class Waiting:
    def __init__(self, adapters: Residency, batch_size: int) -> None:
        self._adapters, self._batch_size = adapters, batch_size
        self._unpinned: deque[Group] = deque()
        self._pinned: deque[Group] = deque()
        self._loads: deque[Group] = deque()  # pinned too, but they will never run

    def __len__(self) -> int:
        return len(self._unpinned) + len(self._pinned) + len(self._loads)

    def _queue(self, group: Group) -> deque[Group]:
        return (self._pinned if group.width else self._loads) if group.is_pinned else self._unpinned

    def add(self, group: Group, *, first: bool) -> None:
        self._queue(group).appendleft(group) if first else self._queue(group).append(group)

    def remove(self, group: Group) -> None:
        self._queue(group).remove(group)

    def ready(self) -> Iterator[Group]:
        """In order, those whose adapters the ranks hold."""
        return (group for group in self._pinned if group.sequences and self._adapters.is_ready(group.adapter))

    def pin_adapters(self) -> None:
        """Makes room for the adapters of the next two batches, and starts loading them.

        A group that finds no room lets a batch's worth of others pass whose adapters are already there. Then it lets
        none pass, so the adapters in use drain and its wait is bounded. Base requests take no room and always pass.
        """
        pinned, blocked, window = [], None, 2 * self._batch_size - len(self._pinned)
        for group in self._unpinned:
            if group.width and (window := window - 1) < 0:  # a load takes no place in a batch
                break
            if blocked is None or group.adapter is None:
                group.is_pinned = self._adapters.pin(group.adapter)
                blocked = blocked or (None if group.is_pinned else group)
            elif blocked.times_overtaken < self._batch_size and self._adapters.is_ready(group.adapter):
                group.is_pinned = self._adapters.pin(group.adapter)
                blocked.times_overtaken += 1
            if group.is_pinned:
                pinned.append(group)
        for group in pinned:
            self._unpinned.remove(group)
            self._queue(group).append(group)
