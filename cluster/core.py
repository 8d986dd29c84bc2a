"""The core: it turns requests into commands for the ranks, and their replies into tokens for the front end.

It is a function of the messages that it is given. It has no thread and no socket; loop.py supplies those.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from manylora.cluster.decoding.beams import BeamSearch
from manylora.cluster.decoding.ngrams import NgramDrafter
from manylora.cluster.decoding.request import CoreRequest, GeneratingRequest, Sample
from manylora.cluster.decoding.sampling import SampledAnswers
from manylora.cluster.decoding.scoring import Scorer
from manylora.cluster.decoding.speculation import Speculator
from manylora.cluster.quarantine import MAX_FAULTS, Quarantine
from manylora.cluster.scheduling.adapter_cache import AdapterCache, CachedAdapter
from manylora.cluster.scheduling.adapter_queue import AdapterQueue
from manylora.cluster.scheduling.policy import Policy
from manylora.cluster.scheduling.scheduler import Scheduler
from manylora.cluster.scheduling.sequence import NO_ROW, SequenceGroup
from manylora.cluster.scheduling.shares import Claim
from manylora.cluster.sleep import Sleeper
from manylora.errors import ManyLoraError, show
from manylora.protocol import messages
from manylora.protocol.commands import Busy, Done, Outputs, Prepared, Progress, Trace, Traced

# A step is held back this long for masks and stop checks. Without that, their rows would miss every other step.
REPLY_PATIENCE_SECONDS = 0.01
_STEP, _LOAD, _SLEEP = "a step", "loading an adapter", "going to sleep or waking up"


class Core:
    """Its loop passes in messages, sends the ranks what `commands` yields, and empties `to_front_end`."""

    def __init__(self, config: messages.CoreConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self.to_front_end: list[object] = []
        self.has_first_tokens = False  # whether `to_front_end` may hold the first token of an answer
        self._config = config
        self._clock = clock
        self._adapters = AdapterCache(config.adapter_bytes, config.max_adapters, config.num_ranks, self.to_front_end)
        self._policy = Policy(config)
        self._scheduler = Scheduler(config, self._adapters, self._policy)
        self._batch = self._scheduler.batch
        self._queue = AdapterQueue(self._adapters, self._policy, config.max_rows, self._batch.displace)
        self._quarantine = Quarantine(self._scheduler, self._adapters)
        self._speculator = None
        if config.max_draft_tokens:
            self._speculator = Speculator(config, self._batch, NgramDrafter(*config.match_lengths))
        self._sleeper = Sleeper(config.num_ranks, self.to_front_end, self._forget)
        self._requests: dict[int, CoreRequest] = {}  # by id
        self._preloads: dict[int, Claim] = {}  # by request
        self._questions = Counter[int]()  # by request: how many replies the front end owes
        self._patience_ends = 0.0
        self._deadlines: dict[str, float] = {}  # by what the ranks owe
        self._traces: list[Trace] = []
        self._restarts = 0
        self._has_ranks = False
        self._restarts_explained = 0
        self._adapter_limited_steps = 0
        self._busy_seconds = [0.0] * config.num_stages

    def from_front_end(self, message: object) -> None:
        match message:
            case messages.Submit(requests):
                for request in requests:
                    self._start(request)
            case messages.Cancel(ids):
                for request_id in ids:
                    self._end(request_id)
            case messages.StopAnswer() | messages.Masks() | messages.StopsFound():
                if isinstance(active := self._requests.get(message.request), GeneratingRequest):
                    self._steer(active, message)
            case messages.AddAdapter():
                self._adapters.add(message)
            case messages.RetireAdapter(adapter_id):
                self._adapters.retire(adapter_id)
            case messages.PinAdapter(adapter_id):
                self._adapters.make_permanent(adapter_id)
            case messages.Attach(restarts):
                self._adapters.reset()
                self._sleeper.reset()
                self._restarts = restarts
                self._has_ranks = True
            case messages.Detach(cause):
                self._lose_ranks(cause)
            case Trace():
                self._traces.append(message)
            case _:
                raise TypeError(f"unknown message {message!r}")

    def from_rank(self, reply: object) -> None:
        if not self._has_ranks:
            return
        match reply:
            case Outputs():
                self._deadlines.pop(_STEP, None)
                self._take_outputs(reply)
            case Prepared(adapter_id):
                self._deadlines.pop(_LOAD, None)
                adapter = self._adapters.known[adapter_id]
                if error := self._adapters.prepared(reply):
                    self._fail_adapter(adapter, error)
            case Done():
                self._deadlines.pop(_SLEEP, None)
                self._sleeper.take(reply)
            case Progress():
                self._deadlines.pop(_SLEEP if self._sleeper.replies_owed else _LOAD, None)
            case Busy(stage, seconds):
                self._busy_seconds[stage] += seconds
            case Traced():
                self.to_front_end.append(reply)

    def commands(self) -> Iterator[object]:
        """Yields all that the ranks can be told now, in order. Each command goes to every rank."""
        now = self._clock()
        for what, deadline in list(self._deadlines.items()):
            if now >= deadline:
                self.report_stall(f"{what} took over {self._config.step_timeout:g} s")
        while self._has_ranks:
            self._end_preloads()
            only = self._quarantine.isolate() if self._quarantine else None
            if only is None and self._sleeper.is_awake:
                self._pin_adapters()
            is_waiting = not self._sleeper.is_awake or (self._questions and now < self._patience_ends)
            step = None if is_waiting else self._scheduler.schedule(only)
            if step and self._queue.is_out_of_room and not self._policy.needing_rows:
                self._adapter_limited_steps += self._batch.reserved_rows < self._config.max_rows
            has_work = self._requests or self._preloads or self._scheduler.in_flight or self._adapters.loading
            last = (
                step.command if step else None if has_work and self._sleeper.is_awake else self._sleeper.next_command()
            )
            commands = [*self._adapters.commands, *self._traces, *([last] if last else [])]
            self._adapters.commands, self._traces = [], []
            yield from commands
            if not step and not any(map(self._is_loaded, self._preloads.values())):
                break
        owed = {_STEP: self._scheduler.in_flight, _LOAD: self._adapters.loading, _SLEEP: self._sleeper.replies_owed}
        for what, is_owed in owed.items():
            if is_owed and self._has_ranks:  # each sign of progress has removed its deadline
                self._deadlines.setdefault(what, now + self._config.step_timeout)
        if now >= self._patience_ends:
            self._patience_ends = 0

    def timeout(self) -> float | None:
        """The seconds after which `commands` must be called again, even if no message has come."""
        times = [*self._deadlines.values(), *([self._patience_ends] if self._questions and self._patience_ends else [])]
        return max(0, min(times) - self._clock()) if times else None

    def report_stall(self, what: str) -> None:
        """Stops sending commands, and has the supervisor look for the rank at fault."""
        if self._has_ranks:
            self.to_front_end.append(messages.Stalled(self._restarts, what))
        self._has_ranks, self._deadlines = False, {}

    def stats(self) -> messages.Stats:
        batch, adapters = self._batch, self._adapters
        is_asleep = self._sleeper.level and (self._has_ranks or not self._sleeper.orders)  # then no ranks are needed
        return messages.Stats(
            state="sleeping" if is_asleep else "ready" if self._has_ranks else "recovering",
            waiting=len(self._policy.needing_adapters) + len(self._policy.needing_rows),
            running=len(batch.running),
            preemptions=batch.preemptions,
            kv_blocks=batch.pool.size,
            kv_blocks_used=batch.pool.size - batch.pool.free,
            adapter_bytes=self._config.adapter_bytes,
            adapter_bytes_used=adapters.used_bytes,
            adapter_hits=adapters.hits,
            adapter_loads=adapters.loads,
            adapter_evictions=adapters.evictions,
            adapter_limited_steps=self._adapter_limited_steps,
            drafted_tokens=self._speculator.drafted if self._speculator else 0,
            accepted_tokens=self._speculator.accepted if self._speculator else 0,
            busy_seconds=tuple(self._busy_seconds),
        )

    def _start(self, request: messages.Work) -> None:
        if isinstance(request, messages.SetSleep):
            self._sleeper.orders.append(request)
            return
        adapter = None if request.adapter == messages.BASE else self._adapters.known[request.adapter]
        if isinstance(request, messages.Preload):
            self._preloads[request.id] = Claim(request=request.id, owner=request.owner, adapter=adapter)
            self._queue.add(self._preloads[request.id])
            return
        active: CoreRequest
        try:
            if isinstance(request, messages.Score):
                active = Scorer(request, adapter, self._batch)
            else:
                kind = BeamSearch if request.beams else SampledAnswers
                active = kind(request, adapter, self._batch, self._ask)
        except ManyLoraError as error:
            self.to_front_end.append(messages.Finished(request.id, str(error)))
            return
        self._requests[request.id] = active
        for group in active.groups:
            self._queue.add(group)
        if not active.groups:
            self._end(request.id)

    def _forget(self, level: int) -> None:
        """Empties the caches whose memory sleep frees. A GPU's adapters wait in the rank's host cache at level 1."""
        self._scheduler.reset()
        if level == 2 or self._config.is_asynchronous:
            self._adapters.evict_unpinned()

    def _pin_adapters(self) -> None:
        """Moves on the claims whose adapters have room. With a full pipeline, only newcomers make that worth a look."""
        if self._queue.has_newcomers or not self._scheduler.is_full():
            for claim in self._queue.pin():
                name = show(claim.adapter and claim.adapter.name)
                self._end(claim.request, f"the pinned adapters leave no room for {name}; raise adapter_cache_bytes")

    def _is_loaded(self, preload: Claim) -> bool:
        return preload.is_pinned and self._adapters.is_ready(preload.adapter)

    def _end_preloads(self) -> None:
        for preload in list(filter(self._is_loaded, self._preloads.values())):
            self._end(preload.request)

    def _take_outputs(self, outputs: Outputs) -> None:
        """Appends and reports a step's tokens for all rows at once. Only a few outputs need their request's code."""
        if self._restarts_explained:
            self.to_front_end.append(messages.RestartsExplained(self._restarts_explained))
            self._restarts_explained = 0
        table, step = self._batch.rows, self._scheduler.in_flight.popleft()
        is_live = table.epoch[step.output_rows] == step.output_epochs  # not finished or preempted since
        accepted = self._speculator.settle(step, outputs, is_live) if self._speculator else {}
        live = is_live.nonzero()[0]
        rows, tokens, logprobs = step.output_rows[live], outputs.tokens[live], outputs.logprobs[live]
        if self._quarantine:
            self._quarantine.credit(table.sequences[rows])
        is_sampled = table.is_sampled[rows]
        is_last = step.output_positions[live] + 2 >= table.max_length[rows]
        if stopped := table.append(rows[is_sampled], tokens[is_sampled]):
            is_last |= np.isin(rows, stopped)
        is_broken = np.isnan(logprobs)  # only the front end knows whether that answer had already met a stop string
        is_last |= is_broken

        self.has_first_tokens |= step.num_prompt_tokens > 0 and not self._config.is_asynchronous
        if len(shown := (~table.is_beam[rows] | is_broken).nonzero()[0]):
            top = outputs.top_logprobs
            places = enumerate(live[shown].tolist()) if top else ()
            self.to_front_end.append(
                messages.StepOutputs(
                    requests=table.request[rows[shown]],
                    answers=table.answer[rows[shown]],
                    tokens=tokens[shown],
                    logprobs=logprobs[shown],
                    top_logprobs={place: top[index] for place, index in places if index in top},
                )
            )

        is_notable = table.is_watched[rows] | is_last
        if self._speculator:
            is_newest = np.diff(rows, append=-1) != 0  # a row's outputs are adjacent
            is_notable &= is_newest | ~is_sampled
            is_newest &= is_sampled
            self._speculator.propose(rows[is_newest & ~is_last], rows[is_newest & is_last & ~is_broken])
        notable = is_notable.nonzero()[0]
        for place, sequence in zip(notable.tolist(), table.sequences[rows[notable]].tolist(), strict=True):
            index = int(live[place])
            sample = Sample(
                position=int(step.output_positions[index]),
                token=int(tokens[place]),
                logprob=float(logprobs[place]),
                top_logprobs=outputs.top_logprobs.get(index, {}),
                candidates=outputs.candidates.get(index),
                is_last=bool(is_last[place]),
                num_tokens=1 + accepted.get(sequence.row, 0),
            )
            if sequence.row == NO_ROW:  # an earlier output of this step has ended it
                continue
            if sequence.is_beam and is_broken[place]:
                self._end(sequence.group.request)
            else:
                self._requests[sequence.group.request].take(sequence, sample)
                self._remove_if_empty(sequence.group)

    def _ask(self, question: messages.NeedMasks | messages.CheckStops) -> None:
        self.to_front_end.append(question)
        self._questions[question.request] += 1
        self._patience_ends = self._clock() + REPLY_PATIENCE_SECONDS

    def _steer(
        self, active: GeneratingRequest, word: messages.StopAnswer | messages.Masks | messages.StopsFound
    ) -> None:
        """Applies what the front end has found in a request's text."""
        if isinstance(word, messages.StopAnswer):
            if sequence := active.sequences.get(word.answer):
                if self._speculator:
                    self._speculator.drafter.remember(sequence)
                active.finish(sequence)
                self._remove_if_empty(sequence.group)
            return
        self._questions[word.request] -= 1
        if not self._questions[word.request]:
            del self._questions[word.request]
        if isinstance(word, messages.Masks):
            active.set_masks(word)
        elif isinstance(active, BeamSearch):
            active.set_stops(word.found)
            self._remove_if_empty(active.groups[0])

    def _lose_ranks(self, cause: str) -> None:
        """Preempts everything. The core has every token, so only KV is lost."""
        self._has_ranks, self._deadlines = False, {}
        culprits = {group.request for group in self._quarantine.blame_groups()}
        self._scheduler.reset()
        if adapter := self._quarantine.blame_adapter():
            self._restarts_explained += MAX_FAULTS
            self._fail_adapter(adapter, f"the ranks failed {MAX_FAULTS} times while loading it. Last: {cause}")
        for request_id in culprits & self._requests.keys():
            self._restarts_explained += MAX_FAULTS
            self._end(request_id, f"the ranks failed {MAX_FAULTS} times on this request. Last: {cause}")

    def _fail_adapter(self, adapter: CachedAdapter, reason: str) -> None:
        self.to_front_end.append(messages.AdapterState(adapter.id, "failed"))
        adapter.is_permanent = False
        claims = [*self._preloads.values(), *(active.groups[0] for active in self._requests.values())]
        for claim in claims:
            if claim.adapter is adapter:
                self._end(claim.request, f"adapter {show(adapter.name)}: {reason}")

    def _remove_if_empty(self, group: SequenceGroup) -> None:
        """Removes a group whose sequences have all finished, and ends its request with its last group."""
        if not group.sequences:
            active = self._requests[group.request]
            self._remove(group)
            if all(each.is_removed for each in reversed(active.groups)):
                self._end(group.request)

    def _remove(self, group: SequenceGroup) -> None:
        group.is_removed = True
        if group in self._batch.running:
            self._batch.stop(group)
        self._queue.release(group)
        self._quarantine.clear(group)
        group.sequences.clear()  # they refer to the group, and the cycle would wait for the garbage collector

    def _end(self, request_id: int, error: str | None = None) -> None:
        if preload := self._preloads.pop(request_id, None):
            self._queue.release(preload)
            self.to_front_end.append(messages.Finished(request_id, error))
        elif active := self._requests.pop(request_id, None):
            for group in active.groups:
                if not group.is_removed:
                    self._remove(group)
            self._questions.pop(request_id, None)
            cached = active.groups[0].num_cached_tokens if active.groups else 0
            self.to_front_end.append(messages.Finished(request_id, error, cached or 0, active.beams))
