"""Turns a Step's segments into the per-token tensors that kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import cut, group_by_adapter, spread
from manylora.kernels.interface import Batch, Kernels, Routing, Tables
from manylora.plan import BLOCK_TOKENS, LAST_SAMPLE, NO_ADAPTER, Ints, Step


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor
    batch: Batch
    routing: Routing | None
    slots: Ints  # of the step's rows


class InputBuilder:
    """Keeps each row's adapter slot and block table. Inputs of one size always lie at the same addresses."""

    _WORDS_PER_TOKEN = 13

    def __init__(self, kernels: Kernels, group_size: int, max_rows: int, max_tokens: int, max_model_len: int) -> None:
        self._kernels, self._tile_tokens = kernels, kernels.tile_tokens(group_size)
        self.slots = np.full(max_rows, NO_ADAPTER, np.int32)
        blocks = -(-max_model_len // BLOCK_TOKENS)
        self._block_tables = torch.zeros(max_rows, blocks, dtype=torch.int32, device=kernels.device)
        self._words = torch.zeros(self._WORDS_PER_TOKEN * (max_tokens + 3), dtype=torch.int32, device=kernels.device)

    def build(self, step: Step, tables: Tables, bucket: int | None, last_samples: Tensor) -> Inputs:
        """With a bucket, every tensor is padded to that many entries."""
        for opened in step.opened:
            self.slots[opened.row] = opened.slot
        if len(step.new_blocks):
            new_blocks = self._kernels.stream.upload(step.new_blocks)
            self._block_tables[new_blocks[:, 0], new_blocks[:, 1]] = new_blocks[:, 2]

        rows, starts, lengths, _ = step.segments.T
        size = bucket or len(step.tokens)
        token_rows = np.repeat(rows, lengths)
        token_slots = np.full(size, NO_ADAPTER, np.int32)
        token_slots[: len(token_rows)] = self.slots[token_rows]
        host_order, host_chunks = group_by_adapter(token_slots, self._kernels.chunk_tokens(size))
        tokens, positions, device_rows, tiles, order, chunks, slots = self._upload(
            size,
            bucket,
            (step.tokens, 0),
            (spread(starts, lengths), 0),
            (token_rows, -1),
            (cut(lengths, self._tile_tokens, starts + lengths, rows), 0),
            (host_order, 0),
            (host_chunks, 0),
            (token_slots, NO_ADAPTER),
        )
        if (step.tokens == LAST_SAMPLE).any():
            tokens = torch.where(tokens == LAST_SAMPLE, last_samples[device_rows], tokens)
        routing = Routing(tables, order, chunks, slots) if len(host_chunks) else None
        return Inputs(tokens, Batch(positions, device_rows, tiles, self._block_tables), routing, self.slots[rows])

    def _upload(self, size: int, bucket: int | None, *parts: tuple[Ints, int]) -> list[Tensor]:
        """In one copy. Each part comes with its padding value."""
        room = size + -size % 4  # Triton would compile its kernels again for a part that is not aligned to 16 bytes
        words, views, offset = np.empty(room * self._WORDS_PER_TOKEN, np.int32), [], 0
        for part, padding in parts:
            width = part.shape[1] if part.ndim == 2 else 1
            words[offset : offset + room * width] = padding
            words[offset : offset + part.size] = part.ravel()
            views.append(self._words[offset : offset + (bucket or len(part)) * width].view(-1, *part.shape[1:]))
            offset += room * width
        self._words[: len(words)].copy_(self._kernels.stream.upload(words))
        return views
