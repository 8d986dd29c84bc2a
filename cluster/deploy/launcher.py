"""What starts the ranks: Ray (ray_launcher.py), or threads of this process."""

import os
import socket
import threading
from abc import ABC, abstractmethod

import torch

from manylora.kernels.select import may_use_gpus
from manylora.protocol.options import Options
from manylora.worker.comm.groups import ThreadFabric
from manylora.worker.host import usable_cores
from manylora.worker.rank import Rank
from manylora.worker.session import Session


def uses_ray(options: Options) -> bool:
    if options.launcher == "auto":
        return options.world_size > 1 or options.address is not None
    return options.launcher == "ray"


def forwarded_environment() -> dict[str, str]:
    """The variables that ranks on Ray get from this process. For all others, they have their node's."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("NCCL_", "TORCH_NCCL_", "TRITON_INTERPRET"))
    }


class Launcher(ABC):
    """Starts and stops one group of ranks. The attributes are set once `start` has returned."""

    device: str  # "cpu" or "cuda"
    devices: tuple[str, ...]  # by rank
    places: list[str]  # by rank; ranks with the same one share their device's memory
    threads: tuple[int, ...]  # by rank
    store: tuple[str, int] | None = None

    @abstractmethod
    def start(self, token: str) -> None: ...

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
    def __init__(self, options: Options, device: str | None = None) -> None:
        self._size = options.world_size
        self.device = device or ("cuda" if may_use_gpus(options.backend) and torch.cuda.is_available() else "cpu")
        self.devices = (f"cuda:{torch.cuda.current_device()}" if self.device == "cuda" else "cpu",) * self._size
        self.places = ["here"] * self._size
        self.threads = (max(1, min(usable_cores(), torch.get_num_threads()) // self._size),) * self._size
        self._fabric = ThreadFabric(options.tp, options.pp)
        self._connections: list[socket.socket] = []
        self._ranks: list[threading.Thread] = []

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
