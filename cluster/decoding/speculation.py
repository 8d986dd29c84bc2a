"""Speculative decoding: a step also computes a guess at a row's next tokens, and keeps those that were right.

Sampling noise depends only on the seed, the position and the token. So the output after each drafted token is exactly
what plain decoding would give there, and a draft can change only the speed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.batch import Batch
from manylora.cluster.scheduling.sequence import Sequence
from manylora.cluster.scheduling.step import ScheduledStep
from manylora.protocol.commands import Ints, Outputs
from manylora.protocol.messages import CoreConfig, Draft

# Reading the weights takes about as long as computing this many tokens. The GPU's figure is a guess from its peaks.
_CPU_FIXED_TOKENS, _GPU_FIXED_TOKENS = 8, 200
_LEAST_ODDS = 0.3  # a token that is less likely to be right is never sent
_MOST_ODDS = 0.82  # once a batch is so full that a token would need better odds, no drafts are looked up
_DECAY = 0.9  # with each guessed token, a row's earlier ones count this much less


class Guess(NamedTuple):
    tokens: tuple[int, ...]
    evidence: float  # such as the match's length. The estimate of its odds counts this as so many right guesses


class Drafter(Protocol):
    def guess(self, sequence: Sequence, limit: int) -> Guess:
        """Returns up to `limit` tokens that may come next."""

    def remember(self, sequence: Sequence) -> None:
        """Takes note of a finished answer, for later guesses."""


@dataclass(slots=True)
class _Record:
    """How well the drafter has guessed a row's sequence, whether or not its guesses were sent."""

    epoch: int = -1
    guess: tuple[int, ...] = ()
    length: int = 0  # of the sequence at that guess
    right: float = 0
    tried: float = 0


class Speculator:
    """Gets drafts for the decoding rows, decides how much of each to send, and checks them against the outputs."""

    def __init__(self, config: CoreConfig, batch: Batch, drafter: Drafter) -> None:
        self._max_tokens = config.max_draft_tokens
        self._fixed_tokens = _GPU_FIXED_TOKENS if config.is_asynchronous else _CPU_FIXED_TOKENS
        self._batch = batch
        self.drafter = drafter
        self._records = [_Record() for _ in range(config.max_rows)]
        self.drafted = self.accepted = 0

    def settle(self, step: ScheduledStep, outputs: Outputs, is_live: NDArray[np.bool_]) -> dict[int, int]:
        """Clears `is_live` for the outputs after a wrong guess. Returns, by row, how many drafted tokens were right."""
        batch, counts = self._batch, {}
        for first, draft in step.drafts.items():
            if not is_live[first]:
                continue
            span = slice(first, first + len(draft))
            is_right = (outputs.tokens[span] == draft) & ~np.isnan(outputs.logprobs[span])
            count = counts[row := int(step.output_rows[first])] = (
                len(draft) if is_right.all() else int(is_right.argmin())
            )
            is_live[first + count + 1 : span.stop + 1] = False
            batch.rows.num_computed[row] -= len(draft) - count
            batch.kv.roll_back(batch.rows.sequences[row], count, batch.next_step)
            self.drafted += len(draft)
            self.accepted += count
        return counts

    def propose(self, going_on: Ints, ended: Ints) -> None:
        """Gives new drafts to the rows that have just got tokens, and shows the drafter those that have ended."""
        table = self._batch.rows
        for sequence in table.sequences[ended].tolist():
            self.drafter.remember(sequence)
        # A drafted token pays if its odds are better than the share of the step's time that goes to its rows' tokens.
        needed = max(_LEAST_ODDS, len(going_on) / (len(going_on) + self._fixed_tokens))
        is_open = needed <= _MOST_ODDS
        for sequence in table.sequences[going_on if is_open else going_on[table.has_draft[going_on]]].tolist():
            had_draft, sequence.draft = sequence.draft, self._draft(sequence, needed) if is_open else None
            if had_draft or sequence.draft:
                table.note_draft(sequence)

    def _draft(self, sequence: Sequence, needed: float) -> Draft | None:
        group, tokens, record = sequence.group, sequence.tokens, self._record(sequence)
        limit = min(self._max_tokens, group.max_length - len(tokens) - 1)
        guess = self.drafter.guess(sequence, limit) if limit > 0 else Guess((), 0)
        record.guess, record.length = guess.tokens, len(tokens)
        odds = (record.right + guess.evidence) / (record.tried + guess.evidence + 2)
        worthwhile = guess.tokens[: int(math.log(needed) / math.log(odds))] if odds >= needed else ()
        kept = group.before_stop(worthwhile)
        return Draft(kept, limit) if kept or (group.has_grammar and limit > 0) else None

    def _record(self, sequence: Sequence) -> _Record:
        """Returns the row's record, after comparing its last guess with the tokens that came."""
        if (record := self._records[sequence.row]).epoch != (epoch := self._batch.rows.epoch[sequence.row]):
            record = self._records[sequence.row] = _Record(int(epoch))
        for guessed, token in zip(record.guess, sequence.tokens[record.length :] if record.guess else (), strict=False):
            record.right = _DECAY * record.right + (guessed == token)
            record.tried = _DECAY * record.tried + 1
            if guessed != token:
                break
        return record
