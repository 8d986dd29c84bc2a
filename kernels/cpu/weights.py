"""Weights in the C library's panels, as weights.h and codes.h lay them out."""

import functools
import weakref
from collections.abc import Callable
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import FloatWeight, QuantisedWeight, Weight
from manylora.kernels.runs import RUN, runs_of
from manylora.model.weight_format import Codes, WeightFormat
from manylora.storage.quantised import Block

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}
_QUAD = 4

Argument = Tensor | int | float | None
Call = Callable[..., None]  # CpuKernels.call


def words_of(arguments: tuple[Argument, ...]) -> list[int | float]:
    return [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments]


class PackedFloats(FloatWeight):
    def __init__(self, call: Call, dtype: torch.dtype, data: Tensor, rows: int, columns: int) -> None:
        self.shape, self.tensors = (rows, columns), [data]
        self.fields = (data, TYPES[dtype], rows, columns, None)
        self._call, self._dtype = call, dtype

    def write(self, first_row: int, rows: Tensor) -> None:
        assert first_row + len(rows) <= self.shape[0]
        assert rows.shape[1] == self.shape[1]
        self._call("pack", *self.fields, rows.to(self._dtype).contiguous(), first_row, len(rows))


@functools.lru_cache(16)  # most weights of a model have the same groups, and can share these
def _places(groups: bytes) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the `columns`, `groups` and `runs` of a coding, for the int32 groups of its columns."""
    columns, run_groups = runs_of(np.frombuffer(groups, np.int32))
    quads = columns.reshape(len(columns), -1, _QUAD)
    is_used = quads[:, :, 0] >= 0
    counts = is_used.sum(1)
    parts = (quads[is_used].ravel(), run_groups.repeat(counts), np.append(0, counts.cumsum()))
    first, second, third = (torch.tensor(part, dtype=torch.int32) for part in parts)
    return first, second, third


class Coding:
    """The struct of that name, with the tensors that it points to."""

    def __init__(self, format: WeightFormat, groups: Tensor, panel: int) -> None:
        self.format, self.depth, self.num_groups = format, len(groups), int(groups.max()) + 1
        columns, _, runs = places = _places(groups.int().numpy().tobytes())
        self.num_runs = len(runs) - 1
        self._tensors = (*places, torch.tensor(format.table, dtype=torch.float32))
        scale_type = getattr(torch, format.scale_type)
        scales_at = panel * len(columns) * format.bits // 8
        zeros_at = scales_at + panel * self.num_groups * scale_type.itemsize
        end = scales_at + panel * self.num_groups * format.group_bytes
        self._panel, self._panel_bytes = panel, end + -end % (2 * panel)  # keeps the vectors of codes aligned
        self._scale_bytes = end - scales_at
        kinds = (get_args(Codes).index(format.codes), TYPES[scale_type], format.has_zeros)
        is_in_order = torch.equal(columns, torch.arange(self.depth, dtype=torch.int32))
        sizes = (self._panel_bytes, scales_at, zeros_at, len(columns) // _QUAD, self.num_runs, is_in_order)
        self.struct = torch.tensor([*kinds, *sizes, *(each.data_ptr() for each in self._tensors)], dtype=torch.int64)

    def size(self, rows: int) -> int:
        """Returns a weight's bytes. The integer kernels may read a whole run past the last code."""
        return -(-rows // self._panel) * self._panel_bytes + max(0, RUN * self._panel - self._scale_bytes)


class PackedCodes(QuantisedWeight):
    def __init__(
        self,
        call: Call,
        dtype: torch.dtype,
        data: Tensor,
        rows: int,
        coding: Coding,
        rounds_inputs: bool,
    ) -> None:
        self.shape, self.tensors = (rows, coding.depth), [data]
        self.fields = (data, TYPES[dtype], rows, coding.depth, coding.struct)
        self.coding, self.rounds_inputs = coding, rounds_inputs and coding.format.is_integer
        self._call = call

    def write(self, first_row: int, rows: Block) -> None:
        coding, count = self.coding, len(rows.codes)
        assert first_row + count <= self.shape[0]
        assert (rows.format, rows.scales.dtype) == (coding.format, getattr(torch, coding.format.scale_type))
        assert (rows.codes.shape, rows.scales.shape) == ((count, coding.depth), (count, coding.num_groups))
        assert (rows.codes.dtype, rows.zeros is not None) == (torch.uint8, coding.format.has_zeros)
        parts = [None if each is None else each.contiguous() for each in (rows.codes, rows.zeros, rows.scales)]
        sizes = (first_row, count, coding.depth, coding.num_groups)
        self._call("pack_codes", coding.struct, *self.tensors, *parts, *sizes)


def fields_of(weight: Weight) -> tuple[Argument, ...]:
    assert isinstance(weight, PackedFloats | PackedCodes)
    return weight.fields


_TABLES = weakref.WeakKeyDictionary[Weight, Tensor]()  # by the first expert's weight


def table_of(experts: tuple[Weight, ...]) -> Tensor:
    """Returns the experts' weights as an array of the struct `weight`."""
    if experts[0] not in _TABLES:
        _TABLES[experts[0]] = torch.tensor([words_of(fields_of(weight)) for weight in experts], dtype=torch.int64)
    return _TABLES[experts[0]]
