"""Turns a Step's segments into the per-token tensors that kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Batch, Kernels, Routing, Tables
from manylora.plan import BLOCK_TOKENS, NO_ADAPTER, Ints, Step


def spread(starts: Ints, lengths: Ints) -> Ints:
    """range(start, start + length) for each pair, joined."""
    offsets = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return np.asarray(offsets + np.arange(len(offsets)), np.int32)


def cut(lengths: Ints, longest: int, *labels: Ints) -> Ints:
    """Cuts runs that lie end to end into pieces. A row is a piece's start, its length and its run's labels."""
    pieces = -(-lengths // longest)
    run = np.repeat(np.arange(len(lengths)), pieces)
    within = spread(np.zeros_like(pieces), pieces) * longest
    starts = (lengths.cumsum() - lengths)[run] + within
    columns = [starts, np.minimum(lengths[run] - within, longest), *(label[run] for label in labels)]
    return np.stack(columns, 1).astype(np.int32)


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor
    batch: Batch
    routing: Routing | None


class InputBuilder:
    """Keeps each row's adapter slot and block table. Inputs of one size always lie at the same addresses."""

    _WIDTHS = (1, 1, 1, 4, 1, 3)  # words per token: token, position, row, tile, order, chunk

    def __init__(self, kernels: Kernels, group_size: int, max_rows: int, max_tokens: int, max_model_len: int) -> None:
        self._tile_tokens, self._chunk_tokens = kernels.tile_tokens(group_size), kernels.chunk_tokens
        self._slots = np.full(max_rows, NO_ADAPTER, np.int32)
        blocks = -(-max_model_len // BLOCK_TOKENS)
        self._block_tables = torch.zeros(max_rows, blocks, dtype=torch.int32, device=kernels.device)
        self._words = torch.zeros(sum(self._WIDTHS) * max_tokens, dtype=torch.int32, device=kernels.device)

    def build(self, step: Step, tables: Tables, bucket: int | None) -> Inputs:
        """With a bucket, every tensor is padded to that many entries."""
        for opened in step.opened:
            self._slots[opened.row] = opened.slot
        if len(step.new_blocks):
            new_blocks = torch.from_numpy(step.new_blocks).to(self._words.device)
            self._block_tables[new_blocks[:, 0], new_blocks[:, 1]] = new_blocks[:, 2]

        rows, starts, lengths, _ = step.segments.T
        token_rows = np.repeat(rows, lengths)
        token_slots = self._slots[token_rows]
        order = np.argsort(token_slots, kind="stable").astype(np.int32)
        slots, counts = np.unique(token_slots, return_counts=True)
        chunks = cut(counts.astype(np.int32), self._chunk_tokens, slots)
        chunks = chunks[chunks[:, 2] != NO_ADAPTER]
        tiles = cut(lengths, self._tile_tokens, starts + lengths, rows)

        size = bucket or len(step.tokens)
        parts = (step.tokens, spread(starts, lengths), token_rows, tiles, order, chunks)
        words, views, offset = np.zeros(size * sum(self._WIDTHS), np.int32), [], 0
        words[2 * size : 3 * size] = -1  # padding tokens belong to no row
        for part, width in zip(parts, self._WIDTHS, strict=True):
            words[offset : offset + part.size] = part.ravel()
            view = self._words[offset : offset + (bucket or len(part)) * width]
            views.append(view.view(-1, width) if width > 1 else view)
            offset += size * width
        self._words[: len(words)].copy_(torch.from_numpy(words))
        routing = Routing(tables, views[4], views[5]) if len(chunks) else None
        return Inputs(views[0], Batch(views[1], views[2], views[3], self._block_tables), routing)
