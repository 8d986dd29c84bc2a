"""Which adapters are on the ranks: a budget in bytes, pins, and eviction of the least recently used.

Loading is Prepare, which ranks do in the background, and then Commit once all are ready, or Evict if one failed.
"""

import heapq
from collections import Counter, OrderedDict
from dataclasses import dataclass

from manylora.adapters.registry import Registration
from manylora.protocol.commands import NO_ADAPTER, Commit, Evict, Prepare, Prepared


@dataclass
class _Entry:
    adapter: Registration
    ranks_preparing: int = 0
    pins: int = 0
    slot: int | None = None
    error: str | None = None
    faults: int = 0  # how often the ranks have failed while loading it


class Residency:
    """An adapter of None is the base model, which is always ready."""

    def __init__(self, budget: int, world_size: int) -> None:
        self._budget, self._world_size = budget, world_size
        self._entries: dict[int, _Entry] = {}
        self._idle: OrderedDict[int, _Entry] = OrderedDict()  # committed and unpinned, oldest first
        self._idle_bytes = 0
        self._loading: dict[int, _Entry] = {}  # in the order in which ranks take them
        self._users: Counter[int] = Counter()
        self._free_slots: list[int] = []
        self._slots_made = 0
        self.used_bytes = self.hits = self.loads = self.evictions = 0
        self.commands: list[Prepare | Commit | Evict] = []  # to be sent ahead of the next step

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    def is_ready(self, adapter: Registration | None) -> bool:
        return adapter is None or (adapter.id in self._entries and self._entries[adapter.id].slot is not None)

    def slot(self, adapter: Registration | None) -> int:
        slot = NO_ADAPTER if adapter is None else self._entries[adapter.id].slot
        assert slot is not None
        return slot

    def use(self, adapter: Registration | None) -> None:
        """A queued request will need it, so it outlasts its name."""
        if adapter:
            self._users[adapter.id] += 1

    def pin(self, adapter: Registration | None) -> bool:
        """Starts loading it if need be. False if pinned adapters leave no room."""
        if adapter is None:
            return True
        if adapter.id in self._entries:
            self.hits += 1
        else:
            if self.used_bytes - self._idle_bytes + adapter.size > self._budget:
                return False
            while self.used_bytes + adapter.size > self._budget:
                self._evict(next(iter(self._idle.values())))
                self.evictions += 1
            self.loads += 1
            self._entries[adapter.id] = _Entry(adapter)
            self.used_bytes += adapter.size
            self._load(self._entries[adapter.id])
        self._wake(adapter)
        self._entries[adapter.id].pins += 1
        return True

    def _load(self, entry: _Entry) -> None:
        entry.ranks_preparing, entry.slot, entry.error = self._world_size, None, None
        self._loading[entry.adapter.id] = entry
        self.commands.append(Prepare(entry.adapter.id, entry.adapter.contents.changes))

    def blame(self) -> tuple[Registration, int] | None:
        """For a fault of the ranks: the adapter that they were loading, and how many it has seen."""
        for entry in self._loading.values():
            entry.faults += 1
            return entry.adapter, entry.faults
        return None

    def restart(self) -> None:
        """New ranks hold nothing. Those in use are loaded again, and the rest when they are next asked for."""
        for entry in [entry for entry in self._entries.values() if not entry.pins]:
            self._evict(entry)
        self.commands.clear()
        self._loading, self._free_slots, self._slots_made = {}, [], 0
        for entry in self._entries.values():
            self._load(entry)

    def release(self, adapter: Registration | None, *, was_pinned: bool) -> None:
        if adapter is None:
            return
        self._users[adapter.id] -= 1
        if not self._users[adapter.id]:
            del self._users[adapter.id]
        if was_pinned:
            self._entries[adapter.id].pins -= 1
        self.settle(adapter)

    def prepared(self, reply: Prepared) -> tuple[Registration, str | None] | None:
        """Once every rank has answered: the adapter, and an error if its users must be released."""
        entry = self._entries[reply.adapter_id]
        entry.ranks_preparing -= 1
        entry.error = entry.error or reply.error
        if entry.ranks_preparing:
            return None
        del self._loading[reply.adapter_id]
        if entry.error is None:
            entry.adapter.is_resident, entry.faults = True, 0
            entry.slot = heapq.heappop(self._free_slots) if self._free_slots else self._slots_made
            self._slots_made = max(self._slots_made, entry.slot + 1)
            self.commands.append(Commit(reply.adapter_id, entry.slot))
        self.settle(entry.adapter)
        return entry.adapter, entry.error

    def settle(self, adapter: Registration) -> None:
        """An adapter that nothing holds becomes idle, or leaves if it can never be used again."""
        entry = self._entries.get(adapter.id)
        if entry is None or entry.pins or entry.ranks_preparing:
            return
        if entry.error or (adapter.is_retired and adapter.id not in self._users):
            self._evict(entry)
        elif adapter.id not in self._idle:
            self._idle[adapter.id] = entry
            self._idle_bytes += adapter.size

    def _wake(self, adapter: Registration) -> None:
        if self._idle.pop(adapter.id, None):
            self._idle_bytes -= adapter.size

    def _evict(self, entry: _Entry) -> None:
        self._wake(entry.adapter)
        del self._entries[entry.adapter.id]
        self.used_bytes -= entry.adapter.size
        entry.adapter.is_resident = False
        if entry.slot is not None:
            heapq.heappush(self._free_slots, entry.slot)
        self.commands.append(Evict(entry.adapter.id, may_return=not entry.adapter.is_retired))
