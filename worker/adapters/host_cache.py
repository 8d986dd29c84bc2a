"""A GPU rank's copies of adapter slices in host memory, so that an evicted adapter reloads without its files."""

from torch import Tensor


class HostCache:
    """An LRU cache that only the loader's thread uses. Adapter ids are never reused, so no entry can be stale."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.used_bytes = 0
        self._slices: dict[int, Tensor] = {}  # least recently used first

    def find(self, adapter_id: int) -> Tensor | None:
        if (found := self._slices.pop(adapter_id, None)) is not None:
            self._slices[adapter_id] = found
        return found

    def keep(self, adapter_id: int, memory: Tensor) -> None:
        if not 0 < len(memory) <= self._budget:
            return
        while self.used_bytes + len(memory) > self._budget:
            self.drop(next(iter(self._slices)))
        self._slices[adapter_id] = memory.clone()  # unpinned, since the pinned allocator rounds up to powers of two
        self.used_bytes += len(memory)

    def drop(self, adapter_id: int) -> None:
        self.used_bytes -= len(self._slices.pop(adapter_id, ()))
