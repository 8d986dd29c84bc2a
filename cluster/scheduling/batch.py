"""The running groups, and the rows and KV blocks that they hold.

The policy says who is preempted when room runs out. A preempted group gives up its rows, its blocks and its outputs in
flight, and waits at the front of its call's claims. The prefix cache usually gives most of its blocks back.
"""

import numpy as np

from manylora.cluster.scheduling.adapter_cache import AdapterCache
from manylora.cluster.scheduling.kv_cache import KVCache, Prefix
from manylora.cluster.scheduling.policy import Policy
from manylora.cluster.scheduling.rows import RowTable
from manylora.cluster.scheduling.sequence import NO_ROW, Sequence, SequenceGroup
from manylora.cluster.scheduling.shares import BLOCKS, ROWS, Claim
from manylora.cluster.scheduling.step import StepBuilder
from manylora.protocol.commands import BLOCK_TOKENS, OpenRow, Sampling, blocks_for
from manylora.protocol.messages import CoreConfig


class Batch:
    def __init__(self, config: CoreConfig, adapters: AdapterCache, policy: Policy) -> None:
        self._max_rows = config.max_rows
        self._max_tokens = config.max_step_tokens
        self._adapters = adapters
        self._policy = policy
        self._waiting = policy.needing_rows
        self.kv = KVCache(config)
        self.pool = self.kv.blocks
        self._slides = any(config.windows)
        self.rows = RowTable(config.max_rows)
        self.running: dict[SequenceGroup, None] = {}  # in order of admission
        self.reserved_rows = 0
        self.preemptions = 0
        self.next_step = StepBuilder()  # gathers what the ranks have yet to be told
        self.num_steps = 0  # before that one
        self._free_source_rows = list(range(config.max_rows, 2 * config.max_rows))[::-1]
        self._admissions = 0

    def widest_group(self, length: int, source_length: int) -> int:
        """How many sequences of this length a group may have, so that alone it can always run to its end."""
        room = self.pool.size - blocks_for(source_length)
        blocks = self.kv.most_blocks(length - 1)  # the last token has no KV
        return min(self._max_rows, self._max_tokens, room // blocks)

    def most_siblings(self, length: int, source_length: int) -> int:
        """How many sampled answers to put in a group. Several groups fill the batch, so that one can give way."""
        return min(self.widest_group(length, source_length), max(1, self._max_rows // 4))

    def find_room(self, group: SequenceGroup) -> list[Prefix] | None:
        """If the group fits, perhaps after others have given way, returns each sequence's cached prefix."""
        while self.reserved_rows + group.width > self._max_rows:
            if not self._displace_for(group, ROWS, group.width):
                return None
        prefixes = [self.kv.find_prefix(sequence) for sequence in group.sequences]
        hits = [block for prefix in prefixes for block in self.kv.blocks_of(prefix.tables, prefix.num_tokens)]
        total = sum(self.kv.most_blocks(len(each.tokens)) for each in group.sequences) + blocks_for(len(group.source))
        while True:
            idle = {block for block in hits if not self.pool.is_held(block)}
            spare = self.reserved_rows * len(self.kv.windows)  # a block per running row and table avoids thrashing
            if total - len(hits) + len(idle) + spare <= self.pool.free:
                return prefixes
            if not self._displace_for(group, BLOCKS, total):
                return None

    def admit(self, group: SequenceGroup, prefixes: list[Prefix]) -> None:
        """Starts a group. Tables without a window take blocks for all its known tokens at once."""
        self._waiting.remove(group)
        self.running[group] = None
        self.reserved_rows += group.width
        self._policy.start(group, self.num_steps, len(group.sequences[0].tokens) - prefixes[0].num_tokens)
        self._policy.charge(group, -max(0, group.num_paid_tokens - sum(each.num_tokens for each in prefixes)))
        group.admission = self._admissions = self._admissions + 1
        if group.num_cached_tokens is None:
            group.num_cached_tokens = prefixes[0].num_tokens
            group.sequences[0].tokens = group.sequences[0].tokens[:]
        self._start(group.sequences, prefixes, self.num_steps)
        if group.source:
            self._encode(group)
        for sequence in group.sequences:
            self.grow(sequence, len(sequence.tokens))

    def finish(self, sequence: Sequence) -> None:
        """Ends one sequence, and frees its row and its blocks."""
        self._free(sequence)
        sequence.group.sequences.remove(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Adds a sibling whose tokens, but for the last, are a prefix of the parent's.

        The child shares the parent's full blocks, and copies the rest. Failing that, it starts from the prefix cache.
        """
        parent.group.sequences.append(child)
        assert len(parent.group.sequences) <= parent.group.width
        if parent.row != NO_ROW:
            prefix = self.kv.prefix_from(parent, int(self.rows.num_computed[parent.row]), child)
            self._start([child], [prefix], self.rows.last_step[parent.row])

    def preempt(self, group: SequenceGroup) -> None:
        group.num_paid_tokens = len(group.source) + sum(int(self.rows.num_computed[s.row]) for s in group.sequences)
        self.stop(group)
        self._waiting.add(group, first=True)

    def displace(self, claim: Claim) -> None:
        """Preempts a claim for another's sake, if it is running."""
        if isinstance(claim, SequenceGroup) and claim in self.running:
            self.preempt(claim)
            self.preemptions += 1

    def stop(self, group: SequenceGroup) -> None:
        """Frees all that a running group holds."""
        for sequence in group.sequences:
            self._free(sequence)
        del self.running[group]
        self.reserved_rows -= group.width
        self._policy.stop(group)
        if group.source_row != NO_ROW:
            self.pool.release(group.source_blocks)
            self._policy.hold(group, BLOCKS, -len(group.source_blocks))
            self._free_source_rows.append(group.source_row)
            group.source_blocks, group.source_row = [], NO_ROW

    def grow(self, sequence: Sequence, length: int) -> None:
        """Gives the sequence the blocks to go on towards `length` tokens. That may preempt groups, its own included."""
        if sequence.row == NO_ROW:
            return
        if self._slides and (freed := self.kv.slide(sequence, int(self.rows.num_computed[sequence.row]))):
            self._policy.hold(sequence.group, BLOCKS, -freed)
        lacking = self.kv.lacking(sequence, length)
        missing = sum(lacking)
        while sequence.row != NO_ROW and missing > self.pool.free:
            self.displace(self._policy.victim_of_growth(next(reversed(self.running)), self.num_steps))
        if sequence.row != NO_ROW and missing:
            self._policy.hold(sequence.group, BLOCKS, missing)
            for table, count in zip(sequence.tables, lacking, strict=True):
                for _ in range(count):
                    table.append(self.pool.allocate())

    def plan_draft(self, sequence: Sequence, limit: int) -> bool:
        """Plans a decoding row's token with up to `limit` of its draft. False if there is no room to spare for that."""
        assert sequence.draft is not None
        position, count = len(sequence.tokens) - 1, min(limit, len(sequence.draft.tokens))
        if count <= 0:
            return False
        self.grow(sequence, position + 1)  # takes nothing, but moves the windows up
        if sum(self.kv.lacking(sequence, position + 1 + count)) > self.pool.free:
            return False
        if not (count := self.kv.save_draft_states(sequence, position, count, self.next_step)):
            return False
        self.grow(sequence, position + 1 + count)
        self.send_blocks(sequence)
        self.publish(sequence)
        self.next_step.add_draft(sequence.row, position, sequence.tokens[-1], sequence.draft.tokens[:count])
        self.rows.num_computed[sequence.row] = position + 1 + count
        self.rows.last_step[sequence.row] = self.num_steps
        return True

    def send_blocks(self, sequence: Sequence) -> None:
        """Tells the ranks of the sequence's new blocks, and of the sequence itself if it is new to them."""
        row, group, step = sequence.row, sequence.group, self.next_step
        num_sent, count = int(self.rows.num_tokens_sent[row]) // BLOCK_TOKENS, min(map(len, sequence.tables))
        if not num_sent:
            history = np.array(sequence.tokens if sequence.sampling.needs_history else [], np.int32)
            source = (group.source_row, len(group.source)) if group.source else (0, 0)
            slot = self._adapters.slot(group.adapter)
            step.opened.append(OpenRow(row, slot, sequence.sampling, history, source, sequence.state))
        for number, first in enumerate(self.kv.first_blocks(sequence.window_position)):
            for index in range(max(num_sent, first), count):
                step.new_blocks += (number, row, index, sequence.tables[number][index])
        self.rows.num_tokens_sent[row] = count * BLOCK_TOKENS

    def publish(self, sequence: Sequence) -> None:
        self.kv.publish(sequence, int(self.rows.num_computed[sequence.row]))

    def _start(self, sequences: list[Sequence], prefixes: list[Prefix], last_step: int) -> None:
        """Gives each sequence a row. All prefixes are held first, or one's new state might replace another's."""
        for sequence, prefix in zip(sequences, prefixes, strict=True):
            self._policy.hold(sequence.group, BLOCKS, self.kv.hold(sequence, prefix))
        for sequence, prefix in zip(sequences, prefixes, strict=True):
            self.kv.start(sequence, prefix, self.next_step)
            self.rows.take(sequence, prefix.num_tokens, last_step)

    def _displace_for(self, group: SequenceGroup, resource: int, need: int) -> bool:
        """Preempts one group in favour of this one, if the policy names one that is not in the step being planned."""
        victim = self._policy.victim(group, resource, need, self.num_steps)
        if not isinstance(victim, SequenceGroup):
            return False
        if any(self.rows.last_step[sequence.row] == self.num_steps for sequence in victim.sequences):
            return False
        self.displace(victim)
        group.times_overtaken = self._max_rows  # so that the victim does not take the room back
        return True

    def _encode(self, group: SequenceGroup) -> None:
        """Plans the encoder's pass over the group's source, on a row and blocks of its own."""
        step, length = self.next_step, len(group.source)
        group.source_row = row = self._free_source_rows.pop()
        group.source_blocks = [self.pool.allocate() for _ in range(blocks_for(length))]
        self._policy.hold(group, BLOCKS, len(group.source_blocks))
        self._policy.charge(group, length)
        slot = self._adapters.slot(group.adapter)
        step.opened.append(OpenRow(row, slot, Sampling(prompt_length=length), np.zeros(0, np.int32)))
        for index, block in enumerate(group.source_blocks):
            step.new_blocks += (0, row, index, block)
        step.sources.append((row, 0, length, 0))
        step.source_tokens += group.source

    def _free(self, sequence: Sequence) -> None:
        if sequence.row != NO_ROW:
            freed = self.kv.free(sequence, int(self.rows.num_computed[sequence.row]))
            self._policy.hold(sequence.group, BLOCKS, -freed)
            self.rows.release(sequence)

    def reset(self) -> None:
        """Preempts everything and empties the prefix cache."""
        for group in reversed(list(self.running)):
            self.preempt(group)
        self.kv.clear()
        self.next_step = StepBuilder()
