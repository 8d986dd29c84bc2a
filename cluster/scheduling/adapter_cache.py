"""Which adapters are on the ranks: a budget in bytes, pins, and eviction of the least recently used.

Loading is a Prepare, which the ranks carry out in the background, and then a Commit once all have answered.
Steps may follow the Commit at once. Until it has been answered too, a rank's fault counts against the adapter.
Throughout, an adapter of None is the base model, which takes no room and is always ready.
"""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass

from manylora.protocol.commands import NO_ADAPTER, Commit, Evict, Prepare, Prepared
from manylora.protocol.messages import AdapterState, AddAdapter


@dataclass(eq=False, slots=True)
class CachedAdapter:
    """One version of an adapter that the core knows of, whether or not the ranks hold it."""

    id: int
    name: str
    size: int
    changes: bytes
    vocab_size: int = 0
    is_retired: bool = False  # no new request will name it
    is_permanent: bool = False  # the operator has pinned it, so it is not evicted to make room
    users: int = 0  # claims, whether they run or wait
    pins: int = 0  # claims that have been promised its room
    replies_owed: int = 0  # by the ranks: each answers the Prepare, and then the Commit
    slot: int | None = None  # its column in the pointer tables, once it has been committed
    error: str | None = None  # of its load
    faults: int = 0  # how often in a row the ranks have failed while loading it

    @property
    def may_leave(self) -> bool:
        """Whether its room is free as soon as no claim pins it."""
        return not self.is_permanent and not self.replies_owed


