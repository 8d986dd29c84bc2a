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

from manylora.adapters.experts import ExpertChanges, by_stack, is_expert
from manylora.adapters.values import Block, read_blocks, read_checked, read_experts, read_floats, read_offset
from manylora.formats.canonical import Bottleneck, Changes, Lora, Offset, Replacement, Rows, StackedLora, Term
from manylora.kernels.interface import ROW_ALIGNMENT, Cell
from manylora.model.layout import Layout
from manylora.model.spec import ACTIVATIONS, ModelSpec, Module, stacked_modules_of
from manylora.storage.tensors import Computed, LazyTensor, bands


class TableField(IntEnum):
    """A cell's three Tables.pointers and two Tables.extras. For a norm, OFFSET is the bias and WEIGHTS the gain."""

    A, B, GAIN, OFFSET, WEIGHTS = range(5)


@dataclass(frozen=True)
class PackedTensor:
    """A matrix's place in the slice's memory, and how to read its values. Experts' lie one below the other."""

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


class Dora(NamedTuple):
    """A module with DoRA. Its magnitudes are a row of its entry's gains."""

    module: Module
    entry: TableEntry
    row: int  # for an expert, its place among this rank's
    is_sharded: bool  # its inputs are, so that a row's norm is a sum over the TP ranks
    # Where the slice has only a part of a factor: each reads A, or the transposed B, as wide as this rank's W.
    read_factors: tuple[Callable[[], Tensor], ...] = ()

    @property
    def outputs(self) -> int:
        return self.entry.tensors[TableField.GAIN].shape[1]


def _blocks(terms: tuple[Term, ...], span: range, *, is_b: bool) -> list[Block]:
    """Returns these columns of each term's A, or of its transposed B."""
    if is_b:
        return [Block(term.b, span, None, is_transposed=True) for term in terms]
    return [Block(term.a, None, span, is_transposed=False) for term in terms]


