"""Decides what each step computes. It holds no tensors and does no I/O.

A sequence is a list of known tokens and a count of computed ones. Prefill, decoding and recomputing after a
preemption all just close the gap between the two. Groups run in order of admission. When a block is needed and none is
free, the youngest group is preempted: it gives up its blocks and its outputs in flight, and waits at the front of the
queue. The prefix cache usually gives most of its blocks back.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.adapter_cache import AdapterCache
from manylora.cluster.scheduling.blocks import BlockPool
from manylora.cluster.scheduling.rows import RowTable
from manylora.cluster.scheduling.sequence import NO_ROW, Sequence, SequenceGroup
from manylora.cluster.scheduling.step import ScheduledStep, StepBuilder
from manylora.protocol.commands import BLOCK_TOKENS, LAST_SAMPLE, OpenRow, Sampling, blocks_for
from manylora.protocol.messages import CoreConfig

_SMALLEST_PREFILL = 32  # a smaller share of a prompt is not worth a pass over the weights
_PREFILL_ROUNDS = 3  # a busy pipeline spreads a new prompt over this many rounds of its micro-batches


def _has_masks(group: SequenceGroup) -> bool:
    return not group.has_grammar or all(sequence.mask is not None for sequence in group.sequences)


class Scheduler:
    def __init__(self, config: CoreConfig, adapters: AdapterCache) -> None:
        # Asynchronous ranks get one more step than they have stages, which hides the core's own time. With one stage,
        # the next step is sent before this one's tokens are known, and the rank fills them in. With several, the
        # running rows are split into one more micro-batch than there are stages.
        stages = config.num_stages
        self._runs_ahead = config.is_asynchronous and stages == 1
        self._micro_batches = stages + 1 if config.is_asynchronous and stages > 1 else stages
        self._max_rows = config.max_rows
        self._max_tokens = config.max_step_tokens
        self._adapters = adapters
        self.pool = BlockPool(config.num_blocks, config.max_idle_blocks)
        self.rows = RowTable(config.max_rows)
        self.waiting = deque[SequenceGroup]()  # each has room for its adapter, which may still be loading
        self.running: dict[SequenceGroup, None] = {}  # in order of admission
        self.in_flight = deque[ScheduledStep]()
        self.preemptions = 0
        self._free_source_rows = list(range(config.max_rows, 2 * config.max_rows))[::-1]
        self._reserved_rows = 0
        self._admissions = 0
        self._steps = 0
        self._next = StepBuilder()

    def widest_group(self, length: int, source_length: int) -> int:
        """How many sequences of this length a group may have, so that alone it can always run to its end."""
        room = self.pool.size - blocks_for(source_length)
        return min(self._max_rows, self._max_tokens, room // blocks_for(length - 1))  # the last token has no KV

    def admissible(self) -> Iterator[SequenceGroup]:
        """The waiting groups whose adapters the ranks hold, in order."""
        return (group for group in self.waiting if self._adapters.is_ready(group.adapter))

    def remove(self, group: SequenceGroup) -> None:
        """Takes out a group that is running or waiting."""
        if group in self.running:
            self._stop_running(group)
        else:
            self.waiting.remove(group)

    def finish(self, sequence: Sequence) -> None:
        """Ends one sequence, and frees its row and its blocks."""
        self._free(sequence)
        sequence.group.sequences.remove(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Adds a sibling whose tokens, but for the last, are a prefix of the parent's.

        The child shares the parent's full blocks, and copies a partly filled one if there is room.
        """
        parent.group.sequences.append(child)
        assert len(parent.group.sequences) <= parent.group.width
        if parent.row == NO_ROW:
            return
        full, tail = divmod(min(len(child.tokens) - 1, int(self.rows.num_computed[parent.row])), BLOCK_TOKENS)
        child.blocks = parent.blocks[:full]
        child.hashes = parent.hashes[:full]
        child.num_blocks_published = min(full, parent.num_blocks_published)
        self.pool.hold(child.blocks)
        num_computed = full * BLOCK_TOKENS
        if tail and self.pool.free:
            child.blocks.append(self.pool.allocate())
            self._next.copies.append((parent.blocks[full], child.blocks[full]))
            num_computed += tail
        self.rows.take(child, num_computed, self.rows.last_step[parent.row])

    def preempt(self, group: SequenceGroup) -> None:
        self._stop_running(group)
        self.waiting.appendleft(group)

    def reset(self) -> None:
        """Preempts everything and empties the prefix cache, for new ranks that hold no KV."""
        for group in reversed(list(self.running)):
            self.preempt(group)
        self.pool.clear()
        self.in_flight.clear()
        self._next = StepBuilder()

    def schedule(self, admissible: Iterable[SequenceGroup]) -> ScheduledStep | None:
        """Plans the next step, unless the pipeline is full or there is nothing to compute."""
        if self._is_full():
            return None
        newcomers = list(islice(filter(_has_masks, admissible), self._max_rows - self._reserved_rows))
        preemptions = self.preemptions
        decoding, prefilling = self._runnable_rows()
        self._decode(decoding)
        step = self._next
        if prefilling or newcomers:
            limit = min(self._max_tokens, step.num_tokens + self._prefill_share(prefilling, newcomers))
            for sequence in prefilling:
                self._prefill(sequence, limit)
            for group in newcomers:
                if step.num_tokens >= limit or self.preemptions > preemptions or not self._admit(group):
                    break
                for sequence in group.sequences:
                    self._prefill(sequence, limit)
        if not step.num_tokens:
            return None
        self._next = StepBuilder()
        self._steps += 1
        self.in_flight.append(step.build(self.rows))
        return self.in_flight[-1]

    def _is_full(self) -> bool:
        if self._runs_ahead and len(self.in_flight) == 1:
            # A row that needs its last result cannot run ahead. If the others did, it would miss every other step.
            return bool(self.rows.needs_result.any())
        return len(self.in_flight) >= self._micro_batches

    def _runnable_rows(self) -> tuple[NDArray[np.intp], list[Sequence]]:
        """The rows that have one token to compute, and the sequences that have more. All get the blocks for that."""
        rows = self.rows
        gaps = rows.num_tokens - rows.num_computed
        has_work = gaps > 0
        if self._runs_ahead:  # the token is still in flight
            has_work |= (gaps == 0) & ~rows.needs_result & (rows.num_computed + 1 < rows.max_length)
        active = (has_work & rows.is_runnable).nonzero()[0]
        if not len(active):
            return active, []
        lengths = np.maximum(rows.num_tokens[active], rows.num_computed[active] + 1)
        short = (lengths > rows.num_tokens_sent[active]).nonzero()[0]
        if len(short):  # before anything is planned, since this may preempt any group
            for sequence, length in zip(rows.sequences[active[short]].tolist(), lengths[short].tolist(), strict=True):
                self._grow(sequence, length)
            active = active[rows.is_runnable[active]]
        has_prompt = gaps[active] > 1
        prefilling: list[Sequence] = rows.sequences[active[has_prompt]].tolist()
        return active[~has_prompt], sorted(prefilling, key=lambda sequence: sequence.group.admission)

    def _decode(self, runnable: NDArray[np.intp]) -> None:
        """Plans one token each for a micro-batch of these rows, taking those first that have waited longest."""
        if not len(runnable):
            return
        rows = self.rows
        ordered = runnable[np.lexsort((rows.admission[runnable], rows.last_step[runnable]))]
        # Filling each step greedily would leave the other stages idle. A group's rows stay together.
        count = -(-self._reserved_rows // self._micro_batches)
        while count < len(ordered) and rows.admission[ordered[count]] == rows.admission[ordered[count - 1]]:
            count += 1
        chosen = ordered[: min(count, self._max_tokens)].astype(np.int32)
        positions = rows.num_computed[chosen]
        for sequence in rows.sequences[chosen[positions >= rows.num_tokens_sent[chosen]]].tolist():
            self._send_blocks(sequence)
            self._publish(sequence)
        tokens = np.where(positions < rows.num_tokens[chosen], rows.last_token[chosen], np.int32(LAST_SAMPLE))
        self._next.add_decodes(chosen, positions, tokens)
        rows.num_computed[chosen] = positions + 1
        rows.last_step[chosen] = self._steps

    def _prefill(self, sequence: Sequence, limit: int) -> None:
        """Plans as many of the sequence's tokens as keep the step within `limit` tokens."""
        rows, row = self.rows, sequence.row
        start = int(rows.num_computed[row])
        end = min(len(sequence.tokens), start + limit - self._next.num_tokens)
        if end > start and rows.is_runnable[row]:
            self._send_blocks(sequence)
            num_outputs = max(0, end - max(start, sequence.first_output))
            self._next.add_chunk(row, start, sequence.tokens[start:end], num_outputs)
            rows.num_computed[row] = end
            rows.last_step[row] = self._steps
            self._publish(sequence)

    def _prefill_share(self, prefilling: list[Sequence], newcomers: list[SequenceGroup]) -> int:
        """How many prompt tokens the next step should have."""
        gaps = [len(sequence.tokens) - int(self.rows.num_computed[sequence.row]) for sequence in prefilling]
        gaps += [len(sequence.tokens) for group in newcomers for sequence in group.sequences]
        backlog = sum(gaps)
        if self._micro_batches > 1 and 2 * self._next.num_tokens * self._micro_batches > self._max_rows:
            # All stages wait for a step that is larger than the others, so a busy pipeline takes prompts in slowly.
            return max(_SMALLEST_PREFILL, backlog // (_PREFILL_ROUNDS * self._micro_batches))
        backlog += sum(step.num_prompt_tokens for step in self.in_flight)
        return max(_SMALLEST_PREFILL, -(-backlog // self._micro_batches))

    def _admit(self, group: SequenceGroup) -> bool:
        """Starts a group if there is room. It takes blocks for all its known tokens, so only decoding ever preempts."""
        if self._reserved_rows + group.width > self._max_rows:
            return False
        if self._next.sources and len(self._next.source_tokens) + len(group.source) > self._max_tokens:
            return False  # the encoder takes a source whole, so a long one has a step to itself
        hits = [self._cached_blocks(sequence) for sequence in group.sequences]
        needed = sum(blocks_for(len(sequence.tokens)) for sequence in group.sequences) - sum(map(len, hits))
        needed += len({block for blocks in hits for block in blocks if not self.pool.is_held(block)})
        needed += blocks_for(len(group.source))
        if needed + self._reserved_rows > self.pool.free:  # a spare block per running row avoids thrashing
            return False
        self.waiting.remove(group)
        self.running[group] = None
        self._reserved_rows += group.width
        group.admission = self._admissions = self._admissions + 1
        if group.num_cached_tokens is None:
            group.num_cached_tokens = len(hits[0]) * BLOCK_TOKENS
        for sequence, blocks in zip(group.sequences, hits, strict=True):
            self.pool.hold(blocks)
            sequence.blocks = blocks
            sequence.num_blocks_published = len(blocks)
            self.rows.take(sequence, len(blocks) * BLOCK_TOKENS, self._steps)
        if group.source:
            self._encode(group)
        for sequence in group.sequences:
            self._grow(sequence, len(sequence.tokens))
        return True

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        for index in range(sequence.first_output // BLOCK_TOKENS):
            if (block := self.pool.find(sequence.block_hash(index))) is None:
                break
            blocks.append(block)
        return blocks

    def _encode(self, group: SequenceGroup) -> None:
        """Plans the encoder's pass over the group's source, on a row and blocks of its own."""
        step, length = self._next, len(group.source)
        group.source_row = row = self._free_source_rows.pop()
        group.source_blocks = [self.pool.allocate() for _ in range(blocks_for(length))]
        slot = self._adapters.slot(group.adapter)
        step.opened.append(OpenRow(row, slot, Sampling(prompt_length=length), np.zeros(0, np.int32)))
        for index, block in enumerate(group.source_blocks):
            step.new_blocks += (row, index, block)
        step.sources.append((row, 0, length, 0))
        step.source_tokens += group.source

    def _grow(self, sequence: Sequence, length: int) -> None:
        """Gives the sequence blocks for `length` tokens. That may preempt groups, its own included."""
        missing = blocks_for(length) - len(sequence.blocks)
        while sequence.row != NO_ROW and missing > self.pool.free:
            self.preempt(next(reversed(self.running)))
            self.preemptions += 1
        if sequence.row != NO_ROW:
            for _ in range(missing):
                sequence.blocks.append(self.pool.allocate())

    def _send_blocks(self, sequence: Sequence) -> None:
        """Tells the ranks of the sequence's new blocks, and of the sequence itself if it is new to them."""
        row, group = sequence.row, sequence.group
        num_sent = int(self.rows.num_tokens_sent[row]) // BLOCK_TOKENS
        if not num_sent:
            history = np.array(sequence.tokens if sequence.sampling.needs_history else [], np.int32)
            source = (group.source_row, len(group.source)) if group.source else (0, 0)
            self._next.opened.append(
                OpenRow(row, self._adapters.slot(group.adapter), sequence.sampling, history, source)
            )
        for index in range(num_sent, len(sequence.blocks)):
            self._next.new_blocks += (row, index, sequence.blocks[index])
        self.rows.num_tokens_sent[row] = len(sequence.blocks) * BLOCK_TOKENS

    def _publish(self, sequence: Sequence) -> None:
        """Enters the sequence's full blocks in the prefix cache.

        A layer stores the whole step's KV before it attends, so even other rows of the same step may read them.
        """
        full = min(int(self.rows.num_computed[sequence.row]), len(sequence.tokens)) // BLOCK_TOKENS
        for index in range(sequence.num_blocks_published, full):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
        sequence.num_blocks_published = full

    def _free(self, sequence: Sequence) -> None:
        if sequence.row != NO_ROW:
            self._publish(sequence)
            self.pool.release(sequence.blocks)
            self.rows.release(sequence)
            sequence.blocks = []

    def _stop_running(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self._free(sequence)
        del self.running[group]
        self._reserved_rows -= group.width
        if group.source_row != NO_ROW:
            self.pool.release(group.source_blocks)
            self._free_source_rows.append(group.source_row)
            group.source_blocks, group.source_row = [], NO_ROW