class AdapterCache:
    def __init__(self, budget: int, max_adapters: int | None, num_ranks: int, to_front_end: list[object]) -> None:
        self._budget = budget
        self._max_adapters = max_adapters or math.inf
        self._num_ranks = num_ranks
        self._to_front_end = to_front_end
        self.known: dict[int, CachedAdapter] = {}
        self.loading: dict[CachedAdapter, None] = {}  # in the order in which the ranks take them
        self._held: dict[CachedAdapter, None] = {}  # loading or resident: these count against the budget
        self._idle = OrderedDict[CachedAdapter, None]()  # resident and not pinned, oldest first
        self._idle_bytes = 0
        self._free_slots: list[int] = []
        self._num_slots = 0
        self.used_bytes = self.hits = self.loads = self.evictions = 0
        self.commands: list[Prepare | Commit | Evict] = []  # to be sent before the next step

    def add(self, new: AddAdapter) -> None:
        self.known.setdefault(new.id, CachedAdapter(new.id, new.name, new.size, new.changes, new.vocab_size))

    def retire(self, adapter_id: int) -> None:
        adapter = self.known[adapter_id]
        adapter.is_retired, adapter.is_permanent = True, False
        self._settle(adapter)

    def make_permanent(self, adapter_id: int) -> None:
        adapter = self.known[adapter_id]
        adapter.is_permanent = not adapter.is_retired
        self._leave_idle(adapter)
        self._settle(adapter)

    def can_ever_hold(self, adapter: CachedAdapter | None) -> bool:
        """Whether the permanent adapters leave room for this one."""
        sizes = [each.size for each in self._held if each.is_permanent and each is not adapter]
        return adapter is None or (sum(sizes) + adapter.size <= self._budget and len(sizes) < self._max_adapters)

    def is_ready(self, adapter: CachedAdapter | None) -> bool:
        return adapter is None or adapter.slot is not None

    def slot(self, adapter: CachedAdapter | None) -> int:
        slot = NO_ADAPTER if adapter is None else adapter.slot
        assert slot is not None
        return slot

    def use(self, adapter: CachedAdapter | None) -> None:
        """Counts a claim, which keeps the adapter known even after it has been retired."""
        if adapter:
            adapter.users += 1

    def pin(self, adapter: CachedAdapter | None) -> bool:
        """Reserves the adapter's room, and starts loading it if need be. False if pinned adapters leave no room."""
        if adapter is None:
            return True
        if adapter in self._held:
            self.hits += 1
        else:
            is_out_of_slots = len(self._held) - len(self._idle) >= self._max_adapters
            if is_out_of_slots or self.used_bytes - self._idle_bytes + adapter.size > self._budget:
                return False
            while self.used_bytes + adapter.size > self._budget or len(self._held) >= self._max_adapters:
                self._evict(next(iter(self._idle)))
                self.evictions += 1
            self.loads += 1
            self._held[adapter] = None
            self.used_bytes += adapter.size
            self._load(adapter)
        self._leave_idle(adapter)
        adapter.pins += 1
        return True

    def unpin(self, adapter: CachedAdapter | None) -> None:
        if adapter:
            adapter.pins -= 1
            self._settle(adapter)

    def release(self, adapter: CachedAdapter | None) -> None:
        """Ends a claim that is not pinned."""
        if adapter:
            adapter.users -= 1
            self._settle(adapter)

    def prepared(self, reply: Prepared) -> str | None:
        """Takes one rank's answer. After the last, returns an error if the load failed, which must end its users."""
        adapter = self.known[reply.adapter_id]
        adapter.replies_owed -= 1
        error = adapter.error = adapter.error or reply.error
        if adapter.replies_owed:
            return None
        if error or adapter.slot is not None:
            del self.loading[adapter]
            adapter.faults = 0
        else:
            adapter.replies_owed = self._num_ranks
            adapter.slot = heapq.heappop(self._free_slots) if self._free_slots else self._num_slots
            self._num_slots = max(self._num_slots, adapter.slot + 1)
            self.commands.append(Commit(adapter.id, adapter.slot))
            self._to_front_end.append(AdapterState(adapter.id, "resident"))
        self._settle(adapter)
        return error

    def evict_unpinned(self, *, spare_permanent: bool = False) -> None:
        for adapter in [adapter for adapter in self._held if not adapter.pins]:
            if not (spare_permanent and adapter.is_permanent):
                self._evict(adapter)

    def reset(self) -> None:
        """For new ranks, which hold nothing. Pinned adapters are loaded again now, and the rest on their next use."""
        self.evict_unpinned(spare_permanent=True)
        self.commands.clear()
        self.loading, self._free_slots, self._num_slots = {}, [], 0
        for adapter in self._held:
            self._load(adapter)

    def _load(self, adapter: CachedAdapter) -> None:
        adapter.replies_owed = self._num_ranks
        adapter.slot = adapter.error = None
        self.loading[adapter] = None
        self.commands.append(Prepare(adapter.id, adapter.changes))

    def _settle(self, adapter: CachedAdapter) -> None:
        """Makes an adapter idle once nothing pins it, or drops it if it is of no more use."""
        if adapter.pins or adapter.replies_owed:
            return
        is_finished = adapter.is_retired and not adapter.users
        if adapter not in self._held:
            if is_finished:
                del self.known[adapter.id]
        elif adapter.error or is_finished:
            self._evict(adapter)
        elif adapter not in self._idle and not adapter.is_permanent:
            self._idle[adapter] = None
            self._idle_bytes += adapter.size

    def _leave_idle(self, adapter: CachedAdapter) -> None:
        if adapter in self._idle:
            del self._idle[adapter]
            self._idle_bytes -= adapter.size

    def _evict(self, adapter: CachedAdapter) -> None:
        self._leave_idle(adapter)
        del self._held[adapter]
        self.used_bytes -= adapter.size
        if adapter.slot is not None:
            heapq.heappush(self._free_slots, adapter.slot)
        adapter.slot = adapter.error = None
        adapter.replies_owed = adapter.faults = 0
        self.commands.append(Evict(adapter.id, may_return=not adapter.is_retired))
        self._to_front_end.append(AdapterState(adapter.id, "evicted"))
        self._settle(adapter)