def _read_factor(terms: tuple[Term, ...], dtype: torch.dtype, span: range, *, is_b: bool) -> Tensor:
    return read_blocks(_blocks(terms, span, is_b=is_b), dtype)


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
        self._modules = stacked_modules_of(layout.spec)
        self.vocab = layout.vocab_share(changes.vocab_size)
        self._axes = layout.axes | {"vocab": self.vocab}
        self.entries: dict[Cell, TableEntry] = {}
        self.tensors: list[PackedTensor] = []
        self.size = 0  # in bytes, of the block of memory that holds all the tensors
        self._shared_a: dict[tuple[object, ...], PackedTensor] = {}
        self.doras: list[Dora] = []
        for lora in changes.loras:
            if not is_expert(lora.module):
                self._add_lora(lora)
        for offset in changes.offsets:
            if not is_expert(offset.module):
                self._add_offset(offset)
        for module, own in by_stack(changes).items():
            self._add_expert_loras(module, own)
            self._add_expert_offsets(module, own.offsets)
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
    def total_bytes(self) -> int:
        row_bytes = self._layout.spec.hidden_size * self._dtype.itemsize
        partial_norms = sum(4 * dora.outputs for dora in self.doras if dora.is_sharded)
        return self.size + sum(len(span) for _, span in self.rows) * row_bytes + partial_norms

    def _span(self, rows: Rows) -> range:
        """Returns the indices of those saved rows whose tokens this rank holds."""
        if rows.tokens is None:
            return self.vocab
        return range(bisect_left(rows.tokens, self.vocab.start), bisect_left(rows.tokens, self.vocab.stop))

    def _spans(self, module: Module) -> list[range]:
        return [self._axes[axis] for axis in self._modules[module]]

    def _factor_spans(self, module: Module) -> list[range]:
        """Returns the outputs that this rank's B has, and the inputs that its A has."""
        layout = self._layout
        axes = self._axes | {"hidden": layout.hidden_share} if layout.cuts_both_factors(module) else self._axes
        return [axes[axis] for axis in layout.spec.axes_of(module)]

    def _add_dora(self, dora: Dora, read: Callable[..., Tensor]) -> None:
        """`read` takes a span and `is_b`, and gives those columns of A or of the transposed B."""
        if self._layout.cuts_both_factors(dora.entry.module):
            outputs, inputs = self._spans(dora.entry.module)
            dora = dora._replace(read_factors=(partial(read, inputs, is_b=False), partial(read, outputs, is_b=True)))
        self.doras.append(dora)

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
        read = partial(read_blocks, blocks, self._dtype)
        return self._tensor(shape, self._dtype, read, block=blocks[0] if len(blocks) == 1 else None)

    def _vector(self, size: int, read: Callable[[], Tensor]) -> PackedTensor:
        return self._tensor((1, size), torch.float32, read)

    def _add_lora(self, lora: Lora) -> None:
        if (entry := self._entry(lora.module)) is None:
            return
        is_embedding = lora.module[1] == "embedding"
        terms, dtype = lora.terms, self._dtype
        outputs, inputs = self._factor_spans(lora.module)[:: -1 if is_embedding else 1]
        entry.rank = sum(term.rank for term in terms)
        entry.scale = max((term.scale for term in terms), key=abs)
        a, b = _blocks(terms, inputs, is_b=False), _blocks(terms, outputs, is_b=True)
        if is_embedding:
            shape = (len(inputs), entry.rank)
            entry.tensors[TableField.A] = self._tensor(shape, dtype, lambda: read_blocks(a, dtype).T, unit=1)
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
            gains = self._spans(lora.module)[is_embedding]  # they scale all of this rank's W x
            entry.tensors[TableField.GAIN] = self._vector(len(gains), partial(read_floats, lora.magnitude, gains))
            is_sharded = self._layout.tp > 1 if is_embedding else self._layout.has_partial_sums(lora.module)
            self._add_dora(Dora(lora.module, entry, 0, is_sharded), partial(_read_factor, terms, dtype))

    def _expert_vectors(self, size: int, default: float, reads: dict[int, Callable[[], Tensor]]) -> PackedTensor:
        """Reserves room for a vector per expert on this rank. Those that `reads` lacks are filled with `default`."""
        experts, filler = self._layout.experts, partial(torch.full, (size,), default, dtype=torch.float32)
        return self._tensor(
            (len(experts), size), torch.float32, lambda: torch.stack([reads.get(each, filler)() for each in experts])
        )

    def _add_expert_loras(self, module: Module, own: ExpertChanges) -> None:
        """A stack has one rank and one scale. Zeros pad an expert's factors, and weights make up for its scale."""
        if not (own.stacks or own.loras) or (entry := self._entry(module)) is None:
            return
        experts, dtype, (outputs, inputs) = self._layout.experts, self._dtype, self._factor_spans(module)
        terms = {expert: lora.terms for expert, lora in own.loras.items()}
        scales = [stack.scale for stack in own.stacks] + [term.scale for each in terms.values() for term in each]
        entry.rank = rank = sum(stack.rank for stack in own.stacks) + own.highest_rank
        entry.scale = scale = max(scales, key=abs)

        def factor(which: TableField, span: range) -> PackedTensor:
            read = partial(read_experts, own, experts, dtype, span, is_b=which == TableField.B)
            return self._tensor((len(experts) * rank, len(span)), dtype, read)

        def weights(expert: int) -> Tensor:
            parts: list[StackedLora | Term] = [*own.stacks, *terms.get(expert, ())]
            rows = [each.scale / scale for each in parts for _ in range(each.rank)]
            return torch.FloatTensor(rows + [0] * (rank - len(rows)))

        key = (  # gate and up have one A if they were fused in training
            inputs,
            *((_identity(stack.a.first), stack.a.offsets) for stack in own.stacks),
            *((expert, _identity(term.a)) for expert, each in terms.items() for term in each),
        )
        if key not in self._shared_a:
            self._shared_a[key] = factor(TableField.A, inputs)
        entry.tensors |= {TableField.A: self._shared_a[key], TableField.B: factor(TableField.B, outputs)}
        if len(set(scales)) > 1:
            entry.tensors[TableField.WEIGHTS] = self._expert_vectors(rank, 0, {e: partial(weights, e) for e in experts})
        magnitudes: dict[int, Callable[[], Tensor]] = {}
        gains = self._spans(module)[0]
        for expert, lora in sorted(own.loras.items()):
            if lora.magnitude and expert in experts:
                magnitudes[expert] = partial(read_floats, lora.magnitude, gains)
                dora = Dora(lora.module, entry, expert - experts.start, self._layout.has_partial_sums(module))
                self._add_dora(dora, partial(read_experts, own, range(expert, expert + 1), dtype))
        if magnitudes:
            entry.tensors[TableField.GAIN] = self._expert_vectors(len(gains), 1, magnitudes)

    def _add_expert_offsets(self, module: Module, offsets: dict[int, Offset]) -> None:
        if offsets and self._layout.adds_bias(module) and (entry := self._entry(module)):
            span = self._spans(module)[0]
            entry.tensors[TableField.OFFSET] = self._expert_vectors(
                len(span), 0, {expert: partial(read_offset, offset, span) for expert, offset in offsets.items()}
            )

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
            TableField.OFFSET: self._vector(width, lambda: read_floats(own.up_bias) * own.scale),
            TableField.WEIGHTS: self._vector(rank + 1, lambda: torch.cat([read_floats(own.down_bias), kind])),
        }

    def _add_offset(self, offset: Offset) -> None:
        if self._layout.adds_bias(offset.module) and (entry := self._entry(offset.module)):
            span = self._spans(offset.module)[0]
            entry.tensors[TableField.OFFSET] = self._vector(len(span), partial(read_offset, offset, span))

    def _add_replacement(self, replacement: Replacement) -> None:
        (layer, name, kind), values = replacement.key, replacement.values
        if entry := self._entry((layer, name)):
            which = TableField.WEIGHTS if kind == "weight" else TableField.OFFSET
            shift = self._layout.spec.gain_offset_of(name) if kind == "weight" else 0
            entry.tensors[which] = self._vector(values.shape[0], lambda: read_floats(values) + shift)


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
