"""Copies, waits and timing on a device. A CPU does work at once. A GPU queues it, and a step never waits for that."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from manylora.protocol.processes import collector_paused


class Stream:
    is_asynchronous = False

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """Returns a function that waits for the work queued so far, and gives the values. Any thread may call it."""
        return values.numpy

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work queued so far."""
        return lambda: None

    def flag(self) -> Callable[[], bool]:
        """Returns a function that says, without waiting, whether the work queued so far is done."""
        return lambda: True

    def is_idle(self) -> bool:
        """Says, without waiting, whether all queued work is done. A new thread must call this before any flag."""
        return True

    def stopwatch(self) -> Callable[[], Callable[[], float]]:
        """Starts timing. Use as `stop = stopwatch(); read = stop(); seconds = read()`; only `read` waits."""
        started = time.perf_counter()
        return lambda: functools.partial(float, time.perf_counter() - started)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Runs a background thread's work beside the steps. The work is complete when the context exits."""
        yield

    @contextlib.contextmanager
    def staged(self, memory: Tensor) -> Iterator[Tensor]:
        """Yields host bytes to fill. When the context exits, `memory` gets those bytes."""
        yield memory

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        raise NotImplementedError

    def release(self) -> None:
        """Gives the device's unused memory back to the system. No recorded step may be replayed afterwards."""


class CudaStream(Stream):
    """Copies go through pinned memory, since a copy from ordinary memory would wait for the whole queue.
    torch's allocator reuses a pinned buffer only after an event shows that its copy is done."""

    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()  # otherwise memory that this process freed would count as used when KV is sized
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # sums are float32 in cuBLAS too
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self._side, self._capturing = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._newest_graph: torch.cuda.CUDAGraph | None = None

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        host = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values, non_blocking=True)
        wait = self.mark()

        def result() -> NDArray[Any]:
            wait()
            return host.numpy()

        return result

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record()

        def wait() -> None:
            torch.cuda.set_device(self.device)  # otherwise a new thread would open a context on the first GPU
            event.synchronize()

        return wait

    def flag(self) -> Callable[[], bool]:
        event = torch.cuda.Event()
        event.record()
        return event.query

    def is_idle(self) -> bool:
        torch.cuda.set_device(self.device)
        return bool(torch.cuda.current_stream().query())

    def stopwatch(self) -> Callable[[], Callable[[], float]]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()

        def seconds() -> float:
            torch.cuda.set_device(self.device)
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        def stop() -> Callable[[], float]:
            end.record()
            return seconds

        return stop

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        torch.cuda.set_device(self.device)  # the current device is set per thread
        with torch.cuda.stream(self._side):
            yield
        self._side.synchronize()

    @contextlib.contextmanager
    def staged(self, memory: Tensor) -> Iterator[Tensor]:
        host = torch.empty(len(memory), dtype=torch.uint8, pin_memory=True)
        yield host
        memory.copy_(host, non_blocking=True)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records a CUDA graph. All graphs share one pool of scratch memory, which is safe as no result lives there."""
        graph = torch.cuda.CUDAGraph()
        # The adapter loader and NCCL's watchdog go on calling CUDA meanwhile, which the default mode forbids.
        capturing = torch.cuda.graph(graph, self._pool, self._capturing, capture_error_mode="thread_local")
        with collector_paused(), capturing:  # freeing an older graph would break the capture
            step()
        self._newest_graph = graph  # keeps the pool alive: its handle is invalid once its last graph is freed
        return graph.replay

    def release(self) -> None:
        self._newest_graph, self._pool = None, torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()
