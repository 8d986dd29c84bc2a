"""A step while it is being planned, and then while it is in flight."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.blocks import Tokens
from manylora.cluster.scheduling.rows import RowTable
from manylora.cluster.scheduling.shares import Claim
from manylora.protocol.commands import SAMPLE, Ints, OpenRow, Step


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    """A command for the ranks, with what the core needs in order to place its outputs."""

    command: Step
    epochs: NDArray[np.int64]  # of each segment's row
    output_rows: Ints
    output_positions: Ints
    output_epochs: NDArray[np.int64]
    num_prompt_tokens: int
    drafts: dict[int, tuple[int, ...]]  # by the index of the output that checks the first of these tokens


@dataclass
class StepBuilder:
    """Gathers the fields of a Step. Forks add their copies to it between one step and the next."""

    opened: list[OpenRow] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    state_saves: list[tuple[int, int, int]] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)  # flat, which is the quickest to convert
    sources: list[tuple[int, int, int, int]] = field(default_factory=list)
    source_tokens: list[int] = field(default_factory=list)
    num_tokens: int = 0
    num_prompt_tokens: int = 0
    _drafts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by row
    first_to_answer: Claim | None = None  # the first whose prompt ends in this step
    _parts: list[tuple[Ints, Ints, Ints, Ints]] = field(default_factory=list)  # segments, tokens, and outputs

    def add_decodes(self, rows: Ints, positions: Ints, tokens: Ints) -> None:
        """Adds one token, and its output, for each of these rows. They come before the step's chunks."""
        segments = np.ones((len(rows), 4), np.int32)
        segments[:, 0], segments[:, 1] = rows, positions
        self._parts.insert(0, (segments, tokens, rows, positions))
        self.num_tokens += len(rows)

    def add_chunk(self, row: int, start: int, tokens: Tokens, num_outputs: int) -> None:
        """Adds a run of one row's tokens, of which the last `num_outputs` give outputs."""
        segment = np.array([(row, start, len(tokens), num_outputs)], np.int32)
        positions = np.arange(start + len(tokens) - num_outputs, start + len(tokens), dtype=np.int32)
        self._parts.append((segment, np.array(tokens, np.int32), np.full(num_outputs, row, np.int32), positions))
        self.num_tokens += len(tokens)
        self.num_prompt_tokens += len(tokens)

    def add_draft(self, row: int, position: int, token: int, draft: tuple[int, ...]) -> None:
        """Adds a row's newest token and a guess at the next ones. Each gives an output."""
        self.add_chunk(row, position, array("i", (token, *draft)), 1 + len(draft))
        self.num_prompt_tokens -= 1 + len(draft)
        self._drafts[row] = draft

    def build(self, rows: RowTable) -> ScheduledStep:
        columns = zip(*self._parts, strict=True)
        segments, tokens, output_rows, positions = (
            self._parts[0] if len(self._parts) == 1 else map(np.concatenate, columns)
        )
        targets, masks = np.full(len(output_rows), SAMPLE, np.int32), {}
        for index in rows.is_steered[output_rows].nonzero()[0].tolist():
            sequence = rows.sequences[output_rows[index]]
            targets[index] = sequence.target(int(positions[index]))
            if mask := sequence.mask_at(int(positions[index])):
                masks[index] = mask
        command = Step(
            opened=tuple(self.opened),
            copies=np.array(self.copies, np.int32).reshape(-1, 2),
            new_blocks=np.array(self.new_blocks, np.int32).reshape(-1, 4),
            segments=segments,
            tokens=tokens,
            targets=targets,
            masks=masks,
            sources=np.array(self.sources, np.int32).reshape(-1, 4),
            source_tokens=np.array(self.source_tokens, np.int32),
            state_copies=tuple(self.state_copies),
            state_saves=tuple(self.state_saves),
        )
        epochs = rows.epoch[segments[:, 0]]
        drafts = {int((output_rows == row).argmax()): draft for row, draft in self._drafts.items()}
        output_epochs = rows.epoch[output_rows]
        return ScheduledStep(command, epochs, output_rows, positions, output_epochs, self.num_prompt_tokens, drafts)
