"""Decides what each step computes. It holds no tensors and does no I/O.

Groups run in order of admission. One that needs a block when none is free preempts the youngest, which gives up its
blocks and waits at the front of the queue; the prefix cache usually gives most of them back.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice

import numpy as np

from manylora.cluster.scheduling.blocks import BlockPool
from manylora.cluster.scheduling.draft import Draft
from manylora.cluster.scheduling.residency import Residency
from manylora.cluster.scheduling.sequence import NO_ROW, Group, Sequence
from manylora.cluster.scheduling.waiting import Waiting
from manylora.protocol.commands import BLOCK_TOKENS, LAST_SAMPLE, SAMPLE, OpenRow, Sampling, blocks_for

_SMALLEST_PREFILL = 32  # a smaller share of a prompt is not worth a pass over the weights
_PREFILL_ROUNDS = 3


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        adapters: Residency,
        max_rows: int,
        max_tokens: int,
        stages: int,
        *,
        runs_ahead: bool = False,
    ) -> None:
        """With `runs_ahead`, the ranks get a plan more than they have stages, which hides the controller's own time.

        One stage gets the same rows again, and fills in their tokens itself. A pipeline's rows make a further share.
        """
        self._runs_ahead = runs_ahead and stages == 1
        self._shares = stages + (runs_ahead and stages > 1)
        self._pool, self._adapters = pool, adapters
        self._max_rows, self._max_tokens = max_rows, max_tokens
        self._waiting = Waiting(adapters, max_rows)
        self._running: dict[Group, None] = {}
        self._due: dict[Group, None] = {}  # those of them that have tokens to compute, longest waiting first
        self._free_rows = list(range(max_rows))[::-1]
        self._free_source_rows = list(range(max_rows, 2 * max_rows))[::-1]
        self._rows_kept = 0
        self._next = Draft()
        # Groups whose step failed, with the outputs that it owed them. They run one by one, until they have those.
        self._suspects: dict[Group, int] = {}
        self.in_flight: deque[Draft] = deque()
        self.preemptions = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    def widest_group(self, length: int, source_length: int = 0) -> int:
        """How many sequences of this length a group may have. Alone, any such group can run to its end."""
        room = self._pool.size - blocks_for(source_length)
        return min(self._max_rows, self._max_tokens, room // blocks_for(length - 1))  # the last token has no KV

    def add(self, group: Group, *, first: bool = False) -> None:
        self._adapters.use(group.adapter)
        self._waiting.add(group, first=first)

    def remove(self, group: Group) -> None:
        for sequence in list(group.sequences):
            self.finish(sequence)
        if group in self._running:
            self._stop_running(group)
        else:
            self._waiting.remove(group)
        self._suspects.pop(group, None)
        self._adapters.release(group.adapter, was_pinned=group.is_pinned)

    def finish(self, sequence: Sequence) -> None:
        self._evict(sequence)
        sequence.is_finished = True
        sequence.group.sequences.remove(sequence)

    def fork(self, parent: Sequence, length: int, sampling: Sampling) -> Sequence:
        """A sibling with the parent's first `length` tokens. It shares full blocks, and copies the last if it can."""
        full, tail = divmod(min(length - 1, parent.computed), BLOCK_TOKENS)
        child = Sequence(parent.group, parent.tokens[:length], sampling, length - 1, parent.max_length)
        child.blocks, child.hashes, child.computed = parent.blocks[:full], parent.hashes[:full], full * BLOCK_TOKENS
        child.blocks_published = min(full, parent.blocks_published)
        for block in child.blocks:
            self._pool.hold(block)
        if tail and self._pool.free:
            child.blocks.append(self._pool.allocate())
            child.computed += tail
            self._next.copies += (parent.blocks[full], child.blocks[full])
        parent.group.sequences.append(child)
        self._due[parent.group] = None
        assert len(parent.group.sequences) <= parent.group.width
        return child

    def restart(self) -> list[Group]:
        """For new ranks: preempts everything. Returns the groups that were in the steps that never came back."""
        blamed = list({group: None for plan in self.in_flight for group in plan.groups if group.sequences})
        for group in blamed:
            group.faults += 1
            self._suspects[group] = max(1, sum(sequence.outputs_due for sequence in group.sequences))
        for sequence in (sequence for plan in self.in_flight for sequence in plan.outputs):
            sequence.outputs_due = 0
        for group in reversed(list(self._running)):
            self._preempt(group)
        self._pool.clear()
        self.in_flight.clear()
        self._next = Draft()
        return blamed

    def _probation(self) -> Iterable[Group]:
        """What may be admitted while there are suspects. With nothing else under way, a new fault has one cause."""
        suspect = next(iter(self._suspects))
        for group in [group for group in self._running if group is not suspect]:
            self._preempt(group)
        is_quiet = not (self._running or self.in_flight or self._adapters.is_loading)
        return [suspect] if is_quiet and self._adapters.is_ready(suspect.adapter) else []

    def schedule(self) -> Draft | None:
        """The next step, unless the pipeline is full or there is nothing to do. Also starts loading adapters."""
        if self._suspects:
            ready = self._probation()
        else:
            self._waiting.pin_adapters()
            ready = self._waiting.ready()
        if self._is_full():
            return None
        admissible = list(islice(ready, self._max_rows - self._rows_kept))
        # Each plan takes its share of the work. Filling one greedily would leave the other stages idle.
        plan, preemptions = self._next, self.preemptions
        prefilling = self._decode(-(-self._rows_kept // self._shares))
        decoded = len(plan.tokens)
        limit = min(self._max_tokens, decoded + self._prefill_share([*prefilling, *admissible], decoded))
        for group in prefilling:
            self._advance(group, limit)
        for group in admissible:
            if len(plan.tokens) >= limit or self.preemptions > preemptions or not self._admit(group):
                break
            self._advance(group, limit)
        if not plan.segments:
            return None
        plan.prefill_tokens, self._next = len(plan.tokens) - decoded, Draft()
        self.in_flight.append(plan)
        return plan

    def _is_full(self) -> bool:
        if self._runs_ahead and len(self.in_flight) == 1:
            # Left behind, the rows that await their results would only run in every other step.
            return any(sequence.awaits_results for group in self._running for sequence in group.sequences)
        return len(self.in_flight) >= self._shares

    def _decode(self, share: int) -> list[Group]:
        """Plans about that many rows' next tokens, and returns the groups that have prompts to compute instead."""
        plan, prefilling, due = self._next, [], list(self._due)
        for group in due:  # ahead of all planning, as this may preempt any other
            if not (group.steady and group.steady.computed % BLOCK_TOKENS) and group in self._running:
                self._grow(group)
        tokens, segments, share = plan.tokens, plan.segments, min(share, self._max_tokens)
        self._due = {}
        for group in due:
            if (sequence := group.steady) and len(tokens) < share:
                # What _advance comes to for most rows in most steps. The controller's time rests on it.
                if not sequence.computed % BLOCK_TOKENS:
                    self._send_blocks(sequence)
                segments += (sequence.row, sequence.computed, 1, 1)
                tokens.append(sequence.tokens[-1])
                plan.targets.append(SAMPLE)
                plan.outputs.append(sequence)
                plan.groups.append(group)
                sequence.computed += 1
                sequence.outputs_due += 1
                if self._runs_ahead:
                    self._run_ahead(sequence)
            elif group in self._running and (gaps := [gap for each in group.sequences if (gap := each.gap)]):
                if max(gaps) > 1:
                    prefilling.append(group)
                elif len(tokens) < share and len(tokens) + len(gaps) <= self._max_tokens:
                    self._advance(group, self._max_tokens)
                else:
                    self._due[group] = None
        return prefilling

    def _run_ahead(self, sequence: Sequence) -> None:
        """Lets its next step be planned before the last one's token is known, where that can be done."""
        if sequence.computed + 1 < sequence.max_length and not sequence.awaits_results:
            sequence.tokens.append(LAST_SAMPLE)
            self._due[sequence.group] = None

    def _prefill_share(self, groups: list[Group], decoded: int) -> int:
        backlog = sum(gap for group in groups for sequence in group.sequences if (gap := sequence.gap) > 1)
        if self._shares > 1 and 2 * decoded * self._shares > self._max_rows:
            # All stages wait for a plan that is larger than the others, so a busy pipeline takes prompts in slowly.
            return max(_SMALLEST_PREFILL, backlog // (_PREFILL_ROUNDS * self._shares))
        backlog += sum(plan.prefill_tokens for plan in self.in_flight)
        return max(_SMALLEST_PREFILL, -(-backlog // self._shares))

    def accept(self, sequence: Sequence, token: int) -> bool:
        """Takes the sequence's next output, unless it has finished since that was planned.

        A beam gets no token here: it rests until its search has heard from all beams, and gives it one.
        """
        sequence.outputs_due -= 1
        if sequence.is_finished:
            return False
        if (group := sequence.group).faults:
            self._suspects[group] -= 1
            if not self._suspects[group]:
                del self._suspects[group]
                group.faults = 0
        position = sequence.wanted = sequence.wanted + 1
        if position < len(sequence.tokens):
            sequence.tokens[position] = token
            return True
        if group.steady or not sequence.sampling.candidates:
            sequence.tokens.append(token)
        self._due[group] = None
        return True

    def _admit(self, group: Group) -> bool:
        """Takes the blocks for all its known tokens at once, so only growth by decoding ever preempts."""
        # Outputs from before a preemption come first: a GPU could sample another token if it computed one again.
        if self._rows_kept + group.width > self._max_rows or any(each.outputs_due for each in group.sequences):
            return False
        if self._next.sources and len(self._next.source_tokens) + len(group.source) > self._max_tokens:
            return False  # the encoder takes a source whole, so a long one has a step to itself
        hits = [self._cached_blocks(sequence) for sequence in group.sequences]
        needed = sum(sequence.blocks_missing for sequence in group.sequences) - sum(map(len, hits))
        needed += len({block for blocks in hits for block in blocks if not self._pool.is_held(block)})
        needed += blocks_for(len(group.source))
        if needed + self._rows_kept > self._pool.free:  # a spare block per running row avoids thrashing
            return False
        for sequence, blocks in zip(group.sequences, hits, strict=True):
            sequence.blocks, sequence.computed, sequence.blocks_published = (
                blocks,
                len(blocks) * BLOCK_TOKENS,
                len(blocks),
            )
            if sequence.cached is None:
                sequence.cached = sequence.computed
            for block in blocks:
                self._pool.hold(block)
        self._waiting.remove(group)
        self._running[group] = None
        self._rows_kept += group.width
        if group.source:
            self._encode(group)
        return self._grow(group)

    def _encode(self, group: Group) -> None:
        plan, length = self._next, len(group.source)
        group.source_row = row = self._free_source_rows.pop()
        group.source_blocks = [self._pool.allocate() for _ in range(blocks_for(length))]
        slot = self._adapters.slot(group.adapter)
        plan.opened.append(OpenRow(row, slot, Sampling(prompt_length=length), np.zeros(0, np.int32)))
        for index, block in enumerate(group.source_blocks):
            plan.new_blocks += (row, index, block)
        plan.sources += (row, 0, length, 0)
        plan.source_tokens += group.source

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        while len(blocks) < sequence.wanted // BLOCK_TOKENS:
            if (block := self._pool.find(sequence.block_hash(len(blocks)))) is None:
                break
            blocks.append(block)
        return blocks

    def _grow(self, group: Group) -> bool:
        """False if the group had to preempt itself."""
        missing = [sequence.blocks_missing for sequence in group.sequences]
        while sum(missing) > self._pool.free:
            youngest = next(reversed(self._running))
            self._preempt(youngest)
            self.preemptions += 1
            if youngest is group:
                return False
        for sequence, count in zip(group.sequences, missing, strict=True):
            for _ in range(count):
                sequence.blocks.append(self._pool.allocate())
        return True

    def _preempt(self, group: Group) -> None:
        for sequence in group.sequences:
            self._evict(sequence)
        self._stop_running(group)
        self._waiting.add(group, first=True)

    def _advance(self, group: Group, limit: int) -> None:
        plan = self._next
        for sequence in group.sequences:
            start = sequence.computed
            end = sequence.computed = min(len(sequence.tokens), start + max(0, limit - len(plan.tokens)))
            if end == start:
                continue
            plan.groups.append(group)
            row = self._open_row(sequence) if sequence.row == NO_ROW else sequence.row
            self._send_blocks(sequence)
            outputs = range(max(start, sequence.wanted), end)
            plan.segments += (row, start, end - start, len(outputs))
            plan.tokens += sequence.tokens[start:end]
            for position in outputs:
                is_known = position + 1 < len(sequence.tokens)
                plan.targets.append(
                    sequence.tokens[position + 1] if is_known else group.forced.get(position + 1, SAMPLE)
                )
            if outputs and sequence.mask is not None:
                plan.masks[len(plan.targets) - 1] = sequence.mask
            plan.outputs += [sequence] * len(outputs)
            sequence.outputs_due += len(outputs)
            self._publish(sequence)
            if end == len(sequence.tokens):
                if group.width == 1 and sequence.mask is None and not (group.forced or sequence.sampling.candidates):
                    group.steady = sequence
                if self._runs_ahead:
                    self._run_ahead(sequence)
        if any(sequence.gap for sequence in group.sequences):
            self._due[group] = None

    def _send_blocks(self, sequence: Sequence) -> None:
        for index in range(sequence.blocks_sent, len(sequence.blocks)):
            self._next.new_blocks += (sequence.row, index, sequence.blocks[index])
        sequence.blocks_sent = len(sequence.blocks)

    def _publish(self, sequence: Sequence) -> None:
        """A layer stores the whole step's KV before it attends, so even the same step's other rows may read these."""
        full = min(sequence.computed, sequence.known) // BLOCK_TOKENS
        for index in range(sequence.blocks_published, full):
            self._pool.publish(sequence.blocks[index], sequence.block_hash(index))
        sequence.blocks_published = full

    def _open_row(self, sequence: Sequence) -> int:
        sequence.row = self._free_rows.pop()
        history = np.array(sequence.tokens if sequence.sampling.needs_history else [], np.int32)
        group = sequence.group
        slot, source = self._adapters.slot(group.adapter), (group.source_row or 0, len(group.source))
        self._next.opened.append(OpenRow(sequence.row, slot, sequence.sampling, history, source))
        return sequence.row

    def _evict(self, sequence: Sequence) -> None:
        if sequence.group.steady:  # which left its answer's blocks until now, as hashing them together is quicker
            self._publish(sequence)
        self._pool.release(sequence.blocks)
        del sequence.tokens[sequence.known :]  # its row will hold another's last sample
        if sequence.row != NO_ROW:
            self._free_rows.append(sequence.row)
        sequence.blocks, sequence.row, sequence.group.steady = [], NO_ROW, None
        sequence.computed = sequence.blocks_sent = 0

    def _stop_running(self, group: Group) -> None:
        del self._running[group]
        self._due.pop(group, None)
        self._rows_kept -= group.width
        if group.source_row is not None:
            self._pool.release(group.source_blocks)
            self._free_source_rows.append(group.source_row)
            group.source_blocks, group.source_row = [], None
