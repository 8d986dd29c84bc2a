"""Passes the front end's requests to the replicas' cores, and hands their results to the callers."""

import contextlib
import math
import os
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial

from manylora.adapters.registry import Registration
from manylora.cluster.deploy.startup import Deployment
from manylora.errors import EngineError, ManyLoraError, show
from manylora.frontend.call import Call, wake
from manylora.frontend.grammars.client import Grammars
from manylora.frontend.placements import Placements
from manylora.frontend.replica import Replica
from manylora.frontend.requests import Generation, Request, Sleeping
from manylora.model.budgets import LoraScratch
from manylora.protocol import messages
from manylora.protocol.commands import Span, Trace, Traced
from manylora.results import RankInfo

_STATES = ("ready", "sleeping", "recovering")  # an engine has the first that any of its replicas has


class AsleepError(EngineError):
    """The engine takes no requests until it is woken."""


class CoreClient:
    """Its methods may be called from any thread, and never wait for a core.

    Callers only queue tasks for the router's thread. That thread and the replicas' output threads take turns under one
    lock, and the latter do each request's text work.
    """

    def __init__(self, deployments: list[Deployment], *, in_own_process: bool) -> None:
        first = deployments[0]
        self._lora_scratch = LoraScratch.of(first.infos[0].backend, first.options, first.model.spec)
        self._pid = os.getpid()
        self._open: set[Request] = set()  # submitted, and neither ended nor cancelled
        self.pinned_names: set[str] = set()  # no version of these adapters is evicted to make room
        self._calls: set[Call] = set()  # those that have new events
        self._tasks = queue.SimpleQueue[Callable[[], None] | None]()
        self._traces = queue.SimpleQueue[tuple[int, Traced]]()
        self.error: EngineError | None = None  # why the engine has stopped
        self.is_sleeping = False  # from an order to sleep until the ranks have woken
        self._submitting = threading.Lock()  # so that no request is submitted after an order to sleep
        self._lock = threading.Lock()
        self.grammars = Grammars(self._send_masks, self._fail)
        self.replicas = [Replica(number, each, self) for number, each in enumerate(deployments)]
        self._states = [replica.state for replica in self.replicas]  # as of each one's last report
        self._placements = Placements(self.replicas, self._report_end, self.grammars.forget)
        self._thread = threading.Thread(target=self._run, name="manylora-router", daemon=True)
        self._thread.start()
        try:
            for replica in self.replicas:
                replica.start(core_in_own_process=in_own_process)
        except BaseException:
            self.close()
            raise

    def bytes_of(self, adapter: Registration) -> int:
        return adapter.size.bytes + self._lora_scratch.own_bytes(adapter.size.rank)

    def submit(self, requests: Sequence[Request]) -> None:
        if os.getpid() != self._pid:
            raise EngineError("the engine belongs to the process that this one was forked from; start another here")
        budget = min(replica.config.adapter_bytes for replica in self.replicas)
        for adapter in {request.adapter for request in requests if request.adapter}:
            if (size := self.bytes_of(adapter)) > budget:
                raise ManyLoraError(
                    f"adapter {show(adapter.name)} needs {size} bytes on a rank, but the room for adapters is "
                    f"{budget}; raise adapter_cache_bytes"
                )
        with self._submitting:
            if requests and isinstance(order := requests[0], Sleeping):
                self.is_sleeping = self.is_sleeping or order.level > 0
            elif self.is_sleeping and not self.error:
                raise AsleepError("the engine is asleep; call wake_up first")
            # Add first and check second: `_run` ends the open requests only after the error is set, so it misses none.
            self._open.update(requests)
            if self.error:
                self.cancel(requests)
                raise EngineError(*self.error.args)
            for first in range(0, len(requests), size := self._placements.part_size):
                self._tasks.put(partial(self._place, requests[first : first + size]))

    def cancel(self, requests: Sequence[Request]) -> None:
        self._open.difference_update(requests)
        if not self.error:
            self._tasks.put(partial(self._cancel, requests))

    def retire(self, adapter: Registration) -> None:
        """Frees a version's memory once the requests under way have finished."""
        adapter.is_retired = True
        self._tasks.put(partial(self._retire, adapter.id))

    @property
    def ranks(self) -> list[RankInfo]:
        return [info for replica in self.replicas for info in replica.supervisor.deployment.infos]

    def stats(self) -> messages.Stats:
        each = [replica.stats() for replica in self.replicas]
        state = "stopped" if self.error else min((stats.state for stats in each), key=_STATES.index)
        numbers = (field.name for field in fields(messages.Stats) if field.type in (int, float))
        sums = {name: sum(getattr(stats, name) for stats in each) for name in numbers}
        busy_seconds = tuple(map(sum, zip(*(stats.busy_seconds for stats in each), strict=True)))
        return replace(each[0], **sums, state=state, busy_seconds=busy_seconds)

    def trace(self, *, is_on: bool) -> list[tuple[Span, ...]]:
        for replica in self.replicas:
            self._tasks.put(partial(replica.send, Trace(is_on)))
        try:
            traces = [self._traces.get(timeout=self.replicas[0].config.step_timeout) for _ in self.ranks]
        except queue.Empty:
            raise EngineError("the ranks did not send their timelines") from None
        return [trace.spans for _, trace in sorted(traces, key=lambda each: (each[0], each[1].rank))]

    def close(self) -> None:
        """Ends every request with an error, and then the cores and the ranks."""
        if os.getpid() != self._pid:  # a forked child shares the sockets, and must leave them be
            return
        self.stop(EngineError("the engine has been closed"))
        for replica in self.replicas:
            replica.supervisor.close()
        threads = [self._thread, *(thread for replica in self.replicas for thread in replica.threads)]
        if threading.current_thread() not in threads:  # the garbage collector may call this on any thread
            for thread in threads:
                thread.join(5)

    def stop(self, error: EngineError) -> None:
        self.error = self.error or error
        self._tasks.put(None)
        for replica in self.replicas:
            replica.stop()

    def has_others(self, replica: Replica) -> bool:
        """Whether another replica serves, or is still allowed to restart."""
        return any(other is not replica and not other.supervisor.is_resting for other in self.replicas)

    def rebalance(self) -> None:
        self._tasks.put(self._placements.rebalance)

    def take_report(self, replica: Replica, report: list[object]) -> None:
        with self._lock:
            for message in report:
                self._handle(replica, message)
            if self._states[replica.number] != replica.state:
                self._states[replica.number] = replica.state
                if replica.is_lost:
                    self._placements.lose_ranks(replica)
                elif replica.is_ready:
                    self._placements.rebalance()
            wake(self._calls)  # only now, or they would contend with this thread for the interpreter

    def lose_core(self, replica: Replica) -> None:
        with self._lock:
            adapters = replica.replace_link()
            self._states[replica.number] = replica.state
            self._placements.lose_core(replica)
            for adapter in adapters:
                adapter.is_resident &= self._placements.router.is_held(adapter.id)
            wake(self._calls)

    def _run(self) -> None:
        try:
            while self._do(self._tasks.get()):
                pass
        except Exception:
            self.stop(EngineError(traceback.format_exc()))
        with self._lock:
            self._placements.by_id.clear()
            for request in self._open.copy():
                request.error = self.error
                self._report_end(request)
            wake(self._calls)
        self.grammars.close()

    def _do(self, task: Callable[[], None] | None) -> bool:
        """Returns False at the end of the tasks."""
        if task:
            with self._lock:
                task()
                wake(self._calls)
        return task is not None

    def _place(self, requests: Sequence[Request]) -> None:
        self._placements.place((request, 0) for request in requests if request in self._open)

    def _cancel(self, requests: Sequence[Request]) -> None:
        self._placements.cancel(filter(None, (self._placements.by_id.get(request.id) for request in requests)))

    def _retire(self, adapter_id: int) -> None:
        self._placements.router.forget_adapter(adapter_id)
        for replica in self.replicas:
            replica.send(messages.RetireAdapter(adapter_id))

    def _send_masks(self, masks: messages.Masks) -> None:
        if placement := self._placements.by_id.get(masks.request):
            placement.replica.send(masks)

    def _fail(self, request: Request, error: ManyLoraError) -> None:
        """Ends a request with this error, once its core has confirmed its cancellation."""

        def cancel() -> None:
            if placement := self._placements.by_id.get(request.id):
                placement.replica.send(messages.Cancel((request.id,)))

        request.error = request.error or error
        self._tasks.put(cancel)

    def _generation(self, request_id: int) -> Generation | None:
        placement = self._placements.by_id.get(request_id)
        return placement.request if placement and isinstance(placement.request, Generation) else None

    def _handle(self, replica: Replica, message: object) -> None:
        match message:
            case messages.StepOutputs():
                self._take_outputs(replica, message)
            case messages.Finished():
                if placement := self._placements.remove(message.request):
                    if placement.request in self._open and not placement.request.error:
                        placement.request.finish(message)
                    self._report_end(placement.request)
            case messages.NeedMasks(request_id):
                if request := self._generation(request_id):
                    self.grammars.advance(request, message)
            case messages.CheckStops(request_id, answers):
                if request := self._generation(request_id):
                    replica.send(messages.StopsFound(request_id, tuple(map(request.ends_in_stop, answers))))
            case messages.AdapterState(adapter_id, state):
                adapter, router = replica.adapter(adapter_id), self._placements.router
                router.note_adapter(replica.number, adapter_id, is_held=state == "resident")
                if adapter:
                    adapter.is_resident = router.is_held(adapter_id)
                    if state == "failed" and adapter.files is not None:  # so that the folder's entry is read afresh
                        self.retire(adapter)
            case Traced():
                self._traces.put((replica.number, message))

    def _take_outputs(self, replica: Replica, step: messages.StepOutputs) -> None:
        columns = (step.requests.tolist(), step.answers.tolist(), step.tokens.tolist(), step.logprobs.tolist())
        placements, is_open = self._placements.by_id, self._open.__contains__
        for entry, (request_id, index, token, logprob) in enumerate(zip(*columns, strict=True)):
            if (placement := placements.get(request_id)) and is_open(request := placement.request):
                placement.losses = 0
                self._calls.add(call := request.call)
                call.num_tokens += 1
                if math.isnan(logprob):
                    if error := request.error_for_nan(index):
                        self._fail(request, error)
                elif request.take(index, token, logprob, step.top_logprobs.get(entry)):
                    replica.send(messages.StopAnswer(request_id, index))

    def _report_end(self, request: Request) -> None:
        with contextlib.suppress(KeyError):  # it has been cancelled
            self._open.remove(request)
            request.call.events.append(request)
            self._calls.add(request.call)
