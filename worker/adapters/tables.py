"""This rank's pointer tables: one column per resident adapter, written once when it is installed."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from manylora.adapters.slices import TableField
from manylora.kernels.interface import Tables
from manylora.kernels.stream import Stream
from manylora.model.budgets import LoraScratch
from manylora.model.layout import Layout
from manylora.model.spec import Module
from manylora.protocol.commands import Ints
from manylora.worker.adapters.loading import AdapterSlice

FIRST_SLOTS = 256
_NARROWEST_EXCHANGE = 64  # it costs hardly more than a narrower one, and so most steps share their recordings


class PointerTables:
    def __init__(self, layout: Layout, stream: Stream, scratch: LoraScratch) -> None:
        self._layout = layout
        self._stream = stream
        self.lora_scratch = scratch
        self._shared_scratch = torch.empty(scratch.rows, scratch.shared_rank, dtype=torch.float32, device=stream.device)
        self._base_vocab_size = layout.spec.vocab_size
        shape = (len(layout.table_rows), len(layout.layers), FIRST_SLOTS)
        device = stream.device
        self.current = Tables(
            pointers=torch.zeros((*shape, 3), dtype=torch.int64, device=device),
            ranks=torch.zeros(shape, dtype=torch.int32, device=device),
            scales=torch.zeros(shape, dtype=torch.float32, device=device),
            extras=torch.zeros((*shape, 2), dtype=torch.int64, device=device),
            memory={},
            scratch=torch.zeros((FIRST_SLOTS, 2), dtype=torch.int64, device=device),
            scratch_rows=scratch.rows,
        )
        self._adapters: dict[int, AdapterSlice] = {}
        self._bottlenecks: dict[int, frozenset[str]] = {}  # by slot, for the adapters that have any
        self._bottleneck_modules = frozenset(layout.spec.bottleneck_modules())
        self._cut_ranks: dict[int, int] = {}  # by slot: the highest rank of a LoRA whose factors are both cut
        self.changing_the_ends: dict[int, AdapterSlice] = {}  # by slot: adapters that change an end module

    def install(self, slot: int, adapter: AdapterSlice) -> None:
        """Writes an adapter's column. A slot past the reserved ones doubles the tables."""
        assert slot >= 0
        assert slot not in self._adapters
        while slot >= len(self.current.scratch):
            self.reserve(2 * len(self.current.scratch))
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
        scratch = self._shared_scratch if adapter.scratch is None else adapter.scratch
        assert not len(scratch) or ranks.max(initial=0) <= scratch.shape[1]
        tables.scratch[slot] = self._stream.upload(np.array([scratch.data_ptr(), scratch.shape[1]]))
        tables.memory[slot] = adapter.memory
        self._adapters[slot] = adapter
        if own := self._bottleneck_modules.intersection(entry.module[1] for entry in adapter.entries.values()):
            self._bottlenecks[slot] = own
        cut = (each.rank for each in adapter.entries.values() if self._is_cut(each.module))
        self._cut_ranks[slot] = max(cut, default=0) if self._layout.fully_sharded_loras else 0
        has_own_tokens = adapter.patches or adapter.vocab_size != self._base_vocab_size
        if has_own_tokens or any(entry.module[0] is None for entry in adapter.entries.values()):
            self.changing_the_ends[slot] = adapter

    def bottlenecks_of(self, slots: Ints) -> frozenset[str]:
        """Returns the modules where any of these adapters has a bottleneck."""
        among = set(slots.tolist()) & self._bottlenecks.keys() if self._bottlenecks else ()
        return frozenset().union(*(self._bottlenecks[slot] for slot in among))

    def exchange_width(self, slots: Ints) -> int:
        """Returns Exchange.width for a step with these adapters. It is the same on all of a stage's TP ranks."""
        highest = max(_NARROWEST_EXCHANGE, *(self._cut_ranks.get(slot, 0) for slot in set(slots.tolist())))
        return 1 << (highest - 1).bit_length()

    def _is_cut(self, module: Module) -> bool:
        return module[1] not in self._bottleneck_modules and self._layout.cuts_both_factors(module)

    def clear(self, slot: int) -> AdapterSlice:
        """Empties a slot. The caller must keep the returned adapter alive until the queued steps have run."""
        for table in (self.current.pointers, self.current.ranks, self.current.extras):
            table[:, :, slot] = 0
        del self.current.memory[slot]
        self.changing_the_ends.pop(slot, None)
        self._bottlenecks.pop(slot, None)
        del self._cut_ranks[slot]
        return self._adapters.pop(slot)

    def reserve(self, slots: int) -> None:
        """Makes room for that many adapters. This may replace `current`, which outdates recorded steps."""
        old = self.current
        if (more := slots - len(old.scratch)) > 0:
            self.current = replace(
                old,
                pointers=pad(old.pointers, (0, 0, 0, more)),
                ranks=pad(old.ranks, (0, more)),
                scales=pad(old.scales, (0, more)),
                extras=pad(old.extras, (0, 0, 0, more)),
                scratch=pad(old.scratch, (0, 0, 0, more)),
            )
