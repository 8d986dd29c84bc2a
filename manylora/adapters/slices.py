"""How one rank's slice of an adapter is packed into a block of memory.

A slice has the rank's layers only, sharded along the same axes as the base. Packing reads no values, so it also gives
an adapter's size before the adapter is loaded.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Bottleneck, Changes, Lora, Offset, Replacement, Rows
from manylora.kernels.interface import ROW_ALIGNMENT, Cell
from manylora.model.layout import Layout
from manylora.model.spec import ACTIVATIONS, ModelSpec, Module, modules_of
from manylora.storage.tensors import Computed, LazyTensor, bands


class TableField(IntEnum):
    """A cell's three Tables.pointers and two Tables.extras. For a norm, OFFSET is the bias and WEIGHTS the gain."""

    A, B, GAIN, OFFSET, WEIGHTS = range(5)


class Block(NamedTuple):
    """Rows and columns of a stored matrix."""

    tensor: LazyTensor
    rows: range | None
    columns: range | None
    is_transposed: bool


@dataclass(frozen=True)
class PackedTensor:
    """A matrix's place in the slice's memory, and how to read its values."""

    start: int  # in bytes
    shape: tuple[int, int]
    stride: int
    dtype: torch.dtype
    read: Callable[[], Tensor]
    block: Block | None = None  # where `read` gives just this, it can be read together with others like it

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.start :].view(self.dtype).as_strided(self.shape, (self.stride, 1))


@dataclass
class TableEntry:
    """What the pointer tables hold for one module of one adapter."""

    module: Module
    rank: int = 0
    scale: float = 0
    tensors: dict[TableField, PackedTensor] = field(default_factory=dict)


def is_finite_in(dtype: torch.dtype, values: Tensor) -> bool:
    return all(abs(extreme.item()) <= torch.finfo(dtype).max for extreme in values.aminmax())


def read_checked(tensor: LazyTensor, dtype: torch.dtype, *spans: range | None) -> Tensor:
    """Reads these rows and columns of a tensor, and refuses values that are not finite in `dtype`."""
    values = tensor.read(*spans)
    if not is_finite_in(dtype, values):
        fault = f"values too large for {dtype}" if values.isfinite().all() else "NaN or infinite values"
        raise ManyLoraError(f"{tensor.label} holds {fault}; did its training diverge?")
    return values


def _read_floats(tensor: LazyTensor, span: range | None = None) -> Tensor:
    return read_checked(tensor, torch.float32, span).float()


def _read_blocks(blocks: list[Block], dtype: torch.dtype) -> Tensor:
    parts = [read_checked(block.tensor, dtype, block.rows, block.columns) for block in blocks]
    return torch.cat([part.T if block.is_transposed else part for block, part in zip(blocks, parts, strict=True)])


def _identity(tensor: LazyTensor) -> object:
    """Returns a key that only equal tensors share. A computed tensor has no offset in a file to tell it by."""
    if isinstance(tensor.source, Computed):
        return tensor
    return tensor.source.path, tensor.name, tensor.offset, tensor.shape


