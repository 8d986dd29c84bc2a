"""Turns a Step's segments into the per-token tensors that kernels read."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import cut, group_by_adapter, spread
from manylora.kernels.interface import Batch, Exchange, Kernels, Recurrence, Routing, StepShape
from manylora.model.kv_spec import table_windows
from manylora.model.layout import Layout
from manylora.protocol.commands import LAST_SAMPLE, NO_ADAPTER, Ints, Step, blocks_for
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import TPGroup

_WORDS_PER_TOKEN = 22  # six vectors, and four tables of four columns
_ALIGNMENT = 4  # words; Triton would compile its kernels again for a part that is not aligned to 16 bytes


@dataclass(frozen=True)
class Inputs:
    """What one forward pass reads."""

    tokens: Tensor
    batches: tuple[Batch, ...]  # one for each block table
    to_source: Batch | None  # for cross-attention: the same queries, with their sources' blocks
    routing: Routing | None
    slots: Ints  # the adapter slot of each segment's row
    has_prompts: bool
    recurrence: Recurrence | None = None

    @property
    def batch(self) -> Batch:
        return self.batches[0]


class InputBuilder:
    """Builds each step's Inputs. Those of one shape lie at the same addresses, so a recording can read them."""

    def __init__(
        self,
        kernels: Kernels,
        layout: Layout,
        tables: PointerTables,
        group: TPGroup,
        max_rows: int,
        max_tokens: int,
        max_length: int,
    ) -> None:
        self._kernels = kernels
        self._tables = tables
        self._all_reduce = group.all_reduce if layout.fully_sharded_loras and layout.tp > 1 else None
        self._has_encoder = bool(layout.spec.encoder_layers)
        self._is_recurrent = bool(layout.spec.delta_net)
        self._largest = StepShape(
            max_tokens, max_rows, True, len(layout.heads), len(layout.kv_heads), layout.spec.head_size
        )
        self._widest_window = max(layout.spec.layers[layer].window or max_length for layer in layout.layers)
        rows = 2 * max_rows if self._has_encoder else max_rows  # a source has a row of its own
        self.slots = np.full(rows, NO_ADAPTER, np.int32)
        self._sources = np.zeros((rows, 2), np.int32)  # by row: its source's row and length
        self._states = np.zeros(rows, np.int32)
        self._state_saves: tuple[tuple[int, int, int], ...] = ()
        shape = (len(table_windows(layout.spec)), rows, blocks_for(max_length))
        self._block_tables = torch.zeros(shape, dtype=torch.int32, device=kernels.device)
        self._each_table = self._block_tables.unbind()
        tasks = kernels.attention_tasks(np.zeros((0, 4), np.int32), np.zeros(0, np.int32), self._largest)
        words = _WORDS_PER_TOKEN * (max_tokens + _ALIGNMENT) + 2 * sum(table.size for table in tasks)
        self._words = torch.zeros(words, dtype=torch.int32, device=kernels.device)

    def update_rows(self, step: Step) -> None:
        """Notes the rows that the step opens, the new blocks in the rows' block tables, and the states to save."""
        for opened in step.opened:
            self.slots[opened.row], self._sources[opened.row] = opened.slot, opened.source
            self._states[opened.row] = opened.state
        self._state_saves = step.state_saves
        if len(step.new_blocks):
            new_blocks = self._kernels.stream.upload(step.new_blocks)
            self._block_tables[new_blocks[:, 0], new_blocks[:, 1], new_blocks[:, 2]] = new_blocks[:, 3]

    def build(self, segments: Ints, host_tokens: Ints, bucket: int | None, last_samples: Tensor | None) -> Inputs:
        """Uploads the inputs for these segments. With a bucket, every tensor is padded to that many entries.

        `last_samples` has each row's latest sampled token, which replaces LAST_SAMPLE. It is None for sources.
        """
        rows, starts, lengths, _ = segments.T
        size = bucket or len(host_tokens)
        shape = replace(self._largest, tokens=size, has_prompts=len(host_tokens) > len(segments))
        host_positions, token_rows = spread(starts, lengths), np.repeat(rows, lengths)
        token_slots = np.full(size, NO_ADAPTER, np.int32)
        token_slots[: len(token_rows)] = self.slots[token_rows]
        host_order, host_chunks = group_by_adapter(token_slots, self._kernels.chunk_tokens(size))

        def padded(part: Ints, padding: int = 0) -> Ints:
            whole = np.full((bucket or len(part), *part.shape[1:]), padding, np.int32)
            whole[: len(part)] = part
            return whole

        def tiling(tiles: Ints, keys: Ints) -> list[Ints]:
            return [padded(tiles), *self._kernels.attention_tasks(tiles, keys, shape)]

        tiles = cut(lengths, self._kernels.tile_tokens(shape), starts + lengths, rows)
        keys = tiles[:, 2] if last_samples is None else host_positions[tiles[:, 0]] + tiles[:, 1]
        tilings = [tiling(tiles, np.minimum(keys, self._widest_window))]
        if self._has_encoder and last_samples is not None:
            tiles = self._cross_tiles(rows, lengths, shape)
            tilings.append(tiling(tiles, tiles[:, 2]))
        (tokens, positions, device_rows), by_adapter, recurrence, *on_device = self._upload(
            [padded(host_tokens), padded(host_positions), padded(token_rows, -1)],
            [host_order, padded(host_chunks), np.array([len(host_chunks)], np.int32), token_slots],
            self._recurrence(segments, size, bucket) if self._is_recurrent else [],
            *tilings,
        )
        if last_samples is not None and (host_tokens == LAST_SAMPLE).any():
            tokens = torch.where(tokens == LAST_SAMPLE, last_samples[device_rows], tokens)
        routing = None
        if len(host_chunks):
            order, chunks, num_chunks, slots = by_adapter
            bottlenecks = self._tables.bottlenecks_of(self.slots[rows])
            exchange = None
            if self._all_reduce:
                exchange = Exchange(self._all_reduce, self._tables.exchange_width(self.slots[rows]))
            routing = Routing(self._tables.current, order, chunks, num_chunks, slots, bottlenecks, exchange)
        batches, *to_source = (
            tuple(Batch(positions, device_rows, own_tiles, table, tuple(tasks)) for table in self._each_table)
            for own_tiles, *tasks in on_device
        )
        return Inputs(
            tokens=tokens,
            batches=batches,
            to_source=to_source[0][0] if to_source else None,
            routing=routing,
            slots=self.slots[rows],
            has_prompts=shape.has_prompts,
            recurrence=Recurrence(*recurrence) if recurrence else None,
        )

    def _recurrence(self, segments: Ints, size: int, bucket: int | None) -> list[Ints]:
        """Returns the runs and the saves of a Recurrence."""
        rows, starts, lengths, _ = segments.T
        firsts = lengths.cumsum() - lengths
        runs = np.zeros((min(bucket, self._largest.max_rows) if bucket else len(rows), 4), np.int32)
        runs[: len(rows)] = np.stack([firsts, lengths, starts, self._states[rows]], 1)
        saves = np.full(size, -1, np.int32)
        for row, position, state in self._state_saves:
            saves[(firsts + position - starts)[rows == row]] = state
        return [runs, saves]

    def _cross_tiles(self, rows: Ints, lengths: Ints, shape: StepShape) -> Ints:
        """Returns the tiles of cross-attention. A request's beams are adjacent, so one tile serves several."""
        source_rows, source_lengths = self._sources[rows].T
        firsts = np.flatnonzero(np.diff(source_rows, prepend=-1))
        runs = np.add.reduceat(lengths, firsts).astype(np.int32)
        return cut(runs, self._kernels.tile_tokens(shape), source_lengths[firsts], source_rows[firsts])

    def _upload(self, *groups: list[Ints]) -> list[list[Tensor]]:
        """Uploads all the arrays in one copy, and returns their views on the device, in the same groups."""
        words, end, views = np.empty(len(self._words), np.int32), 0, []
        for group in groups:
            views.append(list[Tensor]())
            for part in group:
                words[end : end + part.size] = part.ravel()
                views[-1].append(self._words.as_strided(part.shape, (*part.shape[1:], 1), end))
                end += part.size + -part.size % _ALIGNMENT
        self._words[:end].copy_(self._kernels.stream.upload(words[:end]))
        return views
