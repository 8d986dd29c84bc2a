"""A rank's slice of an adapter: its own layers, cut by the same axes as the base, in one block of memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Lora
from manylora.formats.tensors import LazyTensor
from manylora.kernels.interface import ROW_ALIGNMENT, Kernels
from manylora.layout import Layout
from manylora.spec import MODULE_AXES


@dataclass(frozen=True)
class Cell:
    """Where one module's factors lie in the slice, in bytes."""

    layer: int  # global
    module: str
    rank: int
    scale: float
    a_offset: int
    b_offset: int
    end: int


@dataclass(frozen=True)
class AdapterSlice:
    memory: Tensor
    cells: list[Cell]


def _place(loras: Sequence[Lora], layout: Layout, dtype: torch.dtype) -> list[tuple[Lora, Cell]]:
    row_bytes = {axis: (len(span) + -len(span) % ROW_ALIGNMENT) * dtype.itemsize for axis, span in layout.axes.items()}
    placed, end = [], 0
    for lora in loras:
        if lora.layer in layout.layers:
            out_axis, in_axis = MODULE_AXES[lora.module]
            a_offset, b_offset = end, end + lora.rank * row_bytes[in_axis]
            end = b_offset + lora.rank * row_bytes[out_axis]
            placed.append((lora, Cell(lora.layer, lora.module, lora.rank, lora.scale, a_offset, b_offset, end)))
    return placed


def slice_bytes(loras: Sequence[Lora], layout: Layout, dtype: torch.dtype) -> int:
    return max((cell.end for _, cell in _place(loras, layout, dtype)), default=0)


def read_slice(loras: Sequence[Lora], layout: Layout, kernels: Kernels) -> AdapterSlice:
    placed = _place(loras, layout, kernels.dtype)
    memory = kernels.allocate(placed[-1][1].end if placed else 0)
    for lora, cell in placed:
        outputs, inputs = (layout.axes[axis] for axis in MODULE_AXES[lora.module])
        ranks = range(lora.rank)
        _fill(memory[cell.a_offset : cell.b_offset].view(kernels.dtype), lora.a.read(ranks, inputs), lora.a)
        _fill(memory[cell.b_offset : cell.end].view(kernels.dtype), lora.b.read(outputs, ranks).T, lora.b)
    return AdapterSlice(memory, [cell for _, cell in placed])


def _fill(target: Tensor, values: Tensor, source: LazyTensor) -> None:
    if not values.float().abs().max() <= torch.finfo(target.dtype).max:
        fault = f"values too large for {target.dtype}" if values.isfinite().all() else "NaN or infinite values"
        raise ManyLoraError(f"{source.path}: {show(source.name)} holds {fault}; did its training diverge?")
    target.view(len(values), -1)[:, : values.shape[1]] = values
