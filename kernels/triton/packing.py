"""How a quantised matrix lies on a GPU.

Codes are packed row by row into 32-bit words, with the columns sorted by group. The kernel takes them a run at a time:
some neighbouring columns that share a scale. Within a unit of a few words, the codes are in the order in which matrix
instructions want them, so that unpacking moves nothing between threads.

The matrices of a stack of experts have one layout and lie end to end, so one kernel serves them all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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


@dataclass(eq=False)
class PackedWeight(QuantisedWeight):
    format: WeightFormat
    shape: tuple[int, int]
    codes: Tensor  # int32 [row, word]
    scales: Tensor  # [group, row], like the zeros
    zeros: Tensor | None
    table: Tensor | None
    order: Tensor | None  # the columns, sorted by group; None if they already are
    columns: Tensor | None  # of x, for each code of each run; None if x can be read as it is
    runs: Tensor | None  # None where sorted column k is in group (k + offset) // group_size
    has_own_order: bool  # the next expert's columns and runs follow these, and are not the same ones
    group_size: int  # 0 for a whole row
    offset: int
    run: int
    rounds_inputs: bool

    def __post_init__(self) -> None:
        self.depth = self.shape[1] if self.columns is None else len(self.columns)
        self.unit_words = min(4, self.run * self.format.bits // 32)
        every = (self.codes, self.scales, self.zeros, self.table, self.order, self.columns, self.runs)
        self.tensors = list({id(each): each for each in every if each is not None}.values())

    def write(self, first_row: int, rows: Block) -> None:
        """Pair i of a unit's word t has columns 2 (i * unit_words + t) and the next: one in each half of the word."""
        codes, band = rows.codes.to(self.codes.device), slice(first_row, first_row + len(rows.codes))
        codes = codes if self.order is None else codes[:, self.order]
        codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % _ROW_CODES))
        codes = codes.unflatten(1, (-1, 16 // self.format.bits, self.unit_words, 2)).permute(0, 1, 3, 4, 2).flatten(1)
        if self.format.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        self.codes.view(torch.uint8)[band] = codes
        groups = slice(rows.scales.shape[1])  # another expert may have more
        self.scales[groups, band] = rows.scales.T
        if self.zeros is not None:
            assert rows.zeros is not None
            self.zeros[groups, band] = rows.zeros.T


def packed_stack(
    format: WeightFormat, rows: int, groups: Sequence[Tensor], device: torch.device, *, rounds_inputs: bool
) -> tuple[PackedWeight, ...]:
    """Returns an empty matrix for each of the `groups`."""
    count, width = len(groups), len(groups[0])
    has_own_order = not all(torch.equal(own, groups[0]) for own in groups[1:])
    by_column = [own.cpu().numpy() for own in (groups if has_own_order else groups[:1])]
    sizes = [np.bincount(own).astype(np.int32) for own in by_column]
    orders = [own.argsort(kind="stable").astype(np.int32) for own in by_column]

    def by_expert(arrays: Sequence[Ints], padding: int = 0) -> Sequence[Tensor | None]:
        stack = pad_sequence([torch.from_numpy(own).int() for own in arrays], batch_first=True, padding_value=padding)
        return stack.to(device).unbind() * (count // len(arrays))

    nothing: Sequence[Tensor | None] = [None] * count
    order = nothing if all((np.diff(own) >= 0).all() for own in by_column) else by_expert(orders)
    columns, runs, num_groups = order, nothing, max(map(len, sizes))
    group_size = int(sizes[0].max()) if num_groups > 1 else 0
    offset = group_size and group_size - int(sizes[0][0])
    run = math.gcd(group_size, offset, _LONGEST_RUN)
    is_even = (sizes[0][1:-1] == group_size).all() and all(np.array_equal(own, sizes[0]) for own in sizes)
    if run < _SHORTEST_RUN or not is_even:
        own_runs, own_columns = zip(*map(_uneven_runs, sizes, orders), strict=True)
        runs, columns = by_expert(own_runs), by_expert(own_columns, -1)  # a run that is only padding has no inputs
        run, group_size, offset = _UNEVEN_RUN, _UNEVEN_RUN, 0
    rounds_inputs = rounds_inputs and format.codes == "fp8" and num_groups == 1

    words = -(-width // _ROW_CODES) * _ROW_CODES * format.bits // 32
    codes = torch.empty(count, rows, words, dtype=torch.int32, device=device)
    by_group = (count, num_groups, rows + -rows % 16)
    scale_type = torch.float32 if rounds_inputs else getattr(torch, format.scale_type)  # as torch wants them
    scales = torch.empty(by_group, dtype=scale_type, device=device)
    zeros = torch.empty(by_group, dtype=torch.uint8, device=device).unbind() if format.has_zeros else nothing
    table = torch.tensor(_with_unit(format.table), dtype=torch.float32, device=device) if format.table else None
    layout = (has_own_order, group_size, offset, run, rounds_inputs)
    return tuple(
        PackedWeight(
            format, (rows, width), codes[e], scales[e], zeros[e], table, order[e], columns[e], runs[e], *layout
        )
        for e in range(count)
    )
