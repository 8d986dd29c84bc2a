"""Draws the inputs of a case, alike for every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import group_by_adapter
from manylora.kernels.interface import (
    ROW_ALIGNMENT,
    Kernels,
    Routing,
    Tables,
    Weight,
)

RANKS = (1, 3, 8, 17, 64, 131)  # by slot
CELL = (1, 1)


@dataclass
class Bench:
    kernels: Kernels
    precision: torch.dtype  # of the activations of the back end under test
    generator: torch.Generator

    def random(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.kernels.device) * scale

    def activations(self, *shape: int, scale: float = 1) -> Tensor:
        return self.random(*shape, scale=scale).to(self.precision).to(self.kernels.activation_dtype)

    def unset(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, torch.nan, dtype=dtype or self.kernels.activation_dtype, device=self.kernels.device)

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.int32, device=self.kernels.device)

    def weights(self, count: int, rows: int, columns: int) -> tuple[Weight, ...]:
        weights = self.kernels.new_weights(count, rows, columns)
        for weight in weights:
            values = self.random(rows, columns, scale=columns**-0.5)
            weight.write(0, values[: rows // 3])
            weight.write(rows // 3, values[rows // 3 :])
        return weights

    def routing(
        self, slots: Sequence[int], depth: int, widths: Sequence[int], experts: int = 1, *, is_embedding: bool = False
    ) -> Routing:
        """Slots cycle through three kinds: plain; with a gain; with an offset and weights, and no first factors."""
        dtype, shape = self.kernels.dtype, (1 + len(widths), 2, len(RANKS) + 2)  # so a row of ranks is 16-byte aligned
        addresses, ranks, memory = self.ints(np.zeros((*shape, 5))).long(), self.ints(np.zeros(shape)), {}

        def padded(values: Tensor) -> Tensor:
            padding = (0, -values.shape[1] % ROW_ALIGNMENT)
            return torch.nn.functional.pad(values, padding, value=torch.nan).view(torch.uint8).ravel()

        for slot, rank in enumerate(RANKS):
            pieces: list[Tensor] = []
            rows = experts * rank if slot in slots else rank
            for width in widths:
                a, b = self.random(rows, depth, scale=depth**-0.5), self.random(rows, width, scale=rank**-0.5)
                vectors = (self.random(experts, size, scale=0.2) + 1 for size in (width, width, rank))
                pieces += map(padded, [(a.T.reshape(1, -1) if is_embedding else a).to(dtype), b.to(dtype), *vectors])
            memory[slot] = torch.cat(pieces)
            starts = self.ints([0, *map(len, pieces)]).cumsum(0)[:-1].view(-1, 5)
            has = self.ints([1, 1, slot % 3 == 1, slot % 3 == 2, slot % 3 == 2])
            addresses[1:, 1, slot] = (memory[slot].data_ptr() + starts) * has
            ranks[1 + (slot == 2) :, 1, slot] = rank
        pointers, extras = (part.contiguous() for part in addresses.split([3, 2], 3))
        rows = 3 * max(
            len(slots) * min(max(2, experts), 10), 64
        )  # so that large steps have room for fewer splits than they would like
        blocks = [self.unset(rows, width, dtype=torch.float32) for width in (64, 144)]  # the highest rank has its own
        memory |= {-1 - number: block for number, block in enumerate(blocks)}
        own = [blocks[rank > 64] for rank in RANKS]
        scratch = torch.tensor([(block.data_ptr(), block.shape[1]) for block in own], device=self.kernels.device)
        tables = Tables(pointers, ranks, self.random(*shape, scale=0.2) + 1, extras, memory, scratch, rows)
        order, chunks = group_by_adapter(np.array(slots, np.int32), self.kernels.chunk_tokens(len(slots)))
        return Routing(
            tables, self.ints(order), self.ints([*chunks, [0] * 4]), self.ints([len(chunks)]), self.ints(slots)
        )


Case = Callable[[Bench], list[Tensor]]
