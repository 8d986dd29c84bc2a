"""Reads a rank's slice of an adapter onto its device. This runs on the loader's thread, with no collective."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.slices import Dora, PackedTensor, SlicePacking, TableEntry, TableField
from manylora.adapters.values import is_finite_in, read_checked
from manylora.formats.canonical import Changes, Rows
from manylora.kernels.interface import Cell, Kernels, Weight
from manylora.model.budgets import LoraScratch
from manylora.model.layout import Layout
from manylora.worker.adapters.host_cache import HostCache
from manylora.worker.comm.groups import TPGroup
from manylora.worker.model.weights import Weights, bands

_GROUP_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Patch:
    """An adapter's own rows of the embedding or the head."""

    weight: Weight
    tokens: Tensor  # int32, ascending
    is_whole: bool  # it replaces every row


@dataclass(frozen=True)
class _PartialNorms:
    """DoRA's squared row norms, summed over only this rank's share of the inputs."""

    squares: Tensor
    gains: list[Tensor]  # views of the slice's memory, which still hold the magnitudes


@dataclass
class AdapterSlice:
    """This rank's part of an adapter, on its device."""

    memory: Tensor
    entries: dict[Cell, TableEntry]
    vocab_size: int
    patches: dict[str, list[Patch]] = field(default_factory=dict)  # by module; later ones win
    scratch: Tensor | None = None  # for a rank that the shared scratch is too narrow for
    norms: _PartialNorms | None = None

    def finish(self, group: TPGroup) -> None:
        """Turns DoRA's remaining magnitudes into gains. This all-reduces, so all ranks call it on the same command."""
        if self.norms:
            group.all_reduce(self.norms.squares)
            norms = self.norms.squares.sqrt_().split([len(gains) for gains in self.norms.gains])
            torch._foreach_div_(self.norms.gains, norms)
            self.norms = None


def read_slice(
    adapter_id: int,
    changes: Changes,
    layout: Layout,
    kernels: Kernels,
    base: Weights,
    cache: HostCache,
    scratch: LoraScratch,
    report: Callable[[], None],
) -> AdapterSlice:
    """Loads the slice from the host cache or from its files. `report` is called after each read, as a sign of life."""
    packing = SlicePacking(changes, layout, kernels.dtype)
    adapter = AdapterSlice(kernels.allocate(packing.size), packing.entries, changes.vocab_size)
    with kernels.stream.staged(adapter.memory) as host:
        if (kept := cache.find(adapter_id)) is not None:
            host.copy_(kept)
        else:
            for alike in _in_groups(packing.tensors):
                for tensor, values in zip(alike, _read_alike(alike), strict=True):
                    tensor.within(host).view(values.shape).copy_(values)
                report()
            cache.keep(adapter_id, host)
    for rows, span in packing.rows:
        adapter.patches.setdefault(rows.module, []).append(_read_patch(rows, span, kernels, report))
    if width := scratch.own_width(packing.rank):
        adapter.scratch = torch.empty(scratch.rows, width, dtype=torch.float32, device=kernels.device)
    _apply_row_norms(adapter, packing, kernels, base)
    return adapter


def _in_groups(tensors: list[PackedTensor]) -> Iterator[list[PackedTensor]]:
    """Groups the factors that differ only in their offsets in one file, as one module's do from layer to layer."""
    groups = defaultdict[object, list[PackedTensor]](list)
    for packed in tensors:
        if packed.block:
            stored, *spans = packed.block.tensor, *packed.block[1:]
            groups[stored.source, stored.dtype, stored.shape, stored.strides, stored.runs, *spans].append(packed)
        else:
            yield [packed]
    for group in groups.values():
        count = max(1, _GROUP_ELEMENTS // math.prod(group[0].shape))
        yield from (group[first : first + count] for first in range(0, len(group), count))


def _read_alike(group: list[PackedTensor]) -> Iterable[Tensor]:
    """Reads a group with one call, one check and one transposition, which one by one cost several times more."""
    if blocks := [packed.block for packed in group if packed.block]:
        tensor, rows, columns, is_transposed = blocks[0]
        values = tensor.read_at([block.tensor.offset for block in blocks], rows, columns)
        if is_finite_in(group[0].dtype, values):  # or else the plain way names the tensor at fault
            return (values.mT.contiguous() if is_transposed else values).unbind()
    return (packed.read() for packed in group)


def _read_patch(rows: Rows, span: range, kernels: Kernels, report: Callable[[], None]) -> Patch:
    weight = kernels.new_weight(len(span), rows.values.shape[1])
    for band in bands(weight):
        weight.write(band.start, read_checked(rows.values, kernels.dtype, span[band.start : band.stop]))
        report()
    tokens = span if rows.tokens is None else rows.tokens[span.start : span.stop]
    return Patch(weight, kernels.stream.upload(np.array(tokens, np.int32)), rows.tokens is None)


def _apply_row_norms(adapter: AdapterSlice, packing: SlicePacking, kernels: Kernels, base: Weights) -> None:
    """Divides DoRA's magnitudes by the row norms, but leaves for `finish` those that are sums over the TP ranks."""
    sizes = [dora.outputs for dora in packing.doras if dora.is_sharded]
    partial = _PartialNorms(torch.empty(sum(sizes), dtype=torch.float32, device=kernels.device), [])
    places = iter(partial.squares.split(sizes))
    for dora in packing.doras:
        gains = dora.entry.tensors[TableField.GAIN].within(adapter.memory)[dora.row]
        squares = _squares(adapter, dora, kernels, base)
        if dora.is_sharded:
            next(places).copy_(squares)
            partial.gains.append(gains)
        else:
            gains /= squares.sqrt_()
    adapter.norms = partial if sizes else None


def _squares(adapter: AdapterSlice, dora: Dora, kernels: Kernels, base: Weights) -> Tensor:
    """Returns the squared row norms of W + scale * B A in float32, from the resident (rounded) weights.

    It converts a band of each matrix at a time, so that its temporaries fit in budgets.LOADING_BYTES at any rank.
    """
    entry, count = dora.entry, dora.entry.tensors[TableField.GAIN].shape[0]
    values = {which: each.within(adapter.memory).chunk(count)[dora.row] for which, each in entry.tensors.items()}
    a, b = values[TableField.A], values[TableField.B]
    scales = entry.scale * values.get(TableField.WEIGHTS, b.new_ones(1, len(b), dtype=torch.float32))[0]
    if dora.read_factors:
        a, b = (read().to(kernels.device, kernels.dtype).flatten(0, -2) for read in dora.read_factors)
    is_embedding = entry.module[1] == "embedding"
    own_table = adapter.patches.get(entry.module[1])
    weight, first_row = (own_table[0].weight, 0) if own_table else base.places[dora.module]
    left, right = (a, b) if is_embedding else (b.T, a)
    squares = scales.new_zeros(b.shape[1])
    for band in bands(weight, len(left)):
        rows = scales.new_empty(len(band), weight.shape[1])
        indices = torch.arange(band.start, band.stop, dtype=torch.int32, device=rows.device)
        kernels.embed(rows, weight, indices, -first_row)
        for ranks in (slice(some.start, some.stop) for some in bands(weight, len(right))):
            rows.addmm_(left[band.start : band.stop, ranks] * scales[ranks], right[ranks].float())
        if is_embedding:  # DoRA takes an embedding as its transpose, so the norms are over columns
            squares += rows.square_().sum(0)
        else:
            squares[band.start : band.stop] = rows.square_().sum(1)
    return squares
