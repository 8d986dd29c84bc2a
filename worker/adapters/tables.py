"""This rank's pointer tables: one column per resident adapter, written once when it is installed."""

from dataclasses import replace

import numpy as np
import torch

from manylora.adapters.slices import TableField
from manylora.kernels.interface import Tables
from manylora.kernels.stream import Stream
from manylora.model.layout import Layout
from manylora.protocol.commands import Ints
from manylora.worker.adapters.loading import AdapterSlice

FIRST_SLOTS, FIRST_RANK_BOUND = 256, 128


class PointerTables:
    def __init__(self, layout: Layout, stream: Stream) -> None:
        self._stream = stream
        self._base_vocab_size = layout.spec.vocab_size
        shape = (len(layout.table_rows), len(layout.layers), FIRST_SLOTS)
        device = stream.device
        self.current = Tables(
            pointers=torch.zeros((*shape, 3), dtype=torch.int64, device=device),
            ranks=torch.zeros(shape, dtype=torch.int32, device=device),
            scales=torch.zeros(shape, dtype=torch.float32, device=device),
            extras=torch.zeros((*shape, 2), dtype=torch.int64, device=device),
            memory={},
            rank_bound=FIRST_RANK_BOUND,
        )
        self._adapters: dict[int, AdapterSlice] = {}
        self._bottlenecks: dict[int, frozenset[str]] = {}  # by slot, for the adapters that have any
        self._bottleneck_modules = frozenset(layout.spec.bottleneck_modules())
        self.changing_the_ends: dict[int, AdapterSlice] = {}  # by slot: adapters that change an end module

    def install(self, slot: int, adapter: AdapterSlice) -> None:
        """Writes an adapter's column. This may replace `current` by larger tables, which outdates recorded steps."""
        assert slot >= 0
        assert slot not in self._adapters
        self._make_room(slot, max((entry.rank for entry in adapter.entries.values()), default=0))
        tables = self.current
        cells = tables.ranks.shape[:2]
        addresses = np.zeros((*cells, len(TableField)), np.int64)
        ranks = np.zeros(cells, np.int32)
        scales = np.zeros(cells, np.float32)
        for cell, entry in adapter.entries.items():
            if min(cell) < 0 or any(tensor.start >= len(adapter.memory) for tensor in entry.tensors.values()):
                raise IndexError(f"{entry.module} lies outside the tables or the adapter's {len(adapter.memory)} bytes")
            ranks[cell], scales[cell] = entry.rank, entry.scale
            for which, tensor in entry.tensors.items():
                addresses[cell][which] = adapter.memory.data_ptr() + tensor.start
        tables.pointers[:, :, slot], tables.extras[:, :, slot] = self._stream.upload(addresses).split([3, 2], 2)
        tables.ranks[:, :, slot], tables.scales[:, :, slot] = self._stream.upload(ranks), self._stream.upload(scales)
        tables.memory[slot] = adapter.memory
        self._adapters[slot] = adapter
        if own := self._bottleneck_modules.intersection(entry.module[1] for entry in adapter.entries.values()):
            self._bottlenecks[slot] = own
        has_own_tokens = adapter.patches or adapter.vocab_size != self._base_vocab_size
        if has_own_tokens or any(entry.module[0] is None for entry in adapter.entries.values()):
            self.changing_the_ends[slot] = adapter

    def bottlenecks_of(self, slots: Ints) -> frozenset[str]:
        """Returns the modules where any of these adapters has a bottleneck."""
        among = set(slots.tolist()) & self._bottlenecks.keys() if self._bottlenecks else ()
        return frozenset().union(*(self._bottlenecks[slot] for slot in among))

    def clear(self, slot: int) -> AdapterSlice:
        """Empties a slot. The caller must keep the returned adapter alive until the queued steps have run."""
        for table in (self.current.pointers, self.current.ranks, self.current.extras):
            table[:, :, slot] = 0
        del self.current.memory[slot]
        self.changing_the_ends.pop(slot, None)
        self._bottlenecks.pop(slot, None)
        return self._adapters.pop(slot)

    def _make_room(self, slot: int, rank: int) -> None:
        while rank > self.current.rank_bound:
            self.current = replace(self.current, rank_bound=2 * self.current.rank_bound)
        while slot >= self.current.ranks.shape[2]:
            old = self.current
            wider = [torch.cat([t, torch.zeros_like(t)], 2) for t in (old.pointers, old.ranks, old.scales, old.extras)]
            self.current = replace(old, pointers=wider[0], ranks=wider[1], scales=wider[2], extras=wider[3])
