"""Peers in other processes: NCCL on GPUs; on CPUs gloo, and shared memory for a TP group on one host.

Groups are built directly, not through torch.distributed's global state.
"""

import mmap
import os
import secrets
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manylora.kernels.cpu.backend import CpuKernels
from manylora.kernels.interface import Kernels
from manylora.model.layout import Layout
from manylora.protocol.commands import Load
from manylora.worker.comm.groups import Communicator, Link, SingleRank, TPGroup

WAITS_FOR_PEERS = True  # a rank that hangs in this module is waiting for another, and so is not blamed for the hang

# In effect no timeout. The core has deadlines of its own, and can tell which rank is at fault.
_PATIENCE = timedelta(days=14)


class _TorchGroup(TPGroup):
    name = "gloo"

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._backend.size(), *x.shape)
        self._backend.allgather([list(gathered)], [x]).wait()
        return gathered


class NcclGroup(_TorchGroup):
    """Its calls are queued: `wait` only makes the current CUDA stream wait for NCCL's."""

    name = "NCCL"
    can_be_recorded = True

    def all_reduce(self, x: Tensor) -> None:
        self._backend.allreduce([x]).wait()


class _TorchLink(Link):
    """A group of two, in which the sender is rank 0. At most one send is outstanding."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._sending: tuple[Any, Tensor] | None = None

    def send(self, x: Tensor) -> None:
        if self._sending:
            self._sending[0].wait()
        copy = x.clone()
        self._sending = (self._backend.send([copy], 1, 0), copy)

    def receive(self, x: Tensor) -> None:
        self._backend.recv([x], 0, 0).wait()


class _SharedMemoryGroup(TPGroup):
    name = "shared memory"
    can_be_recorded = True

    def __init__(self, kernels: CpuKernels, mailboxes: Tensor, rank: int, size: int) -> None:
        self._kernels, self._mailboxes, self._rank, self._size = kernels, mailboxes, rank, size

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._size, *x.shape)
        self._kernels.call("exchange", self._mailboxes, gathered, x, x.numel(), self._rank, self._size, False)
        return gathered

    def all_reduce(self, x: Tensor) -> None:
        self._kernels.call("exchange", self._mailboxes, x, x, x.numel(), self._rank, self._size, True)


def _over_shared_memory(gloo: TPGroup, kernels: Kernels, layout: Layout) -> TPGroup:
    """Returns a group over shared memory if every rank can map the first rank's memory, and otherwise `gloo`.

    That memory has no name in any file system, so nothing is left behind however the ranks end. Peers open it through
    /proc, and its random label proves that the path leads to the same host and process.
    """
    own, label, memory = -1, secrets.randbits(62), None
    if isinstance(kernels, CpuKernels) and hasattr(os, "memfd_create") and layout.tp_rank == 0:
        own = os.memfd_create(f"manylora-{label}")
        os.ftruncate(own, layout.tp * kernels.library.mailbox_bytes())
    pid, descriptor, label = gloo.all_gather(torch.tensor([os.getpid(), own, label]))[0].tolist()
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    try:
        if isinstance(kernels, CpuKernels) and f"manylora-{label}" in str(path.readlink()):
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
    except OSError:
        memory = None
    if not gloo.all_gather(torch.tensor([memory is not None])).all():
        return gloo
    assert isinstance(kernels, CpuKernels)
    return _SharedMemoryGroup(kernels, torch.frombuffer(memory, dtype=torch.uint8), layout.tp_rank, layout.tp)


def connect(own_host: str, load: Load, layout: Layout, kernels: Kernels) -> Communicator:
    """Connects to all peers. gloo listens on `own_host`, the address from which this rank reaches the core."""
    if load.store is None:  # a single rank, in a child process
        return Communicator(SingleRank(), None, None)
    store = dist.TCPStore(*load.store, is_master=False, timeout=_PATIENCE)
    on_gpu = kernels.device.type == "cuda"

    gloo: Any = dist.ProcessGroupGloo

    def backend(name: str, rank: int, size: int) -> Any:
        options: Any = dist.ProcessGroupNCCL.Options() if on_gpu else gloo._Options()
        options._timeout = _PATIENCE
        if on_gpu:
            return dist.ProcessGroupNCCL(dist.PrefixStore(name, store), rank, size, options)
        options._devices = [gloo.create_device(hostname=own_host)]
        return gloo(dist.PrefixStore(name, store), rank, size, options)

    group: TPGroup = SingleRank()
    if layout.tp > 1:
        stage = backend(f"stage {layout.stage}", layout.tp_rank, layout.tp)
        group = NcclGroup(stage) if on_gpu else _over_shared_memory(_TorchGroup(stage), kernels, layout)
    # Connections are made on first use, so each is used once now, in the pipeline's own order.
    probe = torch.zeros(1, dtype=torch.float32, device=kernels.device)
    previous = following = None
    group.all_reduce(probe)
    if not layout.is_first_stage:
        previous = _TorchLink(backend(f"link {layout.rank - layout.tp}", 1, 2))
        previous.receive(probe)
    if not layout.is_last_stage:
        following = _TorchLink(backend(f"link {layout.rank}", 0, 2))
        following.send(probe)
    return Communicator(group, previous, following)
