"""Which KV blocks and recurrent states each sequence holds, and which prefixes can be reused.

A sequence has a block table for each entry of `windows`. A table with a window takes its blocks a step ahead, and frees
those behind the window. A recurrent layer's state cannot be cut back to a prefix, so the prefix cache keeps copies of
states: at the last whole block of each prompt, and where a prompt leaves the cached blocks of an earlier one.
"""

from typing import NamedTuple

from manylora.cluster.scheduling.blocks import BlockPool
from manylora.cluster.scheduling.sequence import NO_STATE, Sequence
from manylora.cluster.scheduling.step import StepBuilder
from manylora.protocol.commands import BLOCK_TOKENS, blocks_for, most_blocks
from manylora.protocol.messages import CoreConfig

_MISSING = -1


class Prefix(NamedTuple):
    """The start of a sequence that need not be computed."""

    num_tokens: int
    tables: list[list[int]]  # entries behind a table's window mean nothing
    state: int  # to be copied, or NO_STATE
    num_blocks_published: int
    num_shared_tokens: int = 0  # how far it would reach if it needed only the tables that have no window


class KVCache:
    def __init__(self, config: CoreConfig) -> None:
        self.blocks = BlockPool(config.num_blocks, config.max_idle_blocks)
        self.states = BlockPool(config.num_states, config.max_idle_states)
        self.windows = config.windows
        self._suffixes = [b"\0" * table for table in range(len(self.windows))]  # tell the tables' hashes apart
        self._step_tokens = config.max_step_tokens
        self._spare_states = config.num_states - config.max_rows
        self._saving: dict[bytes, int] = {}  # by hash: the states that the step being planned will fill

    def clear(self) -> None:
        self.blocks.clear()
        self.states.clear()
        self._saving = {}

    def most_blocks(self, tokens: int) -> int:
        return most_blocks(tokens, self.windows, self._step_tokens)

    def first_blocks(self, position: int) -> list[int]:
        """Returns, for each table, the index of the first block that a query at this position reads."""
        return [max(0, position + 1 - window) // BLOCK_TOKENS if window else 0 for window in self.windows]

    def blocks_of(self, tables: list[list[int]], position: int) -> list[int]:
        """Returns those blocks of the tables that queries from this position on read."""
        blocks: list[int] = []
        for table, first in zip(tables, self.first_blocks(position), strict=True):
            blocks += table[first:]
        return blocks

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """Returns the sequence's longest cached prefix that ends before its first output."""
        shared = sequence.first_output // BLOCK_TOKENS
        for table in (table for table, window in enumerate(self.windows) if not window):
            shared = next((index for index in range(shared) if self._find(sequence, table, index) == _MISSING), shared)
        end = shared
        while (gap := self._last_gap(sequence, end)) is not None:
            end = gap
        tables = [[self._find(sequence, table, index) for index in range(end)] for table in range(len(self.windows))]
        state = self.states.find(sequence.block_hash(end - 1)) if end else None
        return Prefix(end * BLOCK_TOKENS, tables, NO_STATE if state is None else state, end, shared * BLOCK_TOKENS)

    def prefix_from(self, parent: Sequence, num_computed: int, child: Sequence) -> Prefix:
        """Returns what a fork can take over, which is the parent's own unless the parent has moved past it."""
        position = min(len(child.tokens) - 1, num_computed)
        has_freed_blocks = self.first_blocks(parent.window_position) > self.first_blocks(position)
        has_later_state = self.states.size and position < num_computed
        lacks_room = position % BLOCK_TOKENS and self.blocks.free < len(self.windows)  # for a copy of the last blocks
        if has_freed_blocks or has_later_state or lacks_room:
            self.publish(parent, num_computed)
            return self.find_prefix(child)
        child.hashes = parent.hashes[: position // BLOCK_TOKENS]
        tables = [table[: blocks_for(position)] for table in parent.tables]
        return Prefix(position, tables, parent.state, min(position // BLOCK_TOKENS, parent.num_blocks_published))

    def hold(self, sequence: Sequence, prefix: Prefix) -> int:
        """Keeps the prefix for the sequence until `start`. Returns how many blocks the sequence holds after that."""
        whole = prefix.num_tokens // BLOCK_TOKENS
        sequence.tables = [table[:whole] for table in prefix.tables]
        sequence.window_position = prefix.num_tokens
        sequence.num_blocks_published = prefix.num_blocks_published
        self.blocks.hold(blocks := self.blocks_of(sequence.tables, prefix.num_tokens))
        self.states.hold([prefix.state] if prefix.state != NO_STATE else [])
        return len(blocks) + len(self.windows) * (prefix.num_tokens % BLOCK_TOKENS > 0)

    def start(self, sequence: Sequence, prefix: Prefix, step: StepBuilder) -> None:
        """Gives the sequence its own copies of the prefix's state and of its partly filled blocks."""
        for own, theirs in zip(sequence.tables, prefix.tables, strict=True):
            if len(own) < len(theirs):
                own.append(self.blocks.allocate())
                step.copies.append((theirs[-1], own[-1]))
        if self.states.size:
            self.states.release([prefix.state] if prefix.state != NO_STATE else [])
            sequence.state = self.states.allocate()
            if prefix.state != NO_STATE:
                step.state_copies.append((prefix.state, sequence.state))
            sequence.save_points = {prefix.num_shared_tokens, sequence.first_output // BLOCK_TOKENS * BLOCK_TOKENS}

    def slide(self, sequence: Sequence, num_computed: int) -> int:
        """Frees the blocks that have left their windows. Returns how many those are."""
        passed: list[int] = []
        firsts = zip(self.first_blocks(sequence.window_position), self.first_blocks(num_computed), strict=True)
        for table, (old, new) in zip(sequence.tables, firsts, strict=True):
            passed += table[old:new]
        if passed:
            self.publish(sequence, num_computed)
            self.blocks.release(passed)
        sequence.window_position = num_computed
        return len(passed)

    def lacking(self, sequence: Sequence, length: int) -> list[int]:
        """Returns how many more blocks each table needs for a sequence that is to have `length` tokens."""
        ahead = min(length, sequence.window_position + self._step_tokens)
        sizes = zip(sequence.tables, self.windows, strict=True)
        return [max(0, blocks_for(ahead if window else length) - len(table)) for table, window in sizes]

    def publish(self, sequence: Sequence, num_computed: int) -> None:
        """Enters the sequence's full blocks in the prefix cache.

        A layer stores the whole step's KV before it attends, so even other rows of the same step may read them.
        """
        full = min(num_computed, len(sequence.tokens)) // BLOCK_TOKENS
        if full > sequence.num_blocks_published:
            tables = zip(sequence.tables, self.first_blocks(sequence.window_position), self._suffixes, strict=True)
            for table, first, suffix in tables:
                for index in range(max(first, sequence.num_blocks_published), full):
                    self.blocks.publish(table[index], sequence.block_hash(index) + suffix)
            sequence.num_blocks_published = full

    def save_states(self, sequence: Sequence, start: int, end: int, step: StepBuilder) -> None:
        """Has the ranks copy the sequence's state at those of its save points that tokens `start` to `end` reach."""
        for point in sorted(point for point in sequence.save_points if start < point <= end):
            digest = sequence.block_hash(point // BLOCK_TOKENS - 1)
            is_new = digest not in self._saving and self.states.find(digest) is None
            if is_new and len(self._saving) < self._spare_states:
                self._saving[digest] = self.states.allocate()
                step.state_saves.append((sequence.row, point - 1, self._saving[digest]))

    def save_draft_states(self, sequence: Sequence, position: int, count: int, step: StepBuilder) -> int:
        """Has the ranks keep the state before each of `count` drafted tokens. Returns for how many there is room."""
        if not self.states.size:
            return count
        count = min(count, self._spare_states - len(self._saving))
        self._spare_states -= count
        sequence.draft_states = [self.states.allocate() for _ in range(count)]
        step.state_saves += ((sequence.row, position + i, state) for i, state in enumerate(sequence.draft_states))
        return count

    def roll_back(self, sequence: Sequence, num_accepted: int, step: StepBuilder) -> None:
        """Undoes a draft's rejected tokens. Their KV needs nothing, since it is written again before it is read."""
        if num_accepted < len(sequence.draft_states):
            step.state_copies.append((sequence.draft_states[num_accepted], sequence.state))
        self._free_draft_states(sequence)

    def _free_draft_states(self, sequence: Sequence) -> None:
        self.states.release(sequence.draft_states)
        self._spare_states += len(sequence.draft_states)
        sequence.draft_states = []

    def publish_states(self) -> None:
        """Call once a step is planned. Only later steps can use its saved states, since a step's copies come first."""
        while self._saving:
            digest, state = self._saving.popitem()
            self.states.publish(state, digest)
            self.states.release([state])

    def free(self, sequence: Sequence, num_computed: int) -> int:
        """Frees all that the sequence holds. Returns the number of blocks."""
        self.publish(sequence, num_computed)
        self.blocks.release(blocks := self.blocks_of(sequence.tables, sequence.window_position))
        self.states.release([sequence.state] if self.states.size else [])
        self._free_draft_states(sequence)
        sequence.tables = []
        return len(blocks)

    def _find(self, sequence: Sequence, table: int, index: int) -> int:
        block = self.blocks.find(sequence.block_hash(index) + self._suffixes[table])
        return _MISSING if block is None else block

    def _last_gap(self, sequence: Sequence, end: int) -> int | None:
        """Returns the last block before `end` that a prefix of that many blocks lacks, in a window or as a state."""
        if end and self.states.size and self.states.find(sequence.block_hash(end - 1)) is None:
            return end - 1
        firsts = {
            table: first for table, first in enumerate(self.first_blocks(end * BLOCK_TOKENS)) if self.windows[table]
        }
        for index in reversed(range(min(firsts.values(), default=end), end)):
            if any(
                index >= first and self._find(sequence, table, index) == _MISSING for table, first in firsts.items()
            ):
                return index
        return None
