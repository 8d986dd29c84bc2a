"""Reads a rank's slice of an adapter onto its device. This runs on the loader's thread, with no collective."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from manylora.adapters.slices import Entry, Field, SlicePlan, checked
from manylora.formats.canonical import Rows
from manylora.kernels.interface import Cell, Kernels, Weight
from manylora.model.layout import Layout
from manylora.model.spec import modules_of
from manylora.protocol.commands import Prepare
from manylora.worker.adapters.host_cache import HostCache
from manylora.worker.comm.groups import Group
from manylora.worker.model.weights import Weights, bands


@dataclass(frozen=True)
class Patch:
    """An adapter's own rows of the embedding or the head."""

    weight: Weight
    tokens: Tensor  # int32, ascending
    is_whole: bool


@dataclass(frozen=True)
class _Norms:
    """DoRA's squared row norms. The first `partial` are sums over this rank's share of the inputs only."""

    squares: Tensor
    places: Tensor  # of the gains, in the memory seen as float32
    partial: int


@dataclass
class AdapterSlice:
    memory: Tensor
    entries: dict[Cell, Entry]
    vocab_size: int
    patches: dict[str, list[Patch]] = field(default_factory=dict)  # by module; later ones win
    norms: _Norms | None = None

    def finish(self, group: Group) -> None:
        """Turns DoRA's magnitudes into gains. All ranks call this at the same place in the plan stream."""
        if self.norms:
            if self.norms.partial:
                group.all_reduce(self.norms.squares[: self.norms.partial])
            self.memory.view(torch.float32)[self.norms.places] /= self.norms.squares.sqrt()


def read_slice(
    command: Prepare, layout: Layout, kernels: Kernels, base: Weights, cache: HostCache, report: Callable[[], None]
) -> AdapterSlice:
    """`report` is called at every step forward."""
    plan = SlicePlan(command.changes, layout, kernels.dtype)
    adapter = AdapterSlice(kernels.allocate(plan.size), plan.entries, command.changes.vocab_size)
    with kernels.stream.staged(adapter.memory) as host:
        if (kept := cache.find(command.adapter_id)) is not None:
            host.copy_(kept)
        else:
            for piece in plan.pieces:
                piece.within(host).copy_(piece.read())
                report()
            cache.keep(command.adapter_id, host)
    for rows, span in plan.rows:
        adapter.patches.setdefault(rows.module, []).append(_read_patch(rows, span, kernels, report))
    if doras := [entry for entry in plan.entries.values() if Field.GAIN in entry.pieces]:
        adapter.norms = _row_norms(adapter, doras, layout, kernels, base)
    return adapter


def _read_patch(rows: Rows, span: range, kernels: Kernels, report: Callable[[], None]) -> Patch:
    weight = kernels.new_weight(len(span), rows.values.shape[1])
    for band in bands(weight):
        weight.write(band.start, checked(rows.values, kernels.dtype, span[band.start : band.stop]))
        report()
    tokens = span if rows.tokens is None else rows.tokens[span.start : span.stop]
    return Patch(weight, kernels.stream.upload(np.array(tokens, np.int32)), rows.tokens is None)


def _row_norms(adapter: AdapterSlice, doras: list[Entry], layout: Layout, kernels: Kernels, base: Weights) -> _Norms:
    def is_partial(entry: Entry) -> bool:
        return entry.module[1] == "embedding" or modules_of(layout.spec)[entry.module][1] != "hidden"

    doras = sorted(doras, key=is_partial, reverse=True)
    gains = [entry.pieces[Field.GAIN] for entry in doras]
    places = np.concatenate([gain.start // 4 + np.arange(gain.shape[1]) for gain in gains])
    squares = torch.cat([_squares(adapter, entry, kernels, base) for entry in doras])
    partial = sum(gain.shape[1] for entry, gain in zip(doras, gains, strict=True) if is_partial(entry))
    return _Norms(squares, kernels.stream.upload(places), partial)


def _squares(adapter: AdapterSlice, entry: Entry, kernels: Kernels, base: Weights) -> Tensor:
    """Of W + scale * B A as it is served, from the resident weights, in float32."""
    values = {which: piece.within(adapter.memory).float() for which, piece in entry.pieces.items()}
    scaled_b = values[Field.B].T * (entry.scale * values.get(Field.WEIGHTS, 1))
    is_embedding, own_table = entry.module[1] == "embedding", adapter.patches.get(entry.module[1])
    weight, first_row = (own_table[0].weight, 0) if own_table else base.places[entry.module]
    left, right = (values[Field.A], scaled_b.T) if is_embedding else (scaled_b, values[Field.A])
    squares = scaled_b.new_zeros(len(scaled_b))
    for band in bands(weight, len(left)):
        rows = scaled_b.new_empty(len(band), weight.shape[1])
        kernels.embed(
            rows, weight, torch.arange(band.start, band.stop, dtype=torch.int32, device=rows.device), -first_row
        )
        rows.addmm_(left[band.start : band.stop], right).square_()
        if is_embedding:  # as a linear, it is the transposed table
            squares += rows.sum(0)
        else:
            squares[band.start : band.stop] = rows.sum(1)
    return squares
