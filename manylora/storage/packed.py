"""Quantised matrices as checkpoints store them: codes packed into words, with scales and zeros beside them."""

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.model.weight_format import WeightFormat
from manylora.protocol.wire import record
from manylora.storage.quantised import Parts, Quantised
from manylora.storage.tensors import LazyTensor


def _covering(span: range, size: int) -> range:
    """Returns the units of `size` indices that hold any of `span`."""
    return range(span.start // size, (span.stop - 1) // size + 1)


def _indices(span: range) -> Tensor:
    return torch.arange(span.start, span.stop)


@record()
class PackedNumbers:
    """A matrix of unsigned numbers of 4 or 8 bits. Each stored word holds some neighbours along one axis."""

    words: LazyTensor  # with its axes in the matrix's order
    bits: int = 8
    axis: int = 1
    places: tuple[int, ...] = ()  # each neighbour's place in its word, from the lowest bits; () if they are in order
    add: int = 0  # to each stored number, modulo 2 ** bits

    def read(self, rows: range, columns: range) -> Tensor:
        """Returns uint8 [rows, columns]."""
        spans, per_word = [rows, columns], 8 * self.words.itemsize // self.bits
        wanted = spans[self.axis]
        spans[self.axis] = _covering(wanted, per_word)
        numbers = self.words.read(*spans).unsqueeze(2).contiguous().view(torch.uint8)
        if self.bits == 4:
            pairs = numbers.to(torch.int16)  # moving the high half into a byte of its own is faster than stacking
            numbers = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
        if self.places:
            numbers = torch.stack([numbers[:, :, place] for place in self.places], 2)
        numbers = numbers.movedim(2, self.axis + 1).flatten(self.axis, self.axis + 1)
        numbers = numbers.narrow(self.axis, wanted.start % per_word, len(wanted))
        return (numbers + self.add) & (1 << self.bits) - 1 if self.add else numbers


@record()
class ScaleGrid:
    """A scale for each group of each `height` rows. A stored byte is an exponent, and means 2 ** (byte - 127)."""

    values: LazyTensor
    height: int = 1
    divisor: float = 1

    def read(self, rows: range, groups: range) -> Tensor:
        stored = _covering(rows, self.height)
        values = self.values.read(stored, groups).float()
        if self.values.dtype == "uint8":
            values = torch.exp2(values - 127)
        if self.divisor != 1:
            values = values / self.divisor
        return values if self.height == 1 else values[_indices(rows) // self.height - stored.start]


@record()
class NestedScales:
    """Scales that are quantised themselves: code i means table[code] * factors[i // block_size] + offset."""

    table: LazyTensor
    factors: LazyTensor
    block_size: int
    offset: float

    def decode(self, codes: Tensor, span: range) -> Tensor:
        stored = _covering(span, self.block_size)
        factors = _finite(self.factors.read(stored), self.factors)[_indices(span) // self.block_size - stored.start]
        return _finite(self.table.read(), self.table)[codes.int()] * factors + self.offset


@record()
class FlatScales:
    """A scale for each block of the flattened matrix. A block may go on into the next row, and has whole groups."""

    values: LazyTensor
    groups_per_row: int
    groups_per_block: int
    nested: NestedScales | None

    def read(self, rows: range, groups: range) -> Tensor:
        blocks = (_indices(rows)[:, None] * self.groups_per_row + _indices(groups)) // self.groups_per_block
        span = range(int(blocks[0, 0]), int(blocks[-1, -1]) + 1)
        values = self.values.read(span)
        return (self.nested.decode(values, span) if self.nested else values)[blocks - span.start]


def _finite(values: Tensor, origin: LazyTensor) -> Tensor:
    if not values.isfinite().all():
        raise ManyLoraError(f"{origin.label} holds NaN or infinite scales; the checkpoint is damaged")
    return values


@record(kw_only=True)
class Packed(Quantised):
    """A checkpoint's quantised matrix. Its values are checked as they are read."""

    path: str
    shape: tuple[int, int]
    format: WeightFormat
    codes: PackedNumbers
    scales: ScaleGrid | FlatScales
    group_size: int
    zeros: PackedNumbers | None = None  # if the format has none, these must all be its middle
    group_index: LazyTensor | None = None  # each column's group, where those are shuffled

    def shuffled_groups(self, columns: range) -> Tensor | None:
        return self.group_index.read(columns).long() if self.group_index else None

    def read_parts(self, rows: range, columns: range, groups: range, device: torch.device) -> Parts:
        codes = self.codes.read(rows, columns)
        if self.format.codes == "fp8" and (codes & 0x7F).amax() == 0x7F:
            raise ManyLoraError(f"{self.codes.words.label} holds NaN; the checkpoint is damaged")
        scales = _finite(self.scales.read(rows, groups), self.scales.values).to(getattr(torch, self.format.scale_type))
        if not self.zeros:
            return codes, scales, None
        zeros = self.zeros.read(rows, groups)
        if not self.format.has_zeros and (zeros != self.format.middle).any():
            raise ManyLoraError(f"{self.zeros.words.label} holds other zeros than its symmetric quantisation calls for")
        return codes, scales, zeros if self.format.has_zeros else None
