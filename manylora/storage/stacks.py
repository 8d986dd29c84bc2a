"""Matrices of one shape that are read together, as the factors of all a layer's experts are."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from manylora.protocol.wire import record
from manylora.storage.tensors import LazyTensor


@record()
class Stack:
    """Matrices that differ only in their names, and in their offsets in one source."""

    first: LazyTensor
    offsets: tuple[int, ...]
    names: tuple[str, ...] = ()  # empty if they all are parts of one stored tensor

    @classmethod
    def spaced(cls, first: LazyTensor, second: LazyTensor, count: int) -> "Stack":
        """Returns `count` views of one tensor, each as far from the last as `second` is from `first`."""
        return cls(first, tuple(first.offset + index * (second.offset - first.offset) for index in range(count)))

    @classmethod
    def of(cls, matrices: Sequence[LazyTensor]) -> "Stack | None":
        """Returns None if the matrices differ in more than a stack allows."""
        first = matrices[0]
        forms = {(id(each.source), each.dtype, each.shape, each.strides, each.runs) for each in matrices}
        if len(forms) > 1 or first.runs:
            return None
        return cls(first, tuple(each.offset for each in matrices), tuple(each.name for each in matrices))

    def transposed(self) -> "Stack":
        return replace(self, first=self.first.transposed())

    def item(self, index: int) -> LazyTensor:
        return replace(
            self.first, name=self.names[index] if self.names else self.first.name, offset=self.offsets[index]
        )

    def read(self, items: range | None = None, rows: range | None = None, columns: range | None = None) -> Tensor:
        """Reads [items, rows, columns]. None means the whole axis."""
        first = self.first
        offsets = self.offsets if items is None else self.offsets[items.start : items.stop]
        spans = [range(size) if span is None else span for span, size in zip((rows, columns), first.shape, strict=True)]
        extent = 1 + sum((len(span) - 1) * stride for span, stride in zip(spans, first.strides, strict=True))
        step, *others = {after - before for before, after in pairwise(offsets)} or {0}
        if others or not all(spans) or not 0 < step <= extent * first.itemsize or step % first.itemsize:
            return first.read_at(list(offsets), rows, columns)
        # The matrices touch or interleave, so one read covers them all.
        step //= first.itemsize
        skipped = sum(span.start * stride for span, stride in zip(spans, first.strides, strict=True))
        start, length = offsets[0] + skipped * first.itemsize, extent + (len(offsets) - 1) * step
        values = replace(first, offset=start, shape=(length,), strides=(1,)).read()
        values = values.as_strided((len(offsets), *map(len, spans)), (step, *first.strides))
        return values if step >= min(first.strides) else _separated(values)


def _separated(values: Tensor) -> Tensor:
    """Copies matrices whose elements alternate, so that their rows are contiguous.

    torch transposes two axes several times faster than it does three.
    """
    count, rows, columns = values.shape
    if values.stride(1) < values.stride(2):
        return values.permute(2, 1, 0).flatten(1).T.contiguous().view(rows, count, columns).transpose(0, 1)
    return values.flatten(1).contiguous().view(values.shape)
