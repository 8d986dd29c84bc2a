"""Where each part of an adapter goes on one rank: its own layers, cut by the same axes as the base.

This reads no values, so the controller uses it too, to know an adapter's size.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Bottleneck, Changes, Lora, Offset, Replacement, Rows
from manylora.kernels.interface import ROW_ALIGNMENT, Cell
from manylora.model.layout import Layout
from manylora.model.spec import ACTIVATIONS, Module, modules_of
from manylora.storage.tensors import LazyTensor


class Field(IntEnum):
    """The three pointers, and then the two extras. For a norm those are its bias and its gain."""

    A, B, GAIN, OFFSET, WEIGHTS = range(5)


@dataclass(frozen=True)
class Piece:
    start: int  # in bytes
    shape: tuple[int, int]
    stride: int
    dtype: torch.dtype
    read: Callable[[], Tensor]

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.start :].view(self.dtype).as_strided(self.shape, (self.stride, 1))


@dataclass
class Entry:
    """One cell of the adapter's column."""

    module: Module
    rank: int = 0
    scale: float = 0
    pieces: dict[Field, Piece] = field(default_factory=dict)


def checked(tensor: LazyTensor, dtype: torch.dtype, rows: range | None = None, columns: range | None = None) -> Tensor:
    values = tensor.read(rows, columns)
    if not all(abs(extreme.item()) <= torch.finfo(dtype).max for extreme in values.aminmax()):
        fault = f"values too large for {dtype}" if values.isfinite().all() else "NaN or infinite values"
        raise ManyLoraError(f"{tensor.label} holds {fault}; did its training diverge?")
    return values


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class SlicePlan:
    def __init__(self, changes: Changes, layout: Layout, dtype: torch.dtype) -> None:
        self._layout, self._dtype, self._modules = layout, dtype, modules_of(layout.spec)
        self.vocab = layout.vocab_share(changes.vocab_size)
        self._axes = layout.axes | {"vocab": self.vocab}
        self.entries: dict[Cell, Entry] = {}
        self.pieces: list[Piece] = []
        self.size = 0  # of the one block of memory that the pieces share
        self._shared_a: dict[tuple[object, ...], Piece] = {}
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
    def total_bytes(self) -> int:
        return (
            self.size + sum(len(span) for _, span in self.rows) * self._layout.spec.hidden_size * self._dtype.itemsize
        )

    def _span(self, rows: Rows) -> range:
        """Those of its rows whose tokens this rank has."""
        if rows.tokens is None:
            return self.vocab
        return range(bisect_left(rows.tokens, self.vocab.start), bisect_left(rows.tokens, self.vocab.stop))

    def _entry(self, module: Module) -> Entry | None:
        cell = self._layout.cell(module)
        return None if cell is None else self.entries.setdefault(cell, Entry(module))

    def _piece(
        self, shape: tuple[int, int], dtype: torch.dtype, read: Callable[[], Tensor], unit: int = ROW_ALIGNMENT
    ) -> Piece:
        self.pieces.append(Piece(self.size, shape, shape[1] + -shape[1] % unit, dtype, read))
        self.size += shape[0] * self.pieces[-1].stride * dtype.itemsize
        self.size += -self.size % 32
        return self.pieces[-1]

    def _vector(self, size: int, read: Callable[[], Tensor]) -> Piece:
        return self._piece((1, size), torch.float32, read)

    def _add_lora(self, lora: Lora) -> None:
        if (entry := self._entry(lora.module)) is None:
            return
        is_embedding, terms, dtype = lora.module[1] == "embedding", lora.terms, self._dtype
        outputs, inputs = (self._axes[axis] for axis in self._modules[lora.module][:: -1 if is_embedding else 1])
        entry.rank, entry.scale = sum(term.rank for term in terms), max((term.scale for term in terms), key=abs)

        def read_a() -> Tensor:
            return _joined([checked(term.a, dtype, None, inputs) for term in terms])

        def read_b() -> Tensor:
            return _joined([checked(term.b, dtype, outputs).T for term in terms])

        if is_embedding:
            entry.pieces[Field.A] = self._piece((len(inputs), entry.rank), dtype, lambda: read_a().T, unit=1)
        else:  # the parts of a module that was fused in training have one A
            key = (inputs, *((term.a.source.path, term.a.name, term.a.offset, term.a.shape) for term in terms))
            if key not in self._shared_a:
                self._shared_a[key] = self._piece((entry.rank, len(inputs)), dtype, read_a)
            entry.pieces[Field.A] = self._shared_a[key]
        entry.pieces[Field.B] = self._piece((entry.rank, len(outputs)), dtype, read_b)
        if any(term.scale != entry.scale for term in terms):
            weights = [term.scale / entry.scale for term in terms for _ in range(term.rank)]
            entry.pieces[Field.WEIGHTS] = self._vector(entry.rank, partial(torch.tensor, weights, dtype=torch.float32))
        if lora.magnitude:  # until the commit divides it by the norms
            entry.pieces[Field.GAIN] = self._vector(
                len(outputs), partial(checked, lora.magnitude, torch.float32, outputs)
            )

    def _add_bottleneck(self, own: Bottleneck) -> None:
        if (entry := self._entry(own.module)) is None:
            return
        (rank, width), dtype = own.down.shape, self._dtype
        kind = torch.tensor([ACTIVATIONS.index(own.activation)])
        entry.rank, entry.scale = rank, own.scale
        entry.pieces = {
            Field.A: self._piece((rank, width), dtype, lambda: checked(own.down, dtype)),
            Field.B: self._piece((rank, width), dtype, lambda: checked(own.up, dtype).T),
            Field.OFFSET: self._vector(width, lambda: checked(own.up_bias, torch.float32).float() * own.scale),
            Field.WEIGHTS: self._vector(rank + 1, lambda: torch.cat([checked(own.down_bias, torch.float32), kind])),
        }

    def _add_offset(self, offset: Offset) -> None:
        axis = self._modules[offset.module][0]
        if self._layout.adds_bias(axis) and (entry := self._entry(offset.module)):
            span = self._axes[axis]

            def read() -> Tensor:
                return torch.stack([checked(t, torch.float32, span).float() * scale for t, scale in offset.terms]).sum(
                    0
                )

            entry.pieces[Field.OFFSET] = self._vector(len(span), read)

    def _add_replacement(self, replacement: Replacement) -> None:
        (layer, name, kind), values = replacement.key, replacement.values
        if entry := self._entry((layer, name)):
            which, shift = (Field.WEIGHTS, self._layout.spec.gain_offset) if kind == "weight" else (Field.OFFSET, 0)
            entry.pieces[which] = self._vector(values.shape[0], lambda: checked(values, torch.float32).float() + shift)


def largest_slice(changes: Changes, layouts: Iterable[Layout], dtype: torch.dtype) -> int:
    """In bytes. An adapter counts as that large on every rank."""
    return max(SlicePlan(changes, layout, dtype).total_bytes for layout in layouts)
