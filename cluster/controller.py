"""The one place where decisions are made: a thread that turns jobs into plans, and replies into results."""

import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from math import isnan
from typing import Any

from manylora.adapters.registry import Registration
from manylora.cluster.decoding.jobs import Job, Preload, Sample
from manylora.cluster.deploy.ranks import RankFailure, Ranks, Reply
from manylora.cluster.deploy.recovery import Recovery
from manylora.cluster.deploy.startup import Deployment
from manylora.cluster.scheduling.blocks import BlockPool
from manylora.cluster.scheduling.residency import Residency
from manylora.cluster.scheduling.scheduler import Scheduler
from manylora.cluster.scheduling.sequence import Group
from manylora.cluster.stats import Stats
from manylora.errors import EngineError, ManyLoraError, show
from manylora.protocol.commands import Busy, Outputs, Prepared, Progress, Span, Trace, Traced

_STEP, _LOAD = "a step", "loading an adapter"
_MOST_FAULTS = 3  # in a row. A request runs alone after its first, so the others are its own


class Controller:
    """The public methods may be called from any thread. They only queue work for the controller's own."""

    def __init__(self, deployment: Deployment) -> None:
        options, budgets = deployment.options, deployment.budgets
        assert options.max_num_batched_tokens is not None
        self._timeout, self._adapter_budget = options.step_timeout, budgets.adapter_bytes
        self.residency = Residency(budgets.adapter_bytes, options.world_size)
        self.pool = BlockPool(budgets.num_blocks, budgets.max_idle_blocks)
        self.scheduler = Scheduler(
            self.pool,
            self.residency,
            options.max_batch_size,
            options.max_num_batched_tokens,
            options.pp,
            runs_ahead=deployment.is_asynchronous,
        )
        self._owners: dict[Group, Job] = {}
        self._preloads: set[Job] = set()
        self._deadlines: dict[str, float] = {}  # by what the ranks owe
        self._busy_seconds = [0.0] * options.pp
        self._traces = queue.SimpleQueue[tuple[int, tuple[Span, ...]]]()
        self._lock = threading.Lock()
        self._unfinished: set[Job] = set()  # with _ended, guarded by the lock: no job may be left without an answer
        self._ended: ManyLoraError | None = None
        self._inbox = queue.SimpleQueue[Any]()
        self._ranks: Ranks | None = None  # None between one group and the next
        self._recovery = Recovery(options.max_restarts, lambda end: self._inbox.put(partial(self._resume, end)))
        self._resume(deployment)
        self._thread = threading.Thread(target=self._run, name="manylora-controller", daemon=True)
        self._thread.start()

    def submit(self, jobs: list[Job]) -> None:
        for adapter in {job.adapter for job in jobs if job.adapter}:
            if adapter.size > self._adapter_budget:
                raise ManyLoraError(
                    f"adapter {show(adapter.name)} needs {adapter.size} bytes on a rank, but the room for adapters is "
                    f"{self._adapter_budget}; raise adapter_cache_bytes"
                )
        with self._lock:
            if self._ended:
                raise EngineError(*self._ended.args)
            self._unfinished.update(jobs)
        self._later(self._start, jobs)

    def stats(self) -> Stats:
        return Stats(
            state="stopped" if self._ended else "ready" if self._ranks else "recovering",
            restarts=self._recovery.restarts,
            waiting=self.scheduler.num_waiting,
            running=self.scheduler.num_running,
            preemptions=self.scheduler.preemptions,
            kv_blocks=self.pool.size,
            kv_blocks_used=self.pool.size - self.pool.free,
            adapter_bytes=self._adapter_budget,
            adapter_bytes_used=self.residency.used_bytes,
            adapter_hits=self.residency.hits,
            adapter_loads=self.residency.loads,
            adapter_evictions=self.residency.evictions,
            busy_seconds=tuple(self._busy_seconds),
        )

    def cancel(self, jobs: list[Job]) -> None:
        self._later(self._end, jobs)

    def retire(self, adapter: Registration) -> None:
        """Its memory is freed once the requests under way have finished."""
        adapter.is_retired = True
        self._inbox.put(lambda: self.residency.settle(adapter))

    def trace(self, *, is_on: bool) -> list[tuple[Span, ...]]:
        """Starts or stops the ranks' timelines, and waits for what each has gathered. For one caller at a time."""
        self._inbox.put(lambda: self._ranks.broadcast(Trace(is_on), self._timeout) if self._ranks else None)
        try:
            gathered = dict(self._traces.get(timeout=self._timeout) for _ in self.deployment.layouts)
        except queue.Empty:
            raise EngineError("the ranks did not send their timelines") from None
        return [gathered[rank] for rank in sorted(gathered)]

    def close(self) -> None:
        def stop() -> None:
            raise ManyLoraError("the engine has been closed")

        self._inbox.put(stop)
        # The garbage collector may call this on any thread, and the controller's waits for the recovery's.
        if threading.current_thread() not in (self._thread, self._recovery.thread):
            self._thread.join()

    def _later(self, action: Callable[[Job], None], jobs: Iterable[Job]) -> None:
        def for_each() -> None:  # one event, so that a call's jobs share their first batch
            for job in jobs:
                action(job)

        self._inbox.put(for_each)

    def _run(self) -> None:
        try:
            while True:
                try:
                    self._handle(self._next_event())
                    while not self._inbox.empty():
                        self._handle(self._next_event())
                    if self._ranks:
                        self._dispatch(self._ranks)
                except RankFailure as failure:
                    self._recover(str(failure))
        except Exception as error:
            ended = EngineError(str(error) if isinstance(error, ManyLoraError) else traceback.format_exc())
            with self._lock:
                self._ended = ended
            for job in self._unfinished:
                job.error = ended
                job.events.put(job)
        finally:
            self._recovery.close()
            self.deployment.ranks.close()

    def _next_event(self) -> object:
        if self._ranks is None:
            return self._inbox.get()
        late = min(self._deadlines, key=self._deadlines.__getitem__, default=None)
        try:
            return self._ranks.receive(None if late is None else max(0, self._deadlines[late] - time.monotonic()))
        except queue.Empty:
            raise self._ranks.stall(f"{late} took over {self._timeout:g} s") from None

    def _handle(self, event: object) -> None:
        match event:
            case Reply() if self._ranks is None:  # a last word from the old ones
                pass
            case Reply(_, Outputs() as outputs):
                self._deadlines.pop(_STEP, None)
                self._recovery.confirm()
                self._take_outputs(outputs)
            case Reply(_, Prepared() as prepared):
                self._deadlines.pop(_LOAD, None)
                if (loaded := self.residency.prepared(prepared)) and loaded[1]:
                    self._give_up(loaded[0], loaded[1])
            case Reply(_, Progress()):
                self._deadlines.pop(_LOAD, None)
            case Reply(_, Busy(stage, seconds)):
                self._busy_seconds[stage] += seconds
            case Reply(rank, Traced(spans)):
                self._traces.put((rank, spans))
            case _:
                assert callable(event), event
                event()

    def _dispatch(self, ranks: Ranks) -> None:
        while True:
            plan = self.scheduler.schedule()
            loaded = [job for job in self._preloads if job.groups[0].is_pinned and self.residency.is_ready(job.adapter)]
            for job in loaded:
                self._end(job)
            for command in self.residency.commands:
                ranks.broadcast(command, self._timeout)
            self.residency.commands.clear()
            if plan:
                ranks.broadcast(plan.step(), self._timeout)
            elif not loaded:
                break
        for what, is_owed in ((_STEP, self.scheduler.in_flight), (_LOAD, self.residency.is_loading)):
            if is_owed:  # every sign of progress has removed its deadline
                self._deadlines.setdefault(what, time.monotonic() + self._timeout)

    def _recover(self, cause: str) -> None:
        """The controller has every token, so all that is lost is KV, and requests go on as after a preemption."""
        self.deployment.ranks.report_to(None)
        self._ranks, self._deadlines = None, {}
        self._recovery.begin(self.deployment, cause)
        blamed, loading = self.scheduler.restart(), self.residency.blame()
        if loading and loading[1] >= _MOST_FAULTS:
            self._recovery.explain(_MOST_FAULTS)
            self._give_up(loading[0], f"the ranks failed {_MOST_FAULTS} times while loading it. Last: {cause}")
        for job in {self._owners[group] for group in blamed if group.faults >= _MOST_FAULTS and group in self._owners}:
            self._recovery.explain(_MOST_FAULTS)
            self._end(job, ManyLoraError(f"the ranks failed {_MOST_FAULTS} times on this request. Last: {cause}"))

    def _resume(self, deployment: Deployment | EngineError) -> None:
        if isinstance(deployment, EngineError):
            raise deployment
        self.residency.restart()
        deployment.ranks.report_to(self._inbox)
        self.deployment, self._ranks = deployment, deployment.ranks

    def _start(self, job: Job) -> None:
        if job not in self._unfinished:  # its cancellation overtook it while a fault was being looked into
            return
        try:
            job.start(self.scheduler)
        except ManyLoraError as error:
            self._end(job, error)
            return
        self._owners |= dict.fromkeys(job.groups, job)
        if isinstance(job, Preload):
            self._preloads.add(job)
        if not job.groups:
            self._end(job)

    def _take_outputs(self, outputs: Outputs) -> None:
        plan = self.scheduler.in_flight.popleft()
        results = zip(plan.outputs, outputs.tokens.tolist(), outputs.logprobs.tolist(), strict=True)
        for index, (sequence, token, logprob) in enumerate(results):
            if not self.scheduler.accept(sequence, token):
                continue
            if sequence.wanted < sequence.quiet_until and token not in sequence.stop_tokens and not isnan(logprob):
                continue
            job = self._owners[sequence.group]
            try:
                sample = Sample(token, logprob, outputs.top_logprobs.get(index, {}), outputs.candidates.get(index))
                job.take(self.scheduler, sequence, sample)
            except ManyLoraError as error:
                self._end(job, error)
                continue
            if not sequence.group.sequences:
                job.groups.remove(sequence.group)
                self._remove(sequence.group)
                if not job.groups:
                    self._end(job)

    def _give_up(self, adapter: Registration, reason: str) -> None:
        adapter.is_retired |= adapter.files is not None  # so that a folder's entry is read afresh next time
        for job in {job for job in self._owners.values() if job.adapter is adapter}:
            self._end(job, ManyLoraError(f"adapter {show(adapter.name)}: {reason}"))

    def _remove(self, group: Group) -> None:
        self.scheduler.remove(group)
        del self._owners[group]

    def _end(self, job: Job, error: ManyLoraError | None = None) -> None:
        with self._lock:
            if job not in self._unfinished:
                return
            self._unfinished.remove(job)
        while job.groups:
            self._remove(job.groups.pop())
        self._preloads.discard(job)
        job.error = error
        job.events.put(job)
