"""The rank loop: carries out the controller's commands, in order."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from manylora.errors import ManyLoraError
from manylora.kernels.interface import Kernels
from manylora.kernels.select import select_kernels
from manylora.layout import Layout
from manylora.plan import Allocate, Commit, Evict, Load, Loaded, Prepare, Prepared, Progress, Ready, Step
from manylora.worker.adapters import AdapterSlice, read_slice
from manylora.worker.groups import Communicator
from manylora.worker.host import free_bytes, usable_cores
from manylora.worker.runner import Runner
from manylora.worker.session import Session
from manylora.worker.weights import WeightReader


class Rank:
    def __init__(self, session: Session, connect: Callable[[Load, Layout, Kernels], Communicator]) -> None:
        self._session, self._connect = session, connect
        self._loader = ThreadPoolExecutor(1, "manylora-adapters")
        self._prepared: dict[int, AdapterSlice] = {}
        self._slots: dict[int, int] = {}

    def serve(self, on_lost: Callable[[], None]) -> None:
        try:
            with torch.inference_mode():
                self._session.run(self._handle, on_lost)
        finally:
            self._loader.shutdown(cancel_futures=True)

    def _handle(self, command: object) -> None:
        match command:
            case Step():
                outputs = self._runner.step(command)
                if outputs is not None and self._layout.tp_rank == 0:
                    self._session.send(outputs)
            case Prepare():
                self._loader.submit(self._prepare, command)
            case Commit(adapter_id, slot):
                self._runner.tables.install(slot, self._prepared.pop(adapter_id))
                self._slots[adapter_id] = slot
            case Evict(adapter_id):
                self._prepared.pop(adapter_id, None)
                if adapter_id in self._slots:
                    self._runner.tables.clear(self._slots.pop(adapter_id))
            case Load():
                self._load(command)
            case Allocate():
                self._runner.allocate(command)
                self._session.send(Ready())
            case _:
                raise TypeError(f"unknown command {command!r}")

    def _load(self, load: Load) -> None:
        options, rank, device = load.options, self._session.rank, torch.device(load.device)
        self._layout = layout = Layout(load.spec, options.tp, options.pp, rank, options.layer_split)
        threads = min(load.threads[rank], usable_cores())
        kernels, warnings = select_kernels(options.backend, device, getattr(torch, options.dtype), threads)
        self._kernels = kernels
        kernels.use_threads(threads)
        peers = self._connect(load, layout, kernels)
        weights = WeightReader(load.tensors, layout, kernels).read(lambda done: self._session.send(Progress(done)))
        self._runner = Runner(weights, layout, options, kernels, peers)
        self._session.send(
            Loaded(
                backend=kernels.name,
                block_bytes=self._runner.model.block_bytes,
                free_bytes=free_bytes(device, options.gpu_memory_utilization),
                warnings=tuple(warnings),
            )
        )

    def _prepare(self, command: Prepare) -> None:
        """On the loader's thread, so that running requests never wait for a disk. A fault fails this adapter alone."""
        error = None
        try:
            self._kernels.use_threads(1)
            self._prepared[command.adapter_id] = read_slice(command.loras, self._layout, self._kernels)
        except Exception as fault:
            error = str(fault) if isinstance(fault, ManyLoraError) else f"{self._layout.describe()}: {fault!r}"
        self._session.send(Prepared(command.adapter_id, error))
