"""Decides what each step computes. It holds no tensors and does no I/O.

A sequence is a list of known tokens and a count of computed ones. Prefill, decoding and recomputing after a
preemption all just close the gap between the two. Each step decodes the running rows, and shares the rest of its tokens
between prompts, in the order that the policy gives.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import cast

import numpy as np
from numpy.typing import NDArray

from manylora.cluster.scheduling.adapter_cache import AdapterCache
from manylora.cluster.scheduling.batch import Batch
from manylora.cluster.scheduling.policy import Policy
from manylora.cluster.scheduling.sequence import NO_ROW, Sequence, SequenceGroup
from manylora.cluster.scheduling.shares import Claim
from manylora.cluster.scheduling.step import ScheduledStep, StepBuilder
from manylora.protocol.commands import LAST_SAMPLE
from manylora.protocol.messages import CoreConfig

_SMALLEST_PREFILL = 32  # a smaller share of a prompt is not worth a pass over the weights
_PREFILL_ROUNDS = 3  # a busy pipeline spreads a new prompt over this many rounds of its micro-batches
_MAX_BLOCKED = 3  # after so many groups have found no room, a step looks no further down the line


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
        self._speculates = config.max_draft_tokens > 0
        self._adapters = adapters
        self._policy = policy
        self._waiting = policy.needing_rows
        self.batch = Batch(config, adapters, policy)
        self._rows = self.batch.rows
        self.in_flight = deque[ScheduledStep]()
        self._hurried_step = -2

    def reset(self) -> None:
        """For new ranks, which hold no KV."""
        self.batch.reset()
        self.in_flight.clear()

    def schedule(self, only: list[SequenceGroup] | None = None) -> ScheduledStep | None:
        """Plans the next step, unless the pipeline is full or there is nothing to compute.

        With `only`, no other group is admitted.
        """
        if self.is_full():
            return None
        rows, step, preemptions = self._rows, self.batch.next_step, self.batch.preemptions
        decoding, prefilling = self._runnable_rows()
        decoding = self._micro_batch(decoding)
        if self.batch.preemptions > preemptions:  # there are no blocks to spare
            only = []
        if prefilling or self._waiting:
            epochs = rows.epoch[decoding]
            # Prompts may always have half of a step, or a full batch of long answers would keep every newcomer out.
            room = max(self._max_tokens - len(decoding), (self._max_tokens + 1) // 2)
            limit = min(room, self._prefill_share(len(decoding), prefilling))
            self._plan_prompts(prefilling, self._newcomers() if only is None else filter(_has_masks, only), limit)
            decoding = decoding[rows.epoch[decoding] == epochs]  # a newcomer may have displaced some
        decoding = decoding[: self._max_tokens - step.num_tokens]
        self._decode(self._plan_drafts(decoding) if self._speculates else decoding)
        if not step.num_tokens:
            return None
        self.batch.kv.publish_states()
        self.batch.next_step = StepBuilder()
        self.batch.num_steps += 1
        self.in_flight.append(step.build(rows))
        self._charge(self.in_flight[-1])
        return self.in_flight[-1]

    def is_full(self) -> bool:
        """Whether the pipeline has all the steps that it can take."""
        if self._runs_ahead and len(self.in_flight) == 1:
            # A row that needs its last result cannot run ahead. If the others did, it would miss every other step.
            return bool(self._rows.needs_result.any())
        return len(self.in_flight) >= self._micro_batches

    def _runnable_rows(self) -> tuple[NDArray[np.intp], list[Sequence]]:
        """The rows that have one token to compute, and the sequences that have more. All get the blocks for that."""
        rows = self._rows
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
                self.batch.grow(sequence, length)
            active = active[rows.is_runnable[active]]
        has_prompt = gaps[active] > 1
        return active[~has_prompt], rows.sequences[active[has_prompt]].tolist()

    def _micro_batch(self, runnable: NDArray[np.intp]) -> NDArray[np.intp]:
        """Those of these rows that the next step decodes, taking those first that have waited longest."""
        rows = self._rows
        ordered = runnable[np.lexsort((rows.admission[runnable], rows.last_step[runnable]))]
        # Filling each step greedily would leave the other stages idle. A group's rows stay together.
        count = -(-self.batch.reserved_rows // self._micro_batches)
        while count < len(ordered) and rows.admission[ordered[count]] == rows.admission[ordered[count - 1]]:
            count += 1
        return ordered[: min(count, self._max_tokens)]

    def _plan_drafts(self, decoding: NDArray[np.intp]) -> NDArray[np.intp]:
        """Plans those of these rows whose drafts fit in what is left of the step. Returns the others."""
        rows, step = self._rows, self.batch.next_step
        is_planned, num_left = np.zeros(len(decoding), bool), len(decoding)
        for place in rows.has_draft[decoding].nonzero()[0].tolist():
            if self.batch.plan_draft(rows.sequences[decoding[place]], self._max_tokens - step.num_tokens - num_left):
                is_planned[place] = True
                num_left -= 1
        return decoding[~is_planned]

    def _decode(self, decoding: NDArray[np.intp]) -> None:
        """Plans one token for each of these rows."""
        if not len(decoding):
            return
        rows, chosen = self._rows, decoding.astype(np.int32)
        positions = rows.num_computed[chosen]
        for sequence in rows.sequences[chosen[positions >= rows.num_tokens_sent[chosen]]].tolist():
            self.batch.send_blocks(sequence)
            self.batch.publish(sequence)
        tokens = np.where(positions < rows.num_tokens[chosen], rows.last_token[chosen], np.int32(LAST_SAMPLE))
        self.batch.next_step.add_decodes(chosen, positions, tokens)
        rows.num_computed[chosen] = positions + 1
        rows.last_step[chosen] = self.batch.num_steps

    def _plan_prompts(self, prefilling: list[Sequence], newcomers: Iterable[SequenceGroup], limit: int) -> None:
        """Shares `limit` tokens between the prompts that have begun and those of the groups that can be admitted."""
        policy, step = self._policy, self.batch.next_step
        ranked = ((policy.prompt_rank(each.group, each.group.due), each) for each in prefilling)
        begun = deque(sorted(ranked, key=itemgetter(0)))
        blocked: list[SequenceGroup] = []
        for group in newcomers:
            rank = policy.prompt_rank(group, policy.due(group, len(group.sequences[0].tokens)))
            while begun and begun[0][0] <= rank:
                self._prefill(begun.popleft()[1], limit)
            if step.num_tokens >= limit or self._must_hurry_past(group):
                break
            if self.batch.next_step.sources and len(step.source_tokens) + len(group.source) > self._max_tokens:
                break  # the encoder takes a source whole, so a long one has a step to itself
            if (prefixes := self.batch.find_room(group)) is not None:
                self.batch.admit(group, prefixes)
                for sequence in group.sequences:
                    self._prefill(sequence, limit)
                for other in blocked:
                    other.times_overtaken += 1
                continue
            # Smaller groups of other calls may pass this one, but only a batch of them.
            blocked.append(group)
            is_smallest = group.width == 1 and self.batch.reserved_rows == self._max_rows
            if is_smallest or len(blocked) == _MAX_BLOCKED or group.times_overtaken >= self._max_rows:
                break
        for _, sequence in begun:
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
        rows, row = self._rows, sequence.row
        if row == NO_ROW or not rows.is_runnable[row] or self._must_hurry_past(sequence.group):
            return
        start = int(rows.num_computed[row])
        end = min(len(sequence.tokens), start + limit - self.batch.next_step.num_tokens)
        if end > start:
            self.batch.send_blocks(sequence)
            num_outputs = max(0, end - max(start, sequence.first_output))
            self.batch.next_step.add_chunk(row, start, sequence.tokens[start:end], num_outputs)
            rows.num_computed[row] = end
            rows.last_step[row] = sequence.group.last_prompt_step = self.batch.num_steps
            self.batch.publish(sequence)
            self.batch.kv.save_states(sequence, start, end, self.batch.next_step)
            if end == len(sequence.tokens):
                self.batch.next_step.first_to_answer = self.batch.next_step.first_to_answer or sequence.group

    def _must_hurry_past(self, group: SequenceGroup) -> bool:
        """A step that gives a tenant its first token leaves out a flood's prompts, unless the step before did."""
        first = self.batch.next_step.first_to_answer
        if first and self._hurried_step != self.batch.num_steps - 1 and self._policy.is_flooding(group, first):
            self._hurried_step = self.batch.num_steps
            return True
        return False

    def _prefill_share(self, num_decoding: int, prefilling: list[Sequence]) -> int:
        """How many prompt tokens the next step should have."""
        if self._micro_batches == 1:
            return self._max_tokens
        newcomers = islice(self._ready(self._waiting), self._max_rows - self.batch.reserved_rows)
        gaps = [len(sequence.tokens) - int(self._rows.num_computed[sequence.row]) for sequence in prefilling]
        gaps += [len(sequence.tokens) for group in newcomers for sequence in group.sequences]
        backlog = sum(gaps)
        if 2 * num_decoding * self._micro_batches > self._max_rows:
            # All stages wait for a step that is larger than the others, so a busy pipeline takes prompts in slowly.
            return max(_SMALLEST_PREFILL, backlog // (_PREFILL_ROUNDS * self._micro_batches))
        backlog += sum(step.num_prompt_tokens for step in self.in_flight)
        return max(_SMALLEST_PREFILL, -(-backlog // self._micro_batches))

    def _charge(self, step: ScheduledStep) -> None:
        rows, segments = self._rows, step.command.segments
        prefilling = rows.tenant[rows.is_runnable & (rows.num_tokens - rows.num_computed > 1)]
        self._policy.charge_step(rows.tenant[segments[:, 0]], segments[:, 2], step.num_prompt_tokens, prefilling)
