"""This rank's pointer tables: one column per resident adapter, written once when it is installed."""

import torch

from manylora.kernels.interface import Tables
from manylora.spec import MODULE_INDEX
from manylora.worker.adapters import AdapterSlice

FIRST_SLOTS = 256


class PointerTables:
    def __init__(self, layers: range, device: torch.device) -> None:
        self._layers = layers
        shape = (len(MODULE_INDEX), len(layers), FIRST_SLOTS)
        self.current = Tables(
            pointers=torch.zeros((*shape, 3), dtype=torch.int64, device=device),
            ranks=torch.zeros(shape, dtype=torch.int32, device=device),
            scales=torch.zeros(shape, dtype=torch.float32, device=device),
            memory={},
        )

    def install(self, slot: int, adapter: AdapterSlice) -> None:
        """May replace `current` by wider tables, which outdates recorded steps."""
        assert slot >= 0
        assert slot not in self.current.memory
        while slot >= self.current.ranks.shape[2]:
            self._widen()
        tables, base = self.current, adapter.memory.data_ptr()
        tables.memory[slot] = adapter.memory
        if not adapter.cells:
            return
        for cell in adapter.cells:
            if cell.layer not in self._layers or not 0 <= cell.a_offset < cell.b_offset < cell.end <= len(
                adapter.memory
            ):
                raise IndexError(f"{cell} lies outside layers {self._layers} or its {len(adapter.memory)} bytes")
        modules = [MODULE_INDEX[cell.module] for cell in adapter.cells]
        where = (modules, [cell.layer - self._layers.start for cell in adapter.cells], slot)
        addresses = [(base + cell.a_offset, base + cell.b_offset, 0) for cell in adapter.cells]
        tables.pointers[where] = tables.pointers.new_tensor(addresses)
        tables.ranks[where] = tables.ranks.new_tensor([cell.rank for cell in adapter.cells])
        tables.scales[where] = tables.scales.new_tensor([cell.scale for cell in adapter.cells])

    def clear(self, slot: int) -> None:
        self.current.ranks[:, :, slot] = 0
        self.current.pointers[:, :, slot] = 0
        del self.current.memory[slot]

    def _widen(self) -> None:
        old = self.current
        pointers, ranks, scales = (
            torch.cat([t, torch.zeros_like(t)], 2) for t in (old.pointers, old.ranks, old.scales)
        )
        self.current = Tables(pointers, ranks, scales, old.memory)
