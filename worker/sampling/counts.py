"""How often each penalised row has seen each token. The counts stay on the device, so no step waits for its tokens."""

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.interface import Kernels
from manylora.protocol.commands import Ints, OpenRow

_SPARE_TOKENS = 1024  # for those that adapters add; with more, the table is copied to a wider one


class TokenCounts:
    """`table` is [row, token of this rank], as Kernels.penalise reads it. Its last column takes other ranks' tokens."""

    def __init__(self, kernels: Kernels, max_rows: int, vocab: range) -> None:
        self._kernels = kernels
        self._upload = kernels.stream.upload
        self._first_token = vocab.start
        self.table = kernels.buffer(max_rows, len(vocab) + _SPARE_TOKENS, torch.int32)
        self._num_counted = np.zeros(max_rows, np.int64)
        self._uncounted: dict[int, OpenRow] = {}  # by row
        self._drafts: dict[int, Ints] = {}  # by row: the drafted tokens that were counted last

    def open(self, opened: OpenRow) -> None:
        """Notes a row's tokens so far. They are counted with its first output, when its vocabulary is known."""
        self._uncounted.pop(opened.row, None)
        self._drafts.pop(opened.row, None)
        if opened.sampling.is_penalised:
            self._uncounted[opened.row] = opened
            self._num_counted[opened.row] = len(opened.history)

    def note_segments(self, segments: Ints, drafts: dict[int, Ints]) -> None:
        """Takes back the counts of drafted tokens that these segments replace, and notes the step's own drafts."""
        places, width = [], self.table.shape[1]
        for row, start in segments[:, :2].tolist() if self._drafts else ():
            if (draft := self._drafts.pop(row, None)) is not None:
                rejected = draft[len(draft) - (self._num_counted[row] - start) :].astype(np.int64)
                places.append(row * width + (rejected - self._first_token).clip(-1, width - 1) % width)
                self._num_counted[row] = start
        if places and len(where := self._upload(np.concatenate(places))):
            self.table.view(-1).index_add_(0, where, torch.full_like(where, -2, dtype=torch.int32))
        self._drafts |= drafts

    def update(self, rows: Ints, positions: Ints, tokens: Tensor, vocab: range) -> None:
        """Brings these penalised rows up to date, for one output each, whose inputs are `tokens` at `positions`."""
        if len(vocab) >= self.table.shape[1]:
            wider = self._kernels.buffer(len(self.table), len(vocab) + _SPARE_TOKENS, torch.int32).zero_()
            wider[:, : self.table.shape[1] - 1] = self.table[:, :-1]
            self.table = wider
        if self._uncounted and (new := [self._uncounted.pop(row) for row in self._uncounted.keys() & rows.tolist()]):
            self._count_histories(new)
        assert (positions <= self._num_counted[rows]).all()
        is_new = positions == self._num_counted[rows]
        self._num_counted[rows[is_new]] += 1
        width = self.table.shape[1]
        columns = (tokens - self._first_token).clamp_(-1, width - 1) % width
        places = self._upload(rows.astype(np.int64) * width) + columns
        self.table.view(-1).index_add_(0, places, self._upload(2 * is_new.astype(np.int32)))

    def _count_histories(self, rows: list[OpenRow]) -> None:
        width = self.table.shape[1]

        def places(spans: list[slice]) -> Tensor:
            tokens = [each.history[span].astype(np.int64) for each, span in zip(rows, spans, strict=True)]
            starts = np.repeat([each.row * width for each in rows], list(map(len, tokens)))
            return self._upload(starts + (np.concatenate(tokens) - self._first_token).clip(-1, width - 1) % width)

        self.table.index_fill_(0, self._upload(np.array([each.row for each in rows])), 0)
        self.table.view(-1).index_fill_(0, places([slice(each.sampling.prompt_length) for each in rows]), 1)
        answers = places([slice(each.sampling.prompt_length, None) for each in rows])
        self.table.view(-1).index_add_(0, answers, torch.full_like(answers, 2, dtype=torch.int32))
