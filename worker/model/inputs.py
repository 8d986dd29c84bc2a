"""Turns a Step's segments into the per-token tensors that kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import cut, group_by_adapter, spread
from manylora.kernels.interface import Batch, Kernels, Routing
from manylora.model.layout import Layout
from manylora.protocol.commands import BLOCK_TOKENS, LAST_SAMPLE, NO_ADAPTER, Ints, Step
from manylora.worker.adapters.tables import PointerTables

_CROSS_TILE_QUERIES = 16  # the most that every back end takes in a tile of a decode step


@dataclass(frozen=True)
class Inputs:
    """What one forward pass reads."""

    tokens: Tensor
    batch: Batch
    to_source: Batch | None  # for cross-attention: the same queries, with their sources' blocks
    routing: Routing | None
    slots: Ints  # the adapter slot of each segment's row


class InputBuilder:
    """Builds each step's Inputs. Those of one size always lie at the same addresses, so a recording can read them."""

    _WORDS_PER_TOKEN = 17  # five vectors, and three tables of four columns

    def __init__(
        self, kernels: Kernels, layout: Layout, tables: PointerTables, max_rows: int, max_tokens: int, max_length: int
    ) -> None:
        self._kernels = kernels
        self._tables = tables
        self._has_encoder = bool(layout.spec.encoder_layers)
        heads_per_kv_head = len(layout.heads) // len(layout.kv_heads)
        self._tile_tokens = kernels.tile_tokens(heads_per_kv_head)
        self._cross_tile_tokens = max(1, _CROSS_TILE_QUERIES // heads_per_kv_head)
        rows = 2 * max_rows if self._has_encoder else max_rows  # a source has a row of its own
        self.slots = np.full(rows, NO_ADAPTER, np.int32)
        self._sources = np.zeros((rows, 2), np.int32)  # by row: its source's row and length
        blocks = -(-max_length // BLOCK_TOKENS)
        self._block_tables = torch.zeros(rows, blocks, dtype=torch.int32, device=kernels.device)
        self._words = torch.zeros(self._WORDS_PER_TOKEN * (max_tokens + 3), dtype=torch.int32, device=kernels.device)

    def update_rows(self, step: Step) -> None:
        """Notes the adapter slots of the rows that the step opens, and the new blocks in the rows' block tables."""
        for opened in step.opened:
            self.slots[opened.row], self._sources[opened.row] = opened.slot, opened.source
        if len(step.new_blocks):
            new_blocks = self._kernels.stream.upload(step.new_blocks)
            self._block_tables[new_blocks[:, 0], new_blocks[:, 1]] = new_blocks[:, 2]

    def build(self, segments: Ints, host_tokens: Ints, bucket: int | None, last_samples: Tensor | None) -> Inputs:
        """Uploads the inputs for these segments. With a bucket, every tensor is padded to that many entries.

        `last_samples` has each row's latest sampled token, which replaces LAST_SAMPLE. It is None for sources.
        """
        rows, starts, lengths, _ = segments.T
        size = bucket or len(host_tokens)
        cross_attends = self._has_encoder and last_samples is not None
        token_rows = np.repeat(rows, lengths)
        token_slots = np.full(size, NO_ADAPTER, np.int32)
        token_slots[: len(token_rows)] = self.slots[token_rows]
        host_order, host_chunks = group_by_adapter(token_slots, self._kernels.chunk_tokens(size))
        tokens, positions, device_rows, tiles, order, chunks, slots, *cross_tiles = self._upload(
            size,
            bucket,
            (host_tokens, 0),
            (spread(starts, lengths), 0),
            (token_rows, -1),
            (cut(lengths, self._tile_tokens, starts + lengths, rows), 0),
            (host_order, 0),
            (host_chunks, 0),
            (token_slots, NO_ADAPTER),
            *([(self._cross_tiles(rows, lengths), 0)] if cross_attends else []),
        )
        if last_samples is not None and (host_tokens == LAST_SAMPLE).any():
            tokens = torch.where(tokens == LAST_SAMPLE, last_samples[device_rows], tokens)
        bottlenecks = self._tables.bottlenecks_of(self.slots[rows])
        routing = Routing(self._tables.current, order, chunks, slots, bottlenecks) if len(host_chunks) else None
        batch, *to_source = (Batch(positions, device_rows, each, self._block_tables) for each in (tiles, *cross_tiles))
        return Inputs(tokens, batch, next(iter(to_source), None), routing, self.slots[rows])

    def _cross_tiles(self, rows: Ints, lengths: Ints) -> Ints:
        """Returns the tiles of cross-attention. A request's beams are adjacent, so one tile serves several."""
        source_rows, source_lengths = self._sources[rows].T
        firsts = np.flatnonzero(np.diff(source_rows, prepend=-1))
        runs = np.add.reduceat(lengths, firsts).astype(np.int32)
        return cut(runs, self._cross_tile_tokens, source_lengths[firsts], source_rows[firsts])

    def _upload(self, size: int, bucket: int | None, *parts: tuple[Ints, int]) -> list[Tensor]:
        """Uploads (array, padding value) pairs in one copy, and returns each array's view on the device."""
        room = size + -size % 4  # Triton would compile its kernels again for a part that is not aligned to 16 bytes
        words = np.empty(room * self._WORDS_PER_TOKEN, np.int32)
        views, offset = [], 0
        for part, padding in parts:
            width = part.shape[1] if part.ndim == 2 else 1
            words[offset : offset + room * width] = padding
            words[offset : offset + part.size] = part.ravel()
            views.append(self._words[offset : offset + (bucket or len(part)) * width].view(-1, *part.shape[1:]))
            offset += room * width
        self._words[: len(words)].copy_(self._kernels.stream.upload(words))
        return views
