"""The running sequences, as arrays with an entry per row. A few array operations then plan a whole step."""

from array import array
from collections import deque

import numpy as np

from manylora.cluster.scheduling.sequence import NO_ROW, Sequence
from manylora.protocol.commands import Ints


class RowTable:
    """A row is a place in the batch. The ranks keep a block table and a sampler's state under the same number."""

    def __init__(self, size: int) -> None:
        self.free = list(range(size))[::-1]
        self.sequences = np.full(size, None, object)
        self.epoch = np.zeros(size, np.int64)  # rises when the row is freed, which voids its outputs in flight

        # The scheduler's own counts
        self.num_computed = np.zeros(size, np.int32)  # includes steps in flight, as later steps run after those
        self.num_tokens_sent = np.zeros(size, np.int32)  # the capacity of the blocks that the ranks know of
        self.last_step = np.zeros(size, np.int64)  # the number of the latest step that had this row

        # Copies of what the sequence and its group hold
        self.tokens = np.full(size, None, object)
        self.stop_bits = np.zeros(size, np.uint64)  # bit (token % 64) is set for each stop token
        self.request = np.zeros(size, np.int64)
        self.tenant = np.zeros(size, np.int32)
        self.answer = np.zeros(size, np.int32)
        self.admission = np.zeros(size, np.int64)
        self.max_length = np.zeros(size, np.int32)
        self.num_tokens = np.zeros(size, np.int32)
        self.last_token = np.zeros(size, np.int32)
        self.is_runnable = np.zeros(size, bool)  # in use, and not waiting for a mask
        self.is_beam = np.zeros(size, bool)
        self.is_sampled = np.zeros(size, bool)  # each output's token is appended, unlike in beams and scoring
        self.is_watched = np.zeros(size, bool)
        self.is_steered = np.zeros(size, bool)  # an output may have a mask or a forced token
        self.has_draft = np.zeros(size, bool)
        self.needs_result = np.zeros(size, bool)  # its next step cannot be planned before its last output is back

    def take(self, sequence: Sequence, num_computed: int, last_step: int) -> None:
        """Gives the sequence a row."""
        row = sequence.row = self.free.pop()
        group = sequence.group
        self.sequences[row] = sequence
        self.num_computed[row] = num_computed
        self.num_tokens_sent[row] = 0
        self.last_step[row] = last_step
        self.tokens[row] = sequence.tokens
        self.stop_bits[row] = sum({1 << token % 64 for token in group.stop_token_ids})
        self.request[row] = group.request
        self.tenant[row] = group.call.tenant.index
        self.admission[row] = group.admission
        self.max_length[row] = group.max_length
        self.is_beam[row] = sequence.is_beam
        self.is_sampled[row] = not sequence.is_beam and sequence.num_scored is None
        self.is_steered[row] = group.has_grammar or bool(group.forced)
        self.update(sequence)

    def update(self, sequence: Sequence) -> None:
        """Copies the fields that its request may have changed."""
        if (row := sequence.row) != NO_ROW:
            self.answer[row] = sequence.index
            self.num_tokens[row] = len(sequence.tokens)
            self.last_token[row] = sequence.tokens[-1]
            self.is_runnable[row] = sequence.mask is not None or not sequence.group.has_grammar
            self.is_watched[row] = sequence.is_watched
            self.note_draft(sequence)

    def note_draft(self, sequence: Sequence) -> None:
        self.has_draft[sequence.row] = has_draft = bool(sequence.draft and sequence.draft.tokens)
        self.needs_result[sequence.row] = (
            has_draft or sequence.group.has_grammar or sequence.is_beam or sequence.sampling.bans_runs
        )

    def append(self, rows: Ints, tokens: Ints) -> list[int]:
        """Gives these rows their sampled tokens, in order. Returns the rows whose last is a stop token."""
        np.add.at(self.num_tokens, rows, np.int32(1))
        self.last_token[rows] = tokens
        deque(map(array.append, self.tokens[rows].tolist(), tokens.tolist()), 0)  # a loop, at half the cost
        may_stop = self.stop_bits[rows] >> (tokens % 64).astype(np.uint64) & np.uint64(1)
        sequences = self.sequences[rows[may_stop.astype(bool)]]
        return [each.row for each in sequences if each.tokens[-1] in each.group.stop_token_ids]

    def release(self, sequence: Sequence) -> None:
        row, sequence.row = sequence.row, NO_ROW
        self.sequences[row] = self.tokens[row] = None
        self.epoch[row] += 1
        self.is_runnable[row] = self.needs_result[row] = False
        self.free.append(row)
