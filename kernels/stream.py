"""When a device's work happens. A CPU does it at once. A GPU queues it, and a step never waits for that queue."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Stream:
    is_asynchronous = False

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values)

    def download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """Any thread may call the result, which waits for the work queued so far."""
        return values.numpy

    def mark(self) -> Callable[[], None]:
        """The result waits for the work queued so far."""
        return lambda: None

    def stopwatch(self) -> Callable[[], Callable[[], float]]:
        """Starts one. The result stops it, and what that returns waits for the device and gives the seconds."""
        started = time.perf_counter()
        return lambda: functools.partial(float, time.perf_counter() - started)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For a background thread: its work runs beside the steps, and is complete on leaving."""
        yield

    @contextlib.contextmanager
    def staged(self, memory: Tensor) -> Iterator[Tensor]:
        """Host bytes to fill, which then become `memory`."""
        yield memory

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        raise NotImplementedError


class CudaStream(Stream):
    """Copies go through pinned memory. torch's allocator rotates those buffers: it reuses one only after an event
    shows that its copy is done. A copy from ordinary memory would wait for the whole queue."""

    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()  # or what this process has freed would count as used when KV is sized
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
            torch.cuda.set_device(self.device)  # or a new thread would open a context on the first GPU
            event.synchronize()

        return wait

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
        torch.cuda.set_device(self.device)  # a setting of each thread
        with torch.cuda.stream(self._side):
            yield
        self._side.synchronize()

    @contextlib.contextmanager
    def staged(self, memory: Tensor) -> Iterator[Tensor]:
        host = torch.empty(len(memory), dtype=torch.uint8, pin_memory=True)
        yield host
        memory.copy_(host, non_blocking=True)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Graphs share one pool of scratch memory, which is safe since no result lives in it."""
        graph = torch.cuda.CUDAGraph()
        # The adapter loader and NCCL's watchdog go on calling CUDA meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, self._capturing, capture_error_mode="thread_local"):
            step()
        self._newest_graph = graph  # a pool dies with its last graph, and cannot then be named again
        return graph.replay
