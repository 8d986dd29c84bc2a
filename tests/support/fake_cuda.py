"""Stands in for torch.cuda's streams, events, graphs and pinned memory, so that the GPU path runs on a CPU.

It is as strict as a GPU where that matters: a graph freezes its grids, scalars and addresses and runs nothing while it
is captured, and a download holds NaN until its event has been waited for.
"""

import contextlib
import threading
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from manylora.kernels.stream import CudaStream
from manylora.kernels.triton.backend import TritonKernels


class FakeCuda:
    def __init__(self, monkeypatch):
        self.counts, self.local = Counter(), threading.local()
        empty, launch = torch.empty, TritonKernels.launch

        def empty_maybe_pinned(*size, pin_memory=False, **options):
            tensor = empty(*size, **options)
            self.local.download = tensor if pin_memory and tensor.is_floating_point() else None
            return tensor

        def launch_or_record(*arguments, **constants):
            if graph := getattr(self.local, "graph", None):
                graph.nodes.append(lambda: launch(*arguments, **constants))
            else:
                with torch.utils._python_dispatch._disable_current_modes():
                    launch(*arguments, **constants)

        monkeypatch.setattr("manylora.kernels.select.open_stream", CudaStream)
        monkeypatch.setattr(TritonKernels, "launch", launch_or_record)
        monkeypatch.setattr(torch, "empty", empty_maybe_pinned)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        for name, fake in {
            "set_device": lambda device: None,
            "graph_pool_handle": object,
            "Stream": lambda device: Stream(self),
            "current_stream": lambda: Stream(self),
            "stream": lambda stream: contextlib.nullcontext(),
            "Event": lambda enable_timing=False: Event(self),
            "CUDAGraph": lambda: Graph(self),
            "graph": lambda graph, pool, stream, capture_error_mode: graph,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)


class Stream:
    def __init__(self, cuda):
        self.cuda = cuda

    def query(self):
        return True

    def synchronize(self):
        self.cuda.counts[f"side stream waits on {threading.current_thread().name.partition('_')[0]}"] += 1


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self):
        self.download, self.cuda.local.download = getattr(self.cuda.local, "download", None), None
        if self.download is not None:
            self.values = self.download.numpy().copy()
            self.download.fill_(torch.nan)

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1

    def synchronize(self):
        self.cuda.counts["waits on the rank's own thread"] += not threading.current_thread().name.startswith("manylora")
        if self.download is not None:
            self.download.numpy()[...] = self.values


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.nodes = cuda, []

    def __enter__(self):
        self.cuda.local.graph = self
        self.cuda.counts["captures"] += 1
        return super().__enter__()

    def __exit__(self, *details):
        self.cuda.local.graph = None
        return super().__exit__(*details)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not any(word in op.name() for word in ("item", "scalar_dense", "nonzero", "lift")), (
            f"{op} needs the host"
        )
        if op._schema.is_mutable:
            self.nodes.append(lambda: op(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = op(*args, **kwargs)
        if not op.is_view and "empty" not in op.name():
            self.nodes.append(lambda: result.copy_(op(*args, **kwargs)))
        return result

    def replay(self):
        self.cuda.counts["replays"] += 1
        for node in self.nodes:
            node()
