"""Reads a rank's slice of an adapter onto its device. This runs on the loader's thread, with no collective."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.slices import PackedTensor, SlicePacking, TableEntry, TableField, is_finite_in, read_checked
from manylora.formats.canonical import Changes, Rows
from manylora.kernels.interface import Cell, Kernels, Weight
from manylora.model.layout import Layout
from manylora.model.spec import modules_of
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
class _DoraNorms:
    """DoRA's squared row norms. The first `partial` are sums over this rank's share of the inputs only."""

    squares: Tensor
    places: Tensor  # the gains' indices in the slice's memory, viewed as float32
    partial: int


@dataclass
class AdapterSlice:
    """This rank's part of an adapter, on its device."""

    memory: Tensor
    entries: dict[Cell, TableEntry]
    vocab_size: int
    patches: dict[str, list[Patch]] = field(default_factory=dict)  # by module; later ones win
    norms: _DoraNorms | None = None

    def finish(self, group: TPGroup) -> None:
        """Turns DoRA's magnitudes into gains. This may all-reduce, so all ranks call it on the same command."""
        if self.norms:
            if self.norms.partial:
                group.all_reduce(self.norms.squares[: self.norms.partial])
            self.memory.view(torch.float32)[self.norms.places] /= self.norms.squares.sqrt()


def read_slice(
    adapter_id: int,
    changes: Changes,
    layout: Layout,
    kernels: Kernels,
    base: Weights,
    cache: HostCache,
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
                    tensor.within(host).copy_(values)
                report()
            cache.keep(adapter_id, host)
    for rows, span in packing.rows:
        adapter.patches.setdefault(rows.module, []).append(_read_patch(rows, span, kernels, report))
    if doras := [entry for entry in packing.entries.values() if TableField.GAIN in entry.tensors]:
        adapter.norms = _row_norms(adapter, doras, layout, kernels, base)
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


def _row_norms(
    adapter: AdapterSlice, doras: list[TableEntry], layout: Layout, kernels: Kernels, base: Weights
) -> _DoraNorms:
    modules = modules_of(layout.spec)

    def is_partial(entry: TableEntry) -> bool:
        """Whether the module's inputs are sharded, so that a row's norm is a sum over the TP ranks."""
        return entry.module[1] == "embedding" or modules[entry.module][1] != "hidden"

    doras = sorted(doras, key=is_partial, reverse=True)
    gains = [entry.tensors[TableField.GAIN] for entry in doras]
    places = np.concatenate([gain.start // 4 + np.arange(gain.shape[1]) for gain in gains])
    squares = torch.cat([_squares(adapter, entry, kernels, base) for entry in doras])
    partial = sum(gain.shape[1] for entry, gain in zip(doras, gains, strict=True) if is_partial(entry))
    return _DoraNorms(squares, kernels.stream.upload(places), partial)


def _squares(adapter: AdapterSlice, entry: TableEntry, kernels: Kernels, base: Weights) -> Tensor:
    """Returns the squared row norms of W + scale * B A in float32, from the resident (rounded) weights."""
    values = {which: tensor.within(adapter.memory).float() for which, tensor in entry.tensors.items()}
    scaled_b = values[TableField.B].T * (entry.scale * values.get(TableField.WEIGHTS, 1))
    is_embedding = entry.module[1] == "embedding"
    own_table = adapter.patches.get(entry.module[1])
    weight, first_row = (own_table[0].weight, 0) if own_table else base.places[entry.module]
    left, right = (values[TableField.A], scaled_b.T) if is_embedding else (scaled_b, values[TableField.A])
    squares = scaled_b.new_zeros(len(scaled_b))
    for band in bands(weight, len(left)):
        rows = scaled_b.new_empty(len(band), weight.shape[1])
        indices = torch.arange(band.start, band.stop, dtype=torch.int32, device=rows.device)
        kernels.embed(rows, weight, indices, -first_row)
        rows.addmm_(left[band.start : band.stop], right).square_()
        if is_embedding:  # DoRA takes an embedding as its transpose, so the norms are over columns
            squares += rows.sum(0)
        else:
            squares[band.start : band.stop] = rows.sum(1)
    return squares
