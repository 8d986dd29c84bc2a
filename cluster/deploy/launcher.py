"""What starts the ranks: Ray (ray_launcher.py), child processes (process_launcher.py), or threads of this process."""

import os
import socket
import threading
from abc import ABC, abstractmethod
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from manylora.kernels.cpu.build import cache_folder
from manylora.kernels.select import may_use_gpus
from manylora.protocol.options import Options
from manylora.protocol.session import LOG_FOLDER_VARIABLE
from manylora.worker.comm.groups import ThreadFabric
from manylora.worker.comm.network import listen
from manylora.worker.host import usable_cores
from manylora.worker.rank import Rank
from manylora.worker.session import Session

if TYPE_CHECKING:
    from manylora.cluster.deploy.ray_core import RayCore


def uses_ray(options: Options) -> bool:
    if options.launcher == "auto":
        return options.dp * options.world_size > 1 or options.address is not None
    return options.launcher == "ray"


def has_gpu(options: Options) -> bool:
    """Whether this machine has a GPU that the back end can use."""
    return may_use_gpus(options.backend) and torch.cuda.is_available()


def uses_child_process(options: Options) -> bool:
    return options.launcher == "auto" and not uses_ray(options) and has_gpu(options)


def current_gpu() -> str:
    """Returns the name of this thread's CUDA device, without initialising CUDA. Choosing a device initialises it."""
    return f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"


def threads_per_rank(ranks: int) -> tuple[int, ...]:
    """Shares this process's cores among ranks on its machine."""
    return (max(1, min(usable_cores(), torch.get_num_threads()) // ranks),) * ranks


def open_store(host: str, timeout: float) -> tuple[dist.TCPStore, tuple[str, int]]:
    """Starts the store at which ranks find each other, and returns it with its address. It ends when it is dropped."""
    meeting = listen(host)  # torch's own would listen everywhere
    address = (host, meeting.getsockname()[1])
    store = dist.TCPStore(
        *address,
        is_master=True,
        wait_for_workers=False,
        timeout=timedelta(seconds=timeout),
        master_listen_fd=meeting.detach(),
    )
    return store, address


def forwarded_environment() -> dict[str, str]:
    """The variables that ranks on Ray get from this process. For all others, they have their node's."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("NCCL_", "TORCH_NCCL_", "TRITON_INTERPRET"))
    }
    for name in ("TRITON_CACHE_DIR", LOG_FOLDER_VARIABLE):
        if (folder := os.environ.get(name)) and not _is_default_triton_cache(folder):
            variables[name] = str(Path(folder).absolute())  # an actor has another working directory
    return variables


def _is_default_triton_cache(folder: str) -> bool:
    """Whether a rank in this process may have set TRITON_CACHE_DIR to this. Each node must choose its own default."""
    try:
        return Path(folder) == cache_folder() / "triton"
    except OSError:
        return False


class Launcher(ABC):
    """Starts and stops one group of ranks. The attributes are set once `start` has returned."""

    device: str  # "cpu" or "cuda"
    devices: tuple[str, ...]  # by rank
    places: list[str]  # by rank; ranks with the same one share their device's memory
    threads: tuple[int, ...]  # by rank
    store: tuple[str, int] | None = None
    replica: int | None = None  # its number, if there are several
    core: "RayCore | None" = None  # a core that the ranks connect to themselves
    # The part of its node's free memory that this replica may take, and of its devices'.
    node_share: float = 1
    device_share: float = 1

    @abstractmethod
    def start(self, token: str) -> None: ...

    @abstractmethod
    def successor(self) -> "Launcher":
        """Returns a launcher of ranks to replace these, on the same kind of device. Any thread may call it."""

    @abstractmethod
    def accept(self, timeout: float) -> socket.socket | None:
        """The next connection that claims to be a rank's."""

    def death(self, rank: int, timeout: float) -> str | None:
        """Why this rank's process has ended, if that is known within the time."""
        return None

    @abstractmethod
    def stop(self) -> None:
        """Ends all that `start` began, even if that failed half-way. The ranks' sockets are closed by then."""


class ThreadLauncher(Launcher):
    def __init__(self, options: Options, device: str | None = None, replica: int | None = None) -> None:
        """With no `device`, the ranks share the current GPU if there is one."""
        self._options = options
        self._size = options.world_size
        self.devices = (device or (current_gpu() if has_gpu(options) else "cpu"),) * self._size
        self.device = torch.device(self.devices[0]).type
        self.places = ["here"] * self._size
        self.threads = threads_per_rank(self._size * options.dp)[: self._size]
        self.replica = replica
        self.node_share = self.device_share = 1 / options.dp
        self._fabric = ThreadFabric(options.tp, options.pp)
        self._connections: list[socket.socket] = []
        self._ranks: list[threading.Thread] = []

    def successor(self) -> "ThreadLauncher":
        return ThreadLauncher(self._options, self.devices[0], self.replica)

    def start(self, token: str) -> None:
        for rank in range(self._size):
            ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
            self._connections += ours
            self._ranks.append(threading.Thread(target=self._run, args=(theirs, token, rank), daemon=True))
            self._ranks[-1].start()

    def _run(self, connections: tuple[socket.socket, socket.socket], token: str, rank: int) -> None:
        session = Session(*connections, token, rank)
        Rank(session, lambda *_: self._fabric.communicator(rank)).serve(self._fabric.abort)

    def accept(self, timeout: float) -> socket.socket | None:
        return self._connections.pop(0) if self._connections else None

    def stop(self) -> None:
        for connection in self._connections:
            connection.close()
        for thread in self._ranks:
            if thread is not threading.current_thread():
                thread.join(timeout=10)  # a step cannot be interrupted
        if self.device == "cuda":
            torch.cuda.empty_cache()  # for other processes
