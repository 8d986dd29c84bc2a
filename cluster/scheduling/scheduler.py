"""Decides what each step computes. It holds no tensors and does no I/O.

A sequence is a list of known tokens and a count of computed ones. Prefill, decoding and recomputing after a
preemption all just close the gap between the two. The policy says which group is admitted next, and which is preempted
when room runs out. A preempted group gives up its rows, its blocks and its outputs in flight, and waits at the front of
its call's claims. The prefix cache usually gives most of its blocks back.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import cast

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.adapter_cache import AdapterCache
from manylora.cluster.scheduling.blocks import BlockPool
from manylora.cluster.scheduling.policy import Policy
from manylora.cluster.scheduling.rows import RowTable
from manylora.cluster.scheduling.sequence import NO_ROW, Sequence, SequenceGroup
from manylora.cluster.scheduling.shares import BLOCKS, ROWS, Claim
from manylora.cluster.scheduling.step import ScheduledStep, StepBuilder
from manylora.protocol.commands import BLOCK_TOKENS, LAST_SAMPLE, OpenRow, Sampling, blocks_for
from manylora.protocol.messages import CoreConfig

_SMALLEST_PREFILL = 32  # a smaller share of a prompt is not worth a pass over the weights
_PREFILL_ROUNDS = 3  # a busy pipeline spreads a new prompt over this many rounds of its micro-batches
_MAX_BLOCKED = 3  # after so many groups have found no room, a step looks no further down the line

_Rank = tuple[float, int, int]  # of a prompt, the lowest first: its tenant's usage, its priority, and when it is due


def _has_masks(group: SequenceGroup) -> bool:
    return not group.has_grammar or all(sequence.mask is not None for sequence in group.sequences)


class Scheduler:
    def __init__(self, config: CoreConfig, adapters: AdapterCache, policy: Policy) -> None:
        # Asynchronous ranks get one more step than they have stages, which hides the core's own time. With one stage,
        # the next step is sent before this one's tokens are known, and the rank fills them in. With several, the
        # running rows are split into one more micro-batch than there are stages.
        stages = config.num_stages
        self._runs_ahead = config.is_asynchronous and stages == 1
        self._micro_batches = stages + 1 if config.is_asynchronous and stages > 1 else stages
        self._max_rows = config.max_rows
        self._max_tokens = config.max_step_tokens
        self._adapters = adapters
        self._policy = policy
        self._waiting = policy.needing_rows
        self.pool = BlockPool(config.num_blocks, config.max_idle_blocks)
        self.rows = RowTable(config.max_rows)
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

    def most_siblings(self, length: int, source_length: int) -> int:
        """How many sampled answers to put in a group. Several groups fill the batch, so that one can give way."""
        return min(self.widest_group(length, source_length), max(1, self._max_rows // 4))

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
        self._policy.hold(child.group, BLOCKS, len(child.blocks))
        self.rows.take(child, num_computed, self.rows.last_step[parent.row])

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
        self._reserved_rows -= group.width
        self._policy.stop(group)
        if group.source_row != NO_ROW:
            self.pool.release(group.source_blocks)
            self._policy.hold(group, BLOCKS, -len(group.source_blocks))
            self._free_source_rows.append(group.source_row)
            group.source_blocks, group.source_row = [], NO_ROW

    def reset(self) -> None:
        """Preempts everything and empties the prefix cache, for new ranks that hold no KV."""
        for group in reversed(list(self.running)):
            self.preempt(group)
        self.pool.clear()
        self.in_flight.clear()
        self._next = StepBuilder()

    def schedule(self, only: list[SequenceGroup] | None = None) -> ScheduledStep | None:
        """Plans the next step, unless the pipeline is full or there is nothing to compute.

        With `only`, no other group is admitted.
        """
        if self.is_full():
            return None
        rows, step, preemptions = self.rows, self._next, self.preemptions
        decoding, prefilling = self._runnable_rows()
        decoding = self._micro_batch(decoding)
        if self.preemptions > preemptions:  # there are no blocks to spare
            only = []
        if prefilling or self._waiting:
            epochs = rows.epoch[decoding]
            limit = min(self._max_tokens - len(decoding), self._prefill_share(len(decoding), prefilling))
            self._plan_prompts(prefilling, self._newcomers() if only is None else filter(_has_masks, only), limit)
            decoding = decoding[rows.epoch[decoding] == epochs]  # a newcomer may have displaced some
        self._decode(decoding)
        if not step.num_tokens:
            return None
        self._next = StepBuilder()
        self._steps += 1
        self.in_flight.append(step.build(rows))
        self._charge(self.in_flight[-1])
        return self.in_flight[-1]

    def is_full(self) -> bool:
        """Whether the pipeline has all the steps that it can take."""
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
        return active[~has_prompt], rows.sequences[active[has_prompt]].tolist()

    def _micro_batch(self, runnable: NDArray[np.intp]) -> NDArray[np.intp]:
        """Those of these rows that the next step decodes, taking those first that have waited longest."""
        rows = self.rows
        ordered = runnable[np.lexsort((rows.admission[runnable], rows.last_step[runnable]))]
        # Filling each step greedily would leave the other stages idle. A group's rows stay together.
        count = -(-self._reserved_rows // self._micro_batches)
        while count < len(ordered) and rows.admission[ordered[count]] == rows.admission[ordered[count - 1]]:
            count += 1
        return ordered[: min(count, self._max_tokens)]

    def _decode(self, decoding: NDArray[np.intp]) -> None:
        """Plans one token for each of these rows."""
        if not len(decoding):
            return
        rows, chosen = self.rows, decoding.astype(np.int32)
        positions = rows.num_computed[chosen]
        for sequence in rows.sequences[chosen[positions >= rows.num_tokens_sent[chosen]]].tolist():
            self._send_blocks(sequence)
            self._publish(sequence)
        tokens = np.where(positions < rows.num_tokens[chosen], rows.last_token[chosen], np.int32(LAST_SAMPLE))
        self._next.add_decodes(chosen, positions, tokens)
        rows.num_computed[chosen] = positions + 1
        rows.last_step[chosen] = self._steps

    def _plan_prompts(self, prefilling: list[Sequence], newcomers: Iterable[SequenceGroup], limit: int) -> None:
        """Shares `limit` tokens between the prompts that have begun and those of the groups that can be admitted."""
        usage = self._policy.usage()

        def rank(group: SequenceGroup, due: int) -> _Rank:
            return usage[group.call.tenant.index], group.call.priority, due

        begun = deque(sorted(prefilling, key=lambda each: rank(each.group, each.group.due)))
        blocked: list[SequenceGroup] = []
        for group in newcomers:
            own = rank(group, self._policy.due(group, len(group.sequences[0].tokens)))
            while begun and rank(begun[0].group, begun[0].group.due) <= own:
                self._prefill(begun.popleft(), limit)
            if self._next.num_tokens >= limit:
                break
            if self._next.sources and len(self._next.source_tokens) + len(group.source) > self._max_tokens:
                break  # the encoder takes a source whole, so a long one has a step to itself
            if (hits := self._find_room(group)) is not None:
                self._admit(group, hits)
                for sequence in group.sequences:
                    self._prefill(sequence, limit)
                for other in blocked:
                    other.times_overtaken += 1
                continue
            # Smaller groups of other calls may pass this one, but only a batch of them.
            blocked.append(group)
            is_smallest = group.width == 1 and self._reserved_rows == self._max_rows
            if is_smallest or len(blocked) == _MAX_BLOCKED or group.times_overtaken >= self._max_rows:
                break
        for sequence in begun:
            self._prefill(sequence, limit)

    def _newcomers(self) -> Iterator[SequenceGroup]:
        """The waiting groups that could start, in the policy's order."""
        for call in self._waiting.turns():
            if group := next(self._ready(self._waiting.claims_of(call)), None):
                yield group

    def _ready(self, claims: Iterable[Claim]) -> Iterator[SequenceGroup]:
        groups = cast("Iterable[SequenceGroup]", claims)  # preloads never wait for rows
        return (group for group in groups if self._adapters.is_ready(group.adapter) and _has_masks(group))

    def _prefill(self, sequence: Sequence, limit: int) -> None:
        """Plans as many of the sequence's tokens as keep the step's prompt tokens within `limit`."""
        rows, row = self.rows, sequence.row
        if row == NO_ROW or not rows.is_runnable[row]:
            return
        start = int(rows.num_computed[row])
        end = min(len(sequence.tokens), start + limit - self._next.num_tokens)
        if end > start:
            self._send_blocks(sequence)
            num_outputs = max(0, end - max(start, sequence.first_output))
            self._next.add_chunk(row, start, sequence.tokens[start:end], num_outputs)
            rows.num_computed[row] = end
            rows.last_step[row] = self._steps
            self._publish(sequence)

    def _prefill_share(self, num_decoding: int, prefilling: list[Sequence]) -> int:
        """How many prompt tokens the next step should have."""
        if self._micro_batches == 1:
            return self._max_tokens
        newcomers = islice(self._ready(self._waiting), self._max_rows - self._reserved_rows)
        gaps = [len(sequence.tokens) - int(self.rows.num_computed[sequence.row]) for sequence in prefilling]
        gaps += [len(sequence.tokens) for group in newcomers for sequence in group.sequences]
        backlog = sum(gaps)
        if 2 * num_decoding * self._micro_batches > self._max_rows:
            # All stages wait for a step that is larger than the others, so a busy pipeline takes prompts in slowly.
            return max(_SMALLEST_PREFILL, backlog // (_PREFILL_ROUNDS * self._micro_batches))
        backlog += sum(step.num_prompt_tokens for step in self.in_flight)
        return max(_SMALLEST_PREFILL, -(-backlog // self._micro_batches))

    def _find_room(self, group: SequenceGroup) -> list[list[int]] | None:
        """If the group fits, perhaps after others have given way, returns each sequence's cached blocks."""
        while self._reserved_rows + group.width > self._max_rows:
            if not self._displace_for(group, ROWS, group.width):
                return None
        hits = [self._cached_blocks(sequence) for sequence in group.sequences]
        total = sum(blocks_for(len(sequence.tokens)) for sequence in group.sequences) + blocks_for(len(group.source))
        while True:
            idle = {block for blocks in hits for block in blocks if not self.pool.is_held(block)}
            spare = self._reserved_rows  # a block per running row avoids thrashing
            if total - sum(map(len, hits)) + len(idle) + spare <= self.pool.free:
                return hits
            if not self._displace_for(group, BLOCKS, total):
                return None

    def _displace_for(self, group: SequenceGroup, resource: int, need: int) -> bool:
        """Preempts one group in favour of this one, if the policy names one that is not in the step being planned."""
        victim = self._policy.victim(group, resource, need, self._steps)
        if not isinstance(victim, SequenceGroup):
            return False
        if any(self.rows.last_step[sequence.row] == self._steps for sequence in victim.sequences):
            return False
        self.displace(victim)
        group.times_overtaken = self._max_rows  # so that the victim does not take the room back
        return True

    def _admit(self, group: SequenceGroup, hits: list[list[int]]) -> None:
        """Starts a group. It takes blocks for all its known tokens, so that its prompt never runs out of them."""
        self._waiting.remove(group)
        self.running[group] = None
        self._reserved_rows += group.width
        self._policy.start(group, self._steps, len(group.sequences[0].tokens) - len(hits[0]) * BLOCK_TOKENS)
        self._policy.charge(group, -max(0, group.num_paid_tokens - sum(map(len, hits)) * BLOCK_TOKENS))
        group.admission = self._admissions = self._admissions + 1
        if group.num_cached_tokens is None:
            group.num_cached_tokens = len(hits[0]) * BLOCK_TOKENS
            group.sequences[0].tokens = group.sequences[0].tokens[:]
        for sequence, blocks in zip(group.sequences, hits, strict=True):
            self.pool.hold(blocks)
            self._policy.hold(group, BLOCKS, len(blocks))
            sequence.blocks = blocks
            sequence.num_blocks_published = len(blocks)
            self.rows.take(sequence, len(blocks) * BLOCK_TOKENS, self._steps)
        if group.source:
            self._encode(group)
        for sequence in group.sequences:
            self._grow(sequence, len(sequence.tokens))

    def _charge(self, step: ScheduledStep) -> None:
        rows, segments = self.rows, step.command.segments
        prefilling = rows.tenant[rows.is_runnable & (rows.num_tokens - rows.num_computed > 1)]
        self._policy.charge_step(rows.tenant[segments[:, 0]], segments[:, 2], step.num_prompt_tokens, prefilling)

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
        self._policy.hold(group, BLOCKS, len(group.source_blocks))
        self._policy.charge(group, length)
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
            self.displace(self._policy.victim_of_growth(next(reversed(self.running))))
        if sequence.row != NO_ROW and missing > 0:
            self._policy.hold(sequence.group, BLOCKS, missing)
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
            self._policy.hold(sequence.group, BLOCKS, -len(sequence.blocks))
            self.rows.release(sequence)
            sequence.blocks = []
