"""Runs ranks as child processes, with no Ray.

A GPU's rank needs a process of its own. A CUDA fault lasts until its process ends, a thread would share the
interpreter lock with the server, and a trainer's CUDA calls in the same process would break the rank's captures.
"""

import contextlib
import os
import selectors
import socket
import subprocess
from collections.abc import Mapping

import torch

from manylora.cluster.deploy.launcher import Launcher, current_gpu, open_store, threads_per_rank
from manylora.protocol.options import Options
from manylora.protocol.processes import describe_exit, start_child
from manylora.protocol.session import Launch
from manylora.protocol.wire import Channel

_RANK_MODULE = "manylora.worker.process"
_EXIT_SECONDS = 10  # a process that is stuck in the GPU's driver outlives even SIGKILL


class ProcessLauncher(Launcher):
    """The engine uses it for one rank. The GPU tests also start several, to run NCCL where there is no Ray."""

    def __init__(
        self, options: Options, devices: tuple[str, ...], environment: Mapping[str, str] | None = None
    ) -> None:
        self._options = options
        self._environment = dict(os.environ if environment is None else environment)
        self.device = torch.device(devices[0]).type
        self.devices = devices
        self.places = list(devices)
        self.threads = threads_per_rank(len(devices))
        self._children: list[subprocess.Popen[bytes]] = []
        self._connections: list[socket.socket] = []
        self._store: object = None

    @classmethod
    def on_current_gpu(cls, options: Options) -> "ProcessLauncher":
        """Returns a launcher of one rank. This process gets no CUDA context from that."""
        torch.cuda.empty_cache()  # what a trainer here has freed would count as used when the rank sizes its KV
        return cls(options, (current_gpu(),))

    def successor(self) -> "ProcessLauncher":
        # The program may since have changed CUDA_VISIBLE_DEVICES, and with that the meaning of the devices' names.
        return ProcessLauncher(self._options, self.devices, self._environment)

    def start(self, token: str) -> None:
        if len(self.devices) > 1:
            self._store, self.store = open_store("127.0.0.1", self._options.start_timeout)
            self._environment.setdefault("NCCL_SOCKET_IFNAME", "=lo")
        for rank in range(len(self.devices)):
            child, connection = start_child(_RANK_MODULE, self._environment)
            self._children.append(child)
            # If the child has already gone, `death` will say how.
            with connection, contextlib.suppress(ConnectionError):
                channel = Channel(connection)
                channel.send(Launch(token, rank))
                for _ in ("the supervisor", "the core"):
                    ours, theirs = socket.socketpair()
                    self._connections.append(ours)
                    channel.send_socket(theirs)

    def accept(self, timeout: float) -> socket.socket | None:
        """Returns a connection once its rank has written to it, or has died."""
        with selectors.DefaultSelector() as selector:
            for connection in self._connections:
                selector.register(connection, selectors.EVENT_READ, connection)
            ready: list[socket.socket] = [key.data for key, _ in selector.select(timeout)]
        if not ready:
            return None
        self._connections.remove(ready[0])
        return ready[0]

    def death(self, rank: int, timeout: float) -> str | None:
        try:  # a caller that waits has seen the socket close, and the driver may take seconds more to free the GPU
            self._children[rank].wait(_EXIT_SECONDS if timeout else 0)
        except subprocess.TimeoutExpired:
            return None
        return describe_exit(self._children[rank])

    def stop(self) -> None:
        for connection in self._connections:
            connection.close()
        for child in self._children:
            child.kill()
        for child in self._children:  # so that the GPU's memory is free for whoever comes next
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_EXIT_SECONDS)
        self._store = None
