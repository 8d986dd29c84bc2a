"""The front end's side of the border: it starts the core, sends it messages, and hands out what comes back."""

import math
import os
import queue
import socket
import subprocess
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from manylora.adapters.registry import Registration
from manylora.cluster import loop
from manylora.cluster.deploy.startup import Deployment
from manylora.cluster.deploy.supervisor import Supervisor
from manylora.errors import EngineError, ManyLoraError, show
from manylora.frontend.call import Call, wake
from manylora.frontend.grammars.client import Grammars
from manylora.frontend.requests import Generation, Request, Sleeping
from manylora.frontend.shortage import ShortageLog
from manylora.model.budgets import LoraScratch
from manylora.model.kv_spec import table_windows
from manylora.protocol import messages
from manylora.protocol.commands import Span, Trace, Traced
from manylora.protocol.processes import describe_exit, next_batch, start_child
from manylora.protocol.session import Failed
from manylora.protocol.wire import Channel, pack
from manylora.results import RankInfo


class AsleepError(EngineError):
    """The engine takes no requests until it is woken."""


class CoreClient:
    """Its methods may be called from any thread, and never wait for the core.

    A writer thread empties the outbox. An output thread reads the core's reports, and does each request's text work.
    """

    def __init__(self, deployment: Deployment, *, in_own_process: bool) -> None:
        self._config = config = _config_of(deployment)
        self._lora_scratch = LoraScratch.of(deployment.infos[0].backend, deployment.options, deployment.model.spec)
        self._shipper = deployment.shipper
        self._pid = os.getpid()
        self._part_size = max(256, config.max_rows)  # the most requests in one message
        self._requests: dict[int, Request] = {}  # submitted, and neither ended nor cancelled
        self._adapters: dict[int, Registration] = {}  # those that the core knows; only the writer changes this
        self.pinned_names: set[str] = set()  # no version of these adapters is evicted to make room
        self._calls: set[Call] = set()  # those that the present report has concerned
        self._outbox = queue.SimpleQueue[Any]()
        self._shortage = ShortageLog()
        self._traces = queue.SimpleQueue[Traced]()
        self._stats = messages.Stats(
            state="ready",
            kv_blocks=config.num_blocks,
            adapter_bytes=config.adapter_bytes,
            busy_seconds=(0,) * config.num_stages,
        )
        self.error: EngineError | None = None  # why the engine has stopped
        self.is_sleeping = False  # from an order to sleep until the ranks have woken
        self._submitting = threading.Lock()  # so that no request follows that order
        self._supervisor = Supervisor(deployment)
        self.grammars = Grammars(self._outbox.put, self._fail)
        self._process: subprocess.Popen[bytes] | None = None
        self._threads = [threading.Thread(target=self._write, name="manylora-writer", daemon=True)]
        self._threads.append(threading.Thread(target=self._read, name="manylora-outputs", daemon=True))
        if in_own_process:
            self._process, connection = start_child(loop.__name__)
        else:
            connection, theirs = socket.socketpair()
            self._threads.append(threading.Thread(target=loop.serve, args=(theirs,), name="manylora-core", daemon=True))
        self._channel = Channel(connection)
        self._channel.send([config])
        self._supervisor.start(self._attach, lambda cause: self._outbox.put(messages.Detach(cause)), self._stop)
        for thread in self._threads:
            thread.start()

    def _bytes_of(self, adapter: Registration) -> int:
        return adapter.size.bytes + self._lora_scratch.own_bytes(adapter.size.rank)

    def submit(self, requests: Sequence[Request]) -> None:
        if os.getpid() != self._pid:
            raise EngineError("the engine belongs to the process that this one was forked from; start another here")
        budget = self._config.adapter_bytes
        for adapter in {request.adapter for request in requests if request.adapter}:
            if (size := self._bytes_of(adapter)) > budget:
                raise ManyLoraError(
                    f"adapter {show(adapter.name)} needs {size} bytes on a rank, but the room for adapters is "
                    f"{budget}; raise adapter_cache_bytes"
                )
        with self._submitting:
            if requests and isinstance(order := requests[0], Sleeping):
                self.is_sleeping = self.is_sleeping or order.level > 0
            elif self.is_sleeping and not self.error:
                raise AsleepError("the engine is asleep; call wake_up first")
            # In this order `_read` needs no lock: it sets the error before it ends the requests that it finds.
            self._requests.update({request.id: request for request in requests})
            if self.error:
                self.cancel(requests)
                raise EngineError(*self.error.args)
            self._outbox.put(list(requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._requests.pop(request.id, None)
        if not self.error:
            self._outbox.put(messages.Cancel(tuple(request.id for request in requests)))

    def retire(self, adapter: Registration) -> None:
        """Frees a version's memory once the requests under way have finished."""
        adapter.is_retired = True
        self._outbox.put(messages.RetireAdapter(adapter.id))

    @property
    def ranks(self) -> list[RankInfo]:
        return self._supervisor.deployment.infos

    def stats(self) -> messages.Stats:
        is_restarting = self._supervisor.is_restarting and not self._supervisor.is_paused
        state = "stopped" if self.error else "recovering" if is_restarting else self._stats.state
        return replace(self._stats, state=state, restarts=self._supervisor.restarts)

    def trace(self, *, is_on: bool) -> list[tuple[Span, ...]]:
        self._outbox.put(Trace(is_on))
        try:
            traces = [self._traces.get(timeout=self._config.step_timeout) for _ in range(self._config.num_ranks)]
        except queue.Empty:
            raise EngineError("the ranks did not send their timelines") from None
        return [trace.spans for trace in sorted(traces, key=lambda trace: trace.rank)]

    def close(self) -> None:
        """Ends every request with an error, and then the core and the ranks."""
        if os.getpid() != self._pid:  # a forked child shares the sockets, and must leave them be
            return
        self._stop(EngineError("the engine has been closed"))
        self._supervisor.close()
        if threading.current_thread() not in self._threads:  # the garbage collector may call this on any thread
            for thread in self._threads:
                thread.join(5)

    def _stop(self, error: EngineError) -> None:
        self.error = self.error or error
        self._channel.shut_down()

    def _attach(self, deployment: Deployment, restarts: int) -> None:
        self._outbox.put((messages.Attach(restarts), deployment.ranks.take_core_sockets()))

    def _fail(self, request: Request, error: ManyLoraError) -> None:
        """Ends a request with this error, once the core has confirmed its cancellation."""
        request.error = request.error or error
        self._outbox.put(messages.Cancel((request.id,)))

    def _write(self) -> None:
        try:
            while self._send(next_batch(self._outbox)):
                pass
        except OSError:
            pass  # the output thread finds the stream closed too, and says why
        except Exception:
            self._stop(EngineError(traceback.format_exc()))

    def _send(self, items: list[Any]) -> bool:
        """Returns False at the end of the outbox."""
        if None in items:
            return False
        batch: list[object] = []
        for message in (message for item in items for message in self._messages_for(item)):
            batch.append(message)
            if isinstance(message, messages.Submit) and len(message.requests) == self._part_size:
                self._channel.send(batch)  # the core plans a step between the parts of a large call
                batch = []
        self._channel.send(batch)
        for item in items:
            for connection in item[1] if isinstance(item, tuple) else ():
                self._channel.send_socket(connection)
        return True

    def _messages_for(self, item: object) -> Iterator[object]:
        """The messages for an item of the outbox: a list of requests, a message, or a message and its sockets."""
        if isinstance(item, list):
            named = {each.adapter.id: each.adapter for each in item if each.adapter}
            new = {key: adapter for key, adapter in named.items() if key not in self._adapters}
            self._adapters |= new
            for adapter in new.values():
                changes = pack(adapter.contents.changes, self._shipper.note)
                yield messages.AddAdapter(adapter.id, adapter.name, self._bytes_of(adapter), changes)
            yield from (messages.PinAdapter(key) for key, each in named.items() if each.name in self.pinned_names)
            for first in range(0, len(item), self._part_size):
                yield messages.Submit(tuple(request.message() for request in item[first : first + self._part_size]))
            for adapter in new.values():
                if adapter.is_retired:  # it lost its name after these requests had looked it up
                    yield from self._messages_for(messages.RetireAdapter(adapter.id))
        elif isinstance(item, messages.RetireAdapter):
            if item.id in self._adapters:
                del self._adapters[item.id]
                yield item
        else:
            yield item[0] if isinstance(item, tuple) else item

    def _read(self) -> None:
        try:
            while True:
                for message in self._channel.receive():
                    self._handle(message)
                wake(self._calls)  # only now, or they would contend with this thread for the interpreter
        except OSError:
            ending = f" ({describe_exit(self._process)})" if self._process and not self.error else ""
            self._stop(EngineError(f"the engine's core has ended{ending}"))
        except Exception:
            self._stop(EngineError(traceback.format_exc()))
        for request_id in list(self._requests):
            if request := self._requests.pop(request_id, None):
                request.error = self.error
                self._report_end(request)
        wake(self._calls)
        self._outbox.put(None)
        self._threads[0].join()
        self._channel.close()
        self.grammars.close()
        self._supervisor.stop()
        if self._process:
            describe_exit(self._process)

    def _handle(self, message: object) -> None:
        match message:
            case messages.StepOutputs():
                self._take_outputs(message)
            case messages.Stats():
                self._stats = message
                self._shortage.note(message)
                self._supervisor.is_paused = message.state == "sleeping"
            case messages.Finished():
                self.grammars.forget(message.request)
                if request := self._requests.pop(message.request, None):
                    if not request.error:
                        request.finish(message)
                    self._report_end(request)
            case messages.NeedMasks(request_id, moves):
                if isinstance(request := self._requests.get(request_id), Generation):
                    self.grammars.advance(request, moves)
            case messages.CheckStops(request_id, answers):
                if isinstance(request := self._requests.get(request_id), Generation):
                    self._outbox.put(messages.StopsFound(request_id, tuple(map(request.ends_in_stop, answers))))
            case messages.AdapterState(adapter_id, state):
                if adapter := self._adapters.get(adapter_id):
                    adapter.is_resident = state == "resident"
                    if state == "failed" and adapter.files is not None:  # so that the folder's entry is read afresh
                        self.retire(adapter)
            case messages.Stalled():
                self._supervisor.report_stall(message)
            case messages.RestartsExplained(count):
                self._supervisor.forgive(count)
            case Traced():
                self._traces.put(message)
            case Failed(reason):
                self._stop(EngineError(reason))

    def _take_outputs(self, step: messages.StepOutputs) -> None:
        columns = (step.requests.tolist(), step.answers.tolist(), step.tokens.tolist(), step.logprobs.tolist())
        for entry, (request_id, index, token, logprob) in enumerate(zip(*columns, strict=True)):
            if request := self._requests.get(request_id):
                self._calls.add(call := request.call)
                call.num_tokens += 1
                if math.isnan(logprob):
                    if error := request.error_for_nan(index):
                        self._fail(request, error)
                elif request.take(index, token, logprob, step.top_logprobs.get(entry)):
                    self._outbox.put(messages.StopAnswer(request_id, index))

    def _report_end(self, request: Request) -> None:
        request.call.events.append(request)
        self._calls.add(request.call)


def _config_of(deployment: Deployment) -> messages.CoreConfig:
    options, budgets = deployment.options, deployment.budgets
    assert options.max_num_batched_tokens is not None
    return messages.CoreConfig(
        num_ranks=options.world_size,
        num_stages=options.pp,
        max_rows=budgets.max_rows,
        max_step_tokens=options.max_num_batched_tokens,
        num_blocks=budgets.num_blocks,
        max_idle_blocks=budgets.max_idle_blocks,
        adapter_bytes=budgets.adapter_bytes,
        max_adapters=budgets.num_slots or None,
        step_timeout=options.step_timeout,
        is_asynchronous=deployment.is_asynchronous,
        windows=table_windows(deployment.model.spec),
        num_states=budgets.num_states,
        max_idle_states=budgets.max_idle_states,
    )
