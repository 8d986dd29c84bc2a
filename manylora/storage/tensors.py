"""Tensors that stay in their files until a rank reads its own slice."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from manylora.errors import ManyLoraError, show
from manylora.protocol.wire import record
from manylora.storage.identity import File

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_BAND_ELEMENTS = 1 << 22
NOISE_PERIOD = 1_000_003  # a prime, so that the rows of a matrix differ
_PAGE_BYTES = 4096  # a smaller gap between two rows costs the disk nothing, so it is read too


@record()
class Memory:
    """Bytes that no file holds in a form that ranks could read. They are sent in the command stream."""

    path: str  # the file that the bytes were made from, for error messages
    data: bytes

    def read_into(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        for target, offset in reads:
            target[:] = memoryview(self.data)[offset : offset + len(target)]


@record()
class Noise:
    """An endless source of normally distributed numbers. One stretch repeats, and is the same in every process."""

    path: str  # what the numbers stand in for, for error messages
    dtype: str
    mean: float
    deviation: float

    def read_into(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        stretch = _stretch(self)
        for target, offset in reads:
            while target:
                part = stretch[offset % len(stretch) :][: len(target)]
                target[: len(part)] = part
                target, offset = target[len(part) :], 0


@functools.lru_cache(8)
def _stretch(noise: Noise) -> memoryview:
    values = torch.randn(NOISE_PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return raw_bytes((values * noise.deviation + noise.mean).to(getattr(torch, noise.dtype)))


@record()
class Joined:
    """The bytes of a vector or a matrix that is stored in parts, one after another along an axis."""

    path: str
    axis: int
    parts: tuple["LazyTensor", ...]

    def read_into(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        widths = [math.prod(part.shape[1:]) for part in self.parts]
        _read_block(reads, sum(widths) if self.axis else widths[0], self.parts[0].itemsize, self._block)

    def _block(self, *spans: range) -> Tensor:
        blocks, first, wanted = [], 0, spans[self.axis]
        for part in self.parts:
            if own := range(max(wanted.start - first, 0), min(wanted.stop - first, part.shape[self.axis])):
                blocks.append(part.read(spans[0], own) if self.axis else part.read(own, spans[1]))
            first += part.shape[self.axis]
        return torch.cat(blocks, self.axis)


@record()
class Unpaired:
    """The bytes, in our order, of a matrix stored in Meta's, where two rows that rotate together are neighbours."""

    path: str
    stored: "LazyTensor"
    head_size: int

    def read_into(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        _read_block(reads, self.stored.shape[1], self.stored.itemsize, self._block)

    def _block(self, rows: range, columns: range) -> Tensor:
        before = rows.start % self.head_size
        heads = self.stored.read(range(rows.start - before, rows.stop + -rows.stop % self.head_size), columns)
        ours = torch.unflatten(heads, 0, (-1, self.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return ours[before:][: len(rows)]


class Computed(ABC):
    """The bytes of a float32 matrix whose values are worked out as they are read."""

    path: str
    shape: tuple[int, int]

    @abstractmethod
    def compute(self, rows: range, columns: range) -> Tensor: ...

    def read_into(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        _read_block(reads, self.shape[1], 4, self.compute)

    def view(self, name: str) -> "LazyTensor":
        return LazyTensor.at(name, self, "float32", 0, self.shape)


def _read_block(
    reads: Iterable[tuple[memoryview, int]], width: int, itemsize: int, read: Callable[[range, range], Tensor]
) -> None:
    """Fills byte ranges of a row-major matrix by reading the one block of rows and columns that covers them all."""
    row_bytes = width * itemsize
    places = [(target, *divmod(offset, row_bytes)) for target, offset in reads]
    top, left = min(row for _, row, _ in places), min(column for _, _, column in places)
    bottom = max(row + math.ceil((column + len(target)) / row_bytes) for target, row, column in places)
    if (right := max(column + len(target) for target, _, column in places)) > row_bytes:
        left, right = 0, row_bytes
    data = raw_bytes(read(range(top, bottom), range(left // itemsize, right // itemsize)))
    for target, row, column in places:
        start = (row - top) * (right - left) + column - left
        target[:] = data[start : start + len(target)]


@functools.lru_cache(256)
def _row_major(*shape: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns a shape and its strides. Most of a file's tensors share a few."""
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


Bytes = File | Memory | Noise | Joined | Unpaired | Computed


@record()
class LazyTensor:
    """A strided view of stored bytes. Transposing, picking an expert and unfusing change only the view."""

    name: str
    source: Bytes
    dtype: str
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    runs: tuple[int, int] | None = None  # (length, period): the rows come in runs that start `period` rows apart

    @classmethod
    def holding(cls, name: str, origin: str, values: Tensor) -> "LazyTensor":
        return cls.at(name, Memory(origin, bytes(raw_bytes(values))), dtype_name(values.dtype), 0, values.shape)

    @classmethod
    def at(cls, name: str, source: Bytes, dtype: str, offset: int, shape: Sequence[int]) -> "LazyTensor":
        """Returns a view of a contiguous row-major tensor that starts at byte `offset`."""
        return cls(name, source, dtype, offset, *_row_major(*shape))

    @classmethod
    def joining(cls, parts: Sequence["LazyTensor"], axis: int) -> "LazyTensor":
        first = parts[0]
        if len(parts) == 1:
            return first
        for part in parts:
            across = [(each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in (first, part)]
            if not axis < len(part.shape) <= 2 or part.dtype not in FLOAT_TYPES or across[0] != across[1]:
                raise ManyLoraError(
                    f"{part.label} is {part.dtype} {list(part.shape)}, and its first shard {first.dtype} "
                    f"{list(first.shape)}; expected floating-point shards that join along axis {axis}"
                )
        shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
        return cls.at(first.name, Joined(first.source.path, axis, tuple(parts)), first.dtype, 0, shape)

    def unpaired(self, head_size: int) -> "LazyTensor":
        """Reorders the rows of q or k, or of their LoRA's B, from Meta's rotary order to ours."""
        return self.at(self.name, Unpaired(self.source.path, self, head_size), self.dtype, 0, self.shape)

    def with_values(self, values: Tensor) -> "LazyTensor":
        return self.holding(self.name, self.source.path, values)

    @property
    def label(self) -> str:
        return f"{self.source.path}: {show(self.name)}"

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)

    def require(self, shape: tuple[int, ...], by: str) -> "LazyTensor":
        """Returns self if it is floating-point and has `shape`. `by` ends the error, with {} for the shape."""
        if self.dtype not in FLOAT_TYPES:
            raise ManyLoraError(f"{self.label} has type {self.dtype}; expected float32, float16 or bfloat16")
        if self.shape != shape:
            raise ManyLoraError(f"{self.label} has shape {list(self.shape)}, but {by.format(list(shape))}")
        return self

    def transposed(self) -> "LazyTensor":
        assert self.runs is None
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def item(self, index: int) -> "LazyTensor":
        return replace(self.rows(index, 1), shape=self.shape[1:], strides=self.strides[1:])

    def rows(self, first: int, count: int, *, every: int = 1) -> "LazyTensor":
        assert self.runs is None
        offset = self.offset + first * self.strides[0] * self.itemsize
        strides = (self.strides[0] * every, *self.strides[1:])
        return replace(self, offset=offset, shape=(count, *self.shape[1:]), strides=strides)

    def unfuse(self, sizes: list[int], groups: int) -> list["LazyTensor"]:
        """Cuts the rows into parts of `sizes`. They lie in `groups` groups, each with a share of every part."""
        parts = [self.rows(sum(sizes[:index]) // groups, size) for index, size in enumerate(sizes)]
        if groups == 1 or len(sizes) == 1:
            return parts
        return [replace(part, runs=(part.shape[0] // groups, sum(sizes) // groups)) for part in parts]

    def stored_rows(self, rows: range) -> list[range]:
        """Returns the stored rows, counted from this view's first, that hold these rows of the view."""
        if not self.runs:
            return [rows]
        length, period = self.runs
        return [
            range(run * period, run * period + length)[max(rows.start - run * length, 0) : rows.stop - run * length]
            for run in range(rows.start // length, (rows.stop - 1) // length + 1)
        ]

    def read(self, rows: range | None = None, columns: range | None = None) -> Tensor:
        """Reads rows and columns of a vector or a matrix. None means the whole axis."""
        return self.read_at([self.offset], rows, columns)[0]

    def read_at(self, offsets: list[int], rows: range | None, columns: range | None) -> Tensor:
        """Like `read`, for several tensors that differ from this one only in their offsets. Returns them stacked."""
        rows = range(self.shape[0]) if rows is None else rows
        if self.runs and rows:
            plain = replace(self, runs=None)
            return torch.cat([plain.read_at(offsets, run, columns) for run in self.stored_rows(rows)], 1)
        if len(self.shape) == 1:
            return self._read(offsets, (rows, self.strides[0]), (range(1), 1))[:, :, 0]
        axes = (rows, self.strides[0]), (range(self.shape[1]) if columns is None else columns, self.strides[1])
        return self._read(offsets, *axes) if self.strides[0] >= self.strides[1] else self._read(offsets, *axes[::-1]).mT

    def _read(self, offsets: list[int], outer_axis: tuple[range, int], inner_axis: tuple[range, int]) -> Tensor:
        (outer, outer_stride), (inner, inner_stride), size = outer_axis, inner_axis, self.itemsize
        dtype: torch.dtype = getattr(torch, self.dtype)
        if not outer or not inner:
            return torch.empty(len(offsets), len(outer), len(inner), dtype=dtype)
        span = (len(inner) - 1) * inner_stride + 1
        at_once = (outer_stride - span) * size < _PAGE_BYTES
        stride = outer_stride if at_once else span
        count = (len(outer) - 1) * stride + span
        values = torch.empty(len(offsets) * count, dtype=dtype)
        target, length = values.view(torch.uint8).numpy().data, (count if at_once else span) * size
        rows = outer[:1] if at_once else outer
        starts = (at + (row * outer_stride + inner.start * inner_stride) * size for at in offsets for row in rows)
        self.source.read_into((target[i * length : (i + 1) * length], start) for i, start in enumerate(starts))
        return values.as_strided((len(offsets), len(outer), len(inner)), (count, stride, inner_stride))


def bands(rows: range, width: int) -> list[range]:
    """Splits `rows` into bands: runs of rows that are small enough to hold in memory at once."""
    size = max(1, _BAND_ELEMENTS // width)
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def raw_bytes(values: Tensor) -> memoryview:
    flat = torch.empty(values.numel(), dtype=values.dtype)
    flat.view(values.shape).copy_(values.detach())
    return flat.view(torch.uint8).numpy().data


def commonest_type(tensors: Iterable[LazyTensor]) -> str:
    """Returns the commonest type among the matrices, but never float64, in which nothing is served or written."""
    types = [tensor.dtype for tensor in tensors if len(tensor.shape) > 1 and tensor.dtype in FLOAT_TYPES[1:]]
    return max(FLOAT_TYPES[1:], key=types.count)
