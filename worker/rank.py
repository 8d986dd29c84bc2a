"""The rank loop: carries out the controller's commands, in order."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from manylora.errors import ManyLoraError
from manylora.kernels.interface import Kernels
from manylora.kernels.select import select_kernels
from manylora.layout import Layout
from manylora.plan import (
    Allocate,
    Commit,
    Evict,
    Load,
    Loaded,
    Measure,
    Outputs,
    Prepare,
    Prepared,
    Progress,
    Ready,
    Step,
)
from manylora.worker.adapters import AdapterSlice, read_slice
from manylora.worker.groups import Communicator
from manylora.worker.host import free_bytes, usable_cores
from manylora.worker.measure import measure
from manylora.worker.runner import Runner
from manylora.worker.session import Session
from manylora.worker.weights import WeightReader


class Rank:
    def __init__(self, session: Session, connect: Callable[[Load, Layout, Kernels], Communicator]) -> None:
        self._session, self._connect = session, connect
        self._loader = ThreadPoolExecutor(1, "manylora-adapters")
        self._replier = ThreadPoolExecutor(1, "manylora-outputs")  # waits for a step while the next is being queued
        self._prepared: dict[int, AdapterSlice] = {}
        self._slots: dict[int, int] = {}

    def serve(self, on_lost: Callable[[], None]) -> None:
        try:
            with torch.inference_mode():
                self._session.run(self._handle, on_lost)
        finally:
            for pool in (self._loader, self._replier):
                pool.shutdown(cancel_futures=True)

    def _handle(self, command: object) -> None:
        match command:
            case Step():
                outputs = self._runner.step(command)
                if outputs and self._layout.tp_rank == 0:
                    self._replier.submit(self._reply, outputs) if self._stream.is_asynchronous else self._reply(outputs)
            case Prepare():
                self._loader.submit(self._prepare, command)
            case Commit(adapter_id, slot):
                self._prepared[adapter_id].finish(self._peers.group)
                self._runner.tables.install(slot, self._prepared.pop(adapter_id))
                self._slots[adapter_id] = slot
            case Evict(adapter_id):
                self._evict(adapter_id)
            case Load():
                self._load(command)
            case Allocate():
                self._runner.allocate(command)
                if self._stream.is_asynchronous:
                    self._runner.warm_up(self._report_life, record=True)
                self._session.send(Ready())
            case Measure(floats):
                self._session.send(measure(floats, self._layout, self._peers, self._stream))
            case _:
                raise TypeError(f"unknown command {command!r}")

    def _reply(self, outputs: Callable[[], Outputs]) -> None:
        try:
            self._session.send(outputs())
        except Exception as error:  # a GPU reports a kernel's fault to whoever waits for it
            self._session.report(error)

    def _report_life(self) -> None:
        self._session.send(Progress(len(self._layout.layers)))

    def _load(self, load: Load) -> None:
        options, rank = load.options, self._session.rank
        self._layout = layout = Layout(load.spec, options.tp, options.pp, rank, options.layer_split)
        device, threads = torch.device(load.devices[rank]), min(load.threads[rank], usable_cores())
        kernels, warnings = select_kernels(options.backend, device, getattr(torch, options.dtype), threads)
        self._kernels, self._stream, self._peers = kernels, kernels.stream, self._connect(load, layout, kernels)
        self._weights = WeightReader(load.tensors, layout, kernels).read(
            lambda done: self._session.send(Progress(done))
        )
        self._runner = Runner(self._weights, layout, options, kernels, self._peers)
        if self._stream.is_asynchronous:  # what is free after this is free for good: torch keeps the scratch memory
            self._runner.allocate(Allocate(1, options.max_model_len or load.spec.max_positions))
            self._runner.warm_up(self._report_life, record=False)
        self._session.send(
            Loaded(
                backend=kernels.name,
                is_asynchronous=self._stream.is_asynchronous,
                block_bytes=self._runner.block_bytes,
                free_bytes=free_bytes(device, options.gpu_memory_utilization),
                warnings=tuple(warnings),
            )
        )

    def _prepare(self, command: Prepare) -> None:
        """On the loader's thread, so that running requests never wait for a disk. A fault fails this adapter alone."""
        error = None
        try:
            with torch.inference_mode(), self._stream.aside():
                adapter = read_slice(command.changes, self._layout, self._kernels.in_background(), self._weights)
            self._prepared[command.adapter_id] = adapter
        except Exception as fault:
            error = str(fault) if isinstance(fault, ManyLoraError) else f"{self._layout.describe()}: {fault!r}"
        self._session.send(Prepared(command.adapter_id, error))

    def _evict(self, adapter_id: int) -> None:
        self._prepared.pop(adapter_id, None)
        if adapter_id in self._slots:
            adapter, wait = self._runner.tables.clear(self._slots.pop(adapter_id)), self._stream.mark()
            # Queued steps may still read it. The loader lets go of it after those, and before it loads the next.
            self._loader.submit(lambda _: wait(), adapter)