class SlicePacking:
    """The table entries and packed tensors of one rank's slice, and its `rows` of the embedding and the head."""

    def __init__(self, changes: Changes, layout: Layout, dtype: torch.dtype) -> None:
        self._layout = layout
        self._dtype = dtype
        self._modules = modules_of(layout.spec)
        self.vocab = layout.vocab_share(changes.vocab_size)
        self._axes = layout.axes | {"vocab": self.vocab}
        self.entries: dict[Cell, TableEntry] = {}
        self.tensors: list[PackedTensor] = []
        self.size = 0  # in bytes, of the block of memory that holds all the tensors
        self._shared_a: dict[tuple[object, ...], PackedTensor] = {}
        for lora in changes.loras:
            self._add_lora(lora)
        for offset in changes.offsets:
            self._add_offset(offset)
        for replacement in changes.replacements:
            self._add_replacement(replacement)
        for bottleneck in changes.bottlenecks:
            self._add_bottleneck(bottleneck)
        self.rows = [
            (rows, span) for rows in changes.rows if layout.cell((None, rows.module)) and (span := self._span(rows))
        ]

    @property
    def rank(self) -> int:
        """The highest rank of any module."""
        return max((entry.rank for entry in self.entries.values()), default=0)

    @property
    def sharded_doras(self) -> list[TableEntry]:
        """The modules with DoRA whose inputs are sharded, so that a row's norm is a sum over the TP ranks."""
        doras = (entry for entry in self.entries.values() if self._layout.tp > 1 and TableField.GAIN in entry.tensors)
        return [each for each in doras if each.module[1] == "embedding" or self._modules[each.module][1] != "hidden"]

    @property
    def total_bytes(self) -> int:
        row_bytes = self._layout.spec.hidden_size * self._dtype.itemsize
        partial_norms = sum(4 * entry.tensors[TableField.GAIN].shape[1] for entry in self.sharded_doras)
        return self.size + sum(len(span) for _, span in self.rows) * row_bytes + partial_norms

    def _span(self, rows: Rows) -> range:
        """Returns the indices of those saved rows whose tokens this rank holds."""
        if rows.tokens is None:
            return self.vocab
        return range(bisect_left(rows.tokens, self.vocab.start), bisect_left(rows.tokens, self.vocab.stop))

    def _entry(self, module: Module) -> TableEntry | None:
        cell = self._layout.cell(module)
        return None if cell is None else self.entries.setdefault(cell, TableEntry(module))

    def _tensor(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        read: Callable[[], Tensor],
        unit: int = ROW_ALIGNMENT,
        block: Block | None = None,
    ) -> PackedTensor:
        """Reserves room for a matrix whose rows are padded to a multiple of `unit` elements."""
        self.tensors.append(PackedTensor(self.size, shape, shape[1] + -shape[1] % unit, dtype, read, block))
        self.size += shape[0] * self.tensors[-1].stride * dtype.itemsize
        self.size += -self.size % 32
        return self.tensors[-1]

    def _factor(self, shape: tuple[int, int], blocks: list[Block]) -> PackedTensor:
        """Reserves room for these blocks, one below the other."""
        read = partial(_read_blocks, blocks, self._dtype)
        return self._tensor(shape, self._dtype, read, block=blocks[0] if len(blocks) == 1 else None)

    def _vector(self, size: int, read: Callable[[], Tensor]) -> PackedTensor:
        return self._tensor((1, size), torch.float32, read)

    def _add_lora(self, lora: Lora) -> None:
        if (entry := self._entry(lora.module)) is None:
            return
        is_embedding = lora.module[1] == "embedding"
        terms, dtype = lora.terms, self._dtype
        outputs, inputs = (self._axes[axis] for axis in self._modules[lora.module][:: -1 if is_embedding else 1])
        entry.rank = sum(term.rank for term in terms)
        entry.scale = max((term.scale for term in terms), key=abs)
        a = [Block(term.a, None, inputs, is_transposed=False) for term in terms]
        b = [Block(term.b, outputs, None, is_transposed=True) for term in terms]
        if is_embedding:
            shape = (len(inputs), entry.rank)
            entry.tensors[TableField.A] = self._tensor(shape, dtype, lambda: _read_blocks(a, dtype).T, unit=1)
        else:  # the parts of a module that was fused in training have one A
            key = (inputs, *(_identity(term.a) for term in terms))
            if key not in self._shared_a:
                self._shared_a[key] = self._factor((entry.rank, len(inputs)), a)
            entry.tensors[TableField.A] = self._shared_a[key]
        entry.tensors[TableField.B] = self._factor((entry.rank, len(outputs)), b)
        if any(term.scale != entry.scale for term in terms):
            weights = [term.scale / entry.scale for term in terms for _ in range(term.rank)]
            entry.tensors[TableField.WEIGHTS] = self._vector(entry.rank, lambda: torch.FloatTensor(weights))
        if lora.magnitude:  # DoRA; AdapterSlice.finish divides the magnitude by the row norms
            entry.tensors[TableField.GAIN] = self._vector(len(outputs), partial(_read_floats, lora.magnitude, outputs))

    def _add_bottleneck(self, own: Bottleneck) -> None:
        if (entry := self._entry(own.module)) is None:
            return
        rank, width = own.down.shape
        dtype = self._dtype
        kind = torch.tensor([ACTIVATIONS.index(own.activation)])
        entry.rank, entry.scale = rank, own.scale
        entry.tensors = {
            TableField.A: self._tensor((rank, width), dtype, lambda: read_checked(own.down, dtype)),
            TableField.B: self._tensor((rank, width), dtype, lambda: read_checked(own.up, dtype).T),
            TableField.OFFSET: self._vector(width, lambda: _read_floats(own.up_bias) * own.scale),
            TableField.WEIGHTS: self._vector(rank + 1, lambda: torch.cat([_read_floats(own.down_bias), kind])),
        }

    def _add_offset(self, offset: Offset) -> None:
        axis = self._modules[offset.module][0]
        if self._layout.adds_bias(offset.module) and (entry := self._entry(offset.module)):
            span = self._axes[axis]

            def read() -> Tensor:
                return torch.stack([_read_floats(values, span) * scale for values, scale in offset.terms]).sum(0)

            entry.tensors[TableField.OFFSET] = self._vector(len(span), read)

    def _add_replacement(self, replacement: Replacement) -> None:
        (layer, name, kind), values = replacement.key, replacement.values
        if entry := self._entry((layer, name)):
            which = TableField.WEIGHTS if kind == "weight" else TableField.OFFSET
            shift = self._layout.spec.gain_offset_of(name) if kind == "weight" else 0
            entry.tensors[which] = self._vector(values.shape[0], lambda: _read_floats(values) + shift)


def check_values(changes: Changes, spec: ModelSpec, dtype: str) -> None:
    """Reads all that the ranks would, and raises the error that they would for a value that is not finite."""
    packing = SlicePacking(changes, Layout(spec, tp=1, pp=1, rank=0), getattr(torch, dtype))
    for tensor in packing.tensors:
        tensor.read()
    for rows, span in packing.rows:
        for band in bands(span, spec.hidden_size):
            read_checked(rows.values, getattr(torch, dtype), band)


class SliceSize(NamedTuple):
    bytes: int
    rank: int


def largest_slice(changes: Changes, layouts: Iterable[Layout], dtype: torch.dtype) -> SliceSize:
    """Returns the most bytes and the highest rank in any slice. The adapter is charged for those on every rank."""
    packings = (SlicePacking(changes, layout, dtype) for layout in layouts)
    return SliceSize(*map(max, zip(*((each.total_bytes, each.rank) for each in packings), strict=True)))
