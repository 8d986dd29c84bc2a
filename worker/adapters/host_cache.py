"""A GPU rank's slices of adapters in host memory, so that one that was evicted returns without its files."""

from torch import Tensor


class HostCache:
    """Only the loader's thread uses it. An id is never reused, so an entry cannot be stale."""

    def __init__(self, budget: int) -> None:
        self._budget, self.used_bytes = budget, 0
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
        self._slices[adapter_id] = memory.clone()  # which is not pinned: that allocator rounds up to powers of two
        self.used_bytes += len(memory)

    def drop(self, adapter_id: int) -> None:
        self.used_bytes -= len(self._slices.pop(adapter_id, ()))
