"""The rank loop: carries out commands, in order."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from manylora.errors import ManyLoraError
from manylora.kernels.dense import HostCopy
from manylora.kernels.interface import Kernels
from manylora.kernels.select import select_kernels
from manylora.model.budgets import LoraScratch, slot_bytes
from manylora.model.layout import Layout
from manylora.protocol import commands
from manylora.worker.adapters.host_cache import HostCache
from manylora.worker.adapters.loading import AdapterSlice, read_slice
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import Communicator
from manylora.worker.comm.measure import measure
from manylora.worker.comm.watch import Watch
from manylora.worker.host import free_bytes, usable_cores
from manylora.worker.model.weights import WeightReader, Weights
from manylora.worker.runner import Runner
from manylora.worker.session import Session
from manylora.worker.timeline import Timeline

_REPORT_SECONDS = 0.25


class Rank:
    def __init__(self, session: Session, connect: Callable[[commands.Load, Layout, Kernels], Communicator]) -> None:
        self._session, self._connect = session, connect
        self._loader = ThreadPoolExecutor(1, "manylora-adapters")
        self._replier = ThreadPoolExecutor(1, "manylora-replies")  # waits for a step while the next is being queued
        self._prepared: dict[int, AdapterSlice] = {}
        self._slots: dict[int, int] = {}
        self._weights: Weights | None = None
        self._host_copy: HostCopy | None = None  # of a GPU's weights, while it sleeps
        self._timeline = Timeline()
        self._busy_due = self._life_due = 0.0
        self._report_starting = partial(self._report_life, session.tell_supervisor)
        self._report_loading = partial(self._report_life, session.tell_core)

    def serve(self, on_lost: Callable[[], None]) -> None:
        try:
            with torch.inference_mode():
                self._session.run(self._handle, on_lost)
        finally:
            for pool in (self._loader, self._replier):
                pool.shutdown(cancel_futures=True)
            vars(self).clear()  # frees the memory now: the garbage collector may never look at this rank's cycles

    def _handle(self, command: object) -> None:
        match command:
            case commands.Step():
                self._step(command)
            case commands.Prepare():
                self._loader.submit(self._prepare, command)
            case commands.Commit(adapter_id, slot):
                with self._timeline.span("commit", adapter=adapter_id, slot=slot):
                    self._prepared[adapter_id].finish(self._peers.group)
                    self._tables.install(slot, self._prepared.pop(adapter_id))
                self._slots[adapter_id] = slot
                self._session.tell_core(commands.Prepared(adapter_id, None))
            case commands.Evict():
                self._evict(command)
            case commands.Load():
                self._load(command)
            case commands.Allocate():
                self._sizes, self._host_cache = command, HostCache(command.host_bytes)
                self._runner.allocate(command)
                self._warm_up(self._report_starting)
                self._session.tell_supervisor(commands.Ready())
            case commands.Sleep(level):
                self._sleep(level)
                self._session.tell_core(commands.Done())
            case commands.Wake():
                self._session.tell_core(commands.Done(self._attempt(self._wake)))
            case commands.WarmUp():
                self._host_copy = None
                self._warm_up(self._report_loading)
                self._session.tell_core(commands.Done())
            case commands.Measure(floats):
                self._session.tell_supervisor(measure(floats, self._layout, self._peers, self._stream))
            case commands.Trace(is_on):
                self._session.tell_core(commands.Traced(self._session.rank, self._timeline.switch(is_on)))
            case _:
                raise TypeError(f"unknown command {command!r}")

    def _step(self, step: commands.Step) -> None:
        self._watch.begin_step()
        rows, tokens = len(step.segments), len(step.tokens) + len(step.source_tokens)
        with self._timeline.span("decode" if rows == tokens else "prefill", rows=rows, tokens=tokens):
            outputs = self._runner.step(step)
        self._watch.end_step()
        replies: list[Callable[[], object]] = [outputs] if outputs else []
        if time.monotonic() > self._busy_due:
            self._busy_due, spans, self._watch.spans = time.monotonic() + _REPORT_SECONDS, self._watch.spans, []
            replies.append(lambda: commands.Busy(self._layout.stage, sum(span() for span in spans)))
        for reply in replies if self._layout.tp_rank == 0 else ():
            self._replier.submit(self._reply, reply) if self._stream.is_asynchronous else self._reply(reply)

    def _reply(self, make: Callable[[], object]) -> None:
        try:
            self._session.tell_core(make())
        except Exception as error:  # a GPU reports a kernel's fault to whoever waits for it
            self._session.report(error)

    def _report_life(self, tell: Callable[[object], None]) -> None:
        """Says, at intervals, that a long task is not stuck."""
        if time.monotonic() > self._life_due:
            self._life_due = time.monotonic() + _REPORT_SECONDS
            tell(commands.Progress(len(self._layout.layers)))

    def _load(self, load: commands.Load) -> None:
        options, rank = load.options, self._session.rank
        self._layout = layout = Layout.of(load.spec, options, rank)
        device, threads = torch.device(load.devices[rank]), min(load.threads[rank], usable_cores())
        kernels, warnings = select_kernels(options.backend, device, getattr(torch, options.dtype), threads)
        self._kernels, self._stream, self._peers = kernels, kernels.stream, self._connect(load, layout, kernels)
        self._watch = Watch(kernels.stream, self._timeline)
        self._loader_kernels = self._loader.submit(kernels.in_background)
        self._session.last_collective = self._watch.last_collective
        self._session.gpu_progress = self._watch.gpu_progress
        self._model = load
        self._tables = PointerTables(layout, kernels.stream, LoraScratch.of(kernels.name, options, load.spec))
        self._make_runner(self._session.tell_supervisor)
        if self._stream.is_asynchronous:  # what is free after this is free for good: torch keeps the scratch memory
            self._runner.allocate(commands.Allocate(1, options.max_model_len or load.spec.max_positions, num_states=1))
            self._runner.warm_up(self._report_starting, record=False)
        self._session.tell_supervisor(
            commands.Loaded(
                backend=kernels.name,
                is_asynchronous=self._stream.is_asynchronous,
                block_bytes=self._runner.block_bytes,
                state_bytes=self._runner.state_bytes,
                free_bytes=free_bytes(device, options.gpu_memory_utilization),
                warnings=tuple(warnings),
                free_host_bytes=free_bytes(torch.device("cpu"), 1),
                slot_bytes=slot_bytes(layout),
            )
        )

    def _make_runner(self, tell: Callable[[object], None]) -> None:
        """Reads the weights first, unless this rank still has them."""
        layout, kernels, peers = self._layout, self._kernels, self._watch.around(self._peers)
        reader = WeightReader(self._model.tensors, layout, kernels, self._model.options.codes_with_rounded_inputs)
        self._weights = self._weights or reader.read(lambda done: tell(commands.Progress(done)))
        self._runner = Runner(self._weights, self._tables, layout, self._model.options, kernels, peers)

    def _warm_up(self, report: Callable[[], None]) -> None:
        if self._stream.is_asynchronous:
            self._runner.warm_up(report, record=True)

    def _sleep(self, level: int) -> None:
        self._stream.mark()()
        self._loader.submit(lambda: None).result()  # by then it has let go of the evicted adapters
        vars(self).pop("_runner", None)  # with its KV, buffers and recordings
        if level == 2:
            self._weights = self._host_copy = None
            self._host_cache = HostCache(self._sizes.host_bytes)
        elif self._weights and self._stream.is_asynchronous:
            self._host_copy = self._host_copy or HostCopy(weight for weight, _ in self._weights.places.values())
            self._host_copy.free_device()
        self._kernels.release()

    def _wake(self) -> None:
        if self._host_copy:
            self._host_copy.restore()
        self._make_runner(self._session.tell_core)
        self._runner.allocate(self._sizes)

    def _attempt(self, work: Callable[[], None]) -> str | None:
        """Does work whose failure need not end this rank, and returns its error."""
        try:
            work()
        except Exception as fault:
            return str(fault) if isinstance(fault, ManyLoraError) else f"{self._layout.describe()}: {fault!r}"
        return None

    def _prepare(self, command: commands.Prepare) -> None:
        """Reads an adapter on the loader's thread, so that steps never wait for a disk."""
        key = command.adapter_id

        def read() -> None:
            assert self._weights is not None
            with self._timeline.span("load", "adapters", adapter=key), torch.inference_mode(), self._stream.aside():
                kernels, changes = self._loader_kernels.result(), self._session.unpack(command.changes)
                cache, scratch = self._host_cache, self._tables.lora_scratch
                adapter = read_slice(
                    key, changes, self._layout, kernels, self._weights, cache, scratch, self._report_loading
                )
            self._prepared[key] = adapter

        self._session.tell_core(commands.Prepared(key, self._attempt(read)))

    def _evict(self, command: commands.Evict) -> None:
        self._prepared.pop(adapter_id := command.adapter_id, None)
        if not command.may_return:
            self._loader.submit(self._host_cache.drop, adapter_id)
        if adapter_id in self._slots:
            adapter, wait = self._tables.clear(self._slots.pop(adapter_id)), self._stream.mark()
            # Queued steps may still read it. The loader lets go of it after those, and before it loads the next.
            self._loader.submit(lambda _: wait(), adapter)
