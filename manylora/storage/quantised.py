"""Quantised matrices. To every tool, one is a LazyTensor of float32 values. A rank reads the codes behind that view."""

import functools
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.model.weight_format import WeightFormat
from manylora.storage.tensors import Computed, LazyTensor

Parts = tuple[Tensor, Tensor, Tensor | None]  # codes, scales and zeros, as in a Block
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Block:
    """Some rows and columns of a quantised matrix, in memory."""

    format: WeightFormat
    codes: Tensor  # uint8 [rows, columns], with a byte for each even if it has 4 bits
    scales: Tensor  # [rows, groups], in the format's scale type
    zeros: Tensor | None  # uint8 [rows, groups]
    groups: Tensor  # int64 [columns]: each column's group. They may be in any order, and every group has a column

    def dequantised(self) -> Tensor:
        """Returns the float32 weights."""
        if self.format.is_integer:
            values = self.codes.float() - (self.format.middle if self.zeros is None else self.zeros[:, self.groups])
        elif self.format.codes == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = torch.tensor(self.format.table, device=self.codes.device)[self.codes.int()]
        return values * self.scales.float()[:, self.groups]


@functools.lru_cache(64)  # a model may have 70,000 experts' matrices, and only a few shapes
def _in_order(group_size: int, columns: range) -> tuple[Tensor, Tensor]:
    groups = torch.arange(columns.start, columns.stop) // group_size
    return groups.unique(), groups - groups[0]


class Quantised(Computed):
    """The source of a quantised [out, in] matrix. Each subclass is a record."""

    format: WeightFormat
    group_size: int

    def shuffled_groups(self, columns: range) -> Tensor | None:
        """Like `group_of`, but returns None if each group is `group_size` neighbouring columns."""
        return None

    def group_of(self, columns: range) -> Tensor:
        """Returns each of these columns' group in the whole matrix, as int64."""
        used, groups = self._grouping(columns)
        return used[groups]

    def num_groups(self, columns: range) -> int:
        """Returns how many groups these columns are in."""
        return len(self._grouping(columns)[0])

    def _grouping(self, columns: range) -> tuple[Tensor, Tensor]:
        """Returns the groups that these columns are in, and each column's place among those."""
        shuffled = self.shuffled_groups(columns)
        return _in_order(self.group_size, columns) if shuffled is None else shuffled.unique(return_inverse=True)

    @abstractmethod
    def read_parts(self, rows: range, columns: range, groups: range, device: torch.device) -> Parts:
        """Reads the codes of `columns`, and the scales and zeros of `groups`. The result may be on the CPU anyway."""

    def groups(self, columns: range) -> Tensor:
        """Returns the `groups` of a block of these columns. A group that they cut keeps its scale on both sides."""
        return self._grouping(columns)[1]

    def block(self, rows: list[range], columns: range, device: torch.device = CPU) -> Block:
        used, groups = self._grouping(columns)
        span = range(int(used[0]), int(used[-1]) + 1)
        codes, scales, zeros = (
            None if pieces[0] is None else (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).to(device)
            for pieces in zip(*(self.read_parts(some, columns, span, device) for some in rows), strict=True)
        )
        assert codes is not None
        assert scales is not None
        if len(used) < len(span):
            used = (used - span.start).to(device)
            scales, zeros = scales[:, used], None if zeros is None else zeros[:, used]
        return Block(self.format, codes, scales, zeros, groups.to(device))

    def compute(self, rows: range, columns: range) -> Tensor:
        return self.block([rows], columns).dequantised()


def source_of(tensor: LazyTensor) -> Quantised | None:
    return tensor.source if isinstance(tensor.source, Quantised) else None


def read_block(tensor: LazyTensor, rows: range, columns: range, device: torch.device = CPU) -> Block:
    """Reads the codes behind a view of a quantised matrix's rows, such as one module of a fused matrix."""
    source = source_of(tensor)
    assert source
    assert tensor.strides == (source.shape[1], 1)
    first = tensor.offset // (tensor.itemsize * source.shape[1])
    stored = [range(first + run.start, first + run.stop) for run in tensor.stored_rows(rows)]
    return source.block(stored, columns, device)
