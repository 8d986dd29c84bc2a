"""How a quantised matrix lies on a GPU.

Codes are packed row by row into 32-bit words, with the columns sorted by group. The kernel takes them a run at a time:
some neighbouring columns that share a scale. Within a unit of a few words, the codes are in the order in which matrix
instructions want them, so that unpacking moves nothing between threads.
"""

import math

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import spread
from manylora.kernels.interface import QuantisedWeight
from manylora.model.weight_format import WeightFormat
from manylora.protocol.commands import Ints
from manylora.storage.quantised import Block

_SHORTEST_RUN, _LONGEST_RUN = 16, 128  # a matrix instruction sums 16 columns
_UNEVEN_RUN = 32
_ROW_CODES = 32  # rows are padded to a multiple of this, which keeps them aligned to 16 bytes


def _uneven_runs(sizes: Ints, order: Ints) -> tuple[Ints, Ints]:
    """Returns each run's place and group as [runs, 2], and the column of x for each of its codes, or -1.

    Where groups meet inside a run, each of them gets that run, with zeros as the inputs of the others' columns. So the
    codes need no padding between groups.
    """
    ends = sizes.cumsum()
    firsts = (ends - sizes) // _UNEVEN_RUN
    counts = -(-ends // _UNEVEN_RUN) - firsts
    places, groups = spread(firsts, counts), np.repeat(np.arange(len(sizes)), counts)
    sorted_columns = places[:, None] * _UNEVEN_RUN + np.arange(_UNEVEN_RUN)
    is_own = (sorted_columns >= (ends - sizes)[groups, None]) & (sorted_columns < ends[groups, None])
    return np.stack([places, groups], 1), np.where(is_own, order.take(sorted_columns, mode="clip"), -1).ravel()


def _with_unit(table: tuple[float, ...]) -> tuple[float, ...]:
    """Appends the table's smallest size. Counted in that unit, FP4's values are exact in 16 bits at any scale."""
    sizes = [abs(value) for value in table if value] or [1]
    return (*table, max(min(sizes), max(sizes) / 1024))


class PackedWeight(QuantisedWeight):
    def __init__(
        self, format: WeightFormat, rows: int, groups: Tensor, device: torch.device, *, rounds_inputs: bool
    ) -> None:
        def ints(values: Ints) -> Tensor:
            return torch.from_numpy(values).to(device, torch.int32)

        self.format, self.shape = format, (rows, len(groups))
        by_column = groups.cpu().numpy()
        sizes, order = np.bincount(by_column).astype(np.int32), by_column.argsort(kind="stable").astype(np.int32)
        self._order = None if (np.diff(by_column) >= 0).all() else ints(order)
        self.columns = self._order  # of x, for each code of each run; None if x can be read as it is
        self.runs: Tensor | None = None  # None where sorted column k is in group (k + offset) // group_size
        self.group_size = int(sizes.max()) if len(sizes) > 1 else 0  # 0 for a whole row
        self.offset = self.group_size and self.group_size - int(sizes[0])
        self.run = math.gcd(self.group_size, self.offset, _LONGEST_RUN)
        if self.run < _SHORTEST_RUN or (sizes[1:-1] != self.group_size).any():
            self.runs, self.columns = map(ints, _uneven_runs(sizes, order))
            self.run, self.group_size, self.offset = _UNEVEN_RUN, _UNEVEN_RUN, 0
        self.depth = len(groups) if self.columns is None else len(self.columns)
        self.unit_words = min(4, self.run * format.bits // 32)
        self.rounds_inputs = rounds_inputs and format.codes == "fp8" and len(sizes) == 1

        words = -(-len(groups) // _ROW_CODES) * _ROW_CODES * format.bits // 32
        self.codes = torch.empty(rows, words, dtype=torch.int32, device=device)
        by_group = (len(sizes), rows + -rows % 16)
        scale_type = torch.float32 if self.rounds_inputs else getattr(torch, format.scale_type)  # as torch wants them
        self.scales = torch.empty(by_group, dtype=scale_type, device=device)
        self.zeros = torch.empty(by_group, dtype=torch.uint8, device=device) if format.has_zeros else None
        self.table = (
            torch.tensor(_with_unit(format.table), dtype=torch.float32, device=device) if format.table else None
        )
        every = (self.codes, self.scales, self.zeros, self.table, self._order, self.columns, self.runs)
        self.tensors = list({id(each): each for each in every if each is not None}.values())

    def write(self, first_row: int, rows: Block) -> None:
        """Pair i of a unit's word t has columns 2 (i * unit_words + t) and the next: one in each half of the word."""
        codes, band = rows.codes.to(self.codes.device), slice(first_row, first_row + len(rows.codes))
        codes = codes if self._order is None else codes[:, self._order]
        codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % _ROW_CODES))
        codes = codes.unflatten(1, (-1, 16 // self.format.bits, self.unit_words, 2)).permute(0, 1, 3, 4, 2).flatten(1)
        if self.format.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        self.codes.view(torch.uint8)[band] = codes
        self.scales[:, band] = rows.scales.T
        if self.zeros is not None:
            assert rows.zeros is not None
            self.zeros[:, band] = rows.zeros.T
