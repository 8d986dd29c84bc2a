"""A rank's two connections: to its supervisor and to the core. This imports no torch, so a rank can join at once."""

import contextlib
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from manylora.errors import ManyLoraError
from manylora.protocol.commands import Step
from manylora.protocol.session import Failed, Fetch, GpuProgress, Hello, Parcel, Probe, Status, code_version
from manylora.protocol.wire import Channel, unpack
from manylora.worker.comm.shipping import ReachableFile
from manylora.worker.host import granted_cpus

_NO_PARCEL = Parcel(error="the engine has gone")


class Session:
    """Commands from both connections join one queue. The supervisor's all come before the core's first."""

    def __init__(
        self, to_supervisor: socket.socket, to_core: socket.socket, token: str, rank: int, log: str | None = None
    ) -> None:
        self.rank = rank
        self._supervisor = Channel(to_supervisor, {"File": lambda file: ReachableFile(file, self._fetch, True)})
        self._core = Channel(to_core)
        self._commands = queue.SimpleQueue[Any]()
        self._parcels = queue.SimpleQueue[Parcel]()
        self._fetching = threading.Lock()
        self._lost = threading.Event()
        self._is_busy = False
        self._steps_received = 0
        self.last_collective: Callable[[], str] = lambda: "none"
        self.gpu_progress: Callable[[], GpuProgress | None] = lambda: None
        hello = Hello(token, code_version(), rank, socket.gethostname(), os.getpid(), cpus=granted_cpus(), log=log)
        self.tell_supervisor(hello)
        self.tell_core(replace(hello, is_for_core=True))

    def tell_supervisor(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the listener notices the loss
            self._supervisor.send(message)

    def tell_core(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the core has given these ranks up, and the supervisor will end them
            if not self._lost.is_set():  # or a load that this cut short would be blamed on its adapter
                self._core.send(message)

    def report(self, error: Exception) -> None:
        is_foreseen = isinstance(error, ManyLoraError)
        self.tell_supervisor(Failed(str(error) if is_foreseen else "".join(traceback.format_exception(error))))

    def unpack(self, packed: bytes) -> Any:
        """Opens an adapter's changes, which the core has only passed on."""
        return unpack(packed, {"File": lambda file: ReachableFile(file, self._fetch)})

    def run(self, handle: Callable[[Any], None], on_lost: Callable[[], None]) -> None:
        """Handles commands in order until the supervisor goes. `on_lost` must end any wait for a peer."""
        threading.Thread(target=self._listen_to_supervisor, args=(threading.get_ident(), on_lost), daemon=True).start()
        threading.Thread(target=self._listen_to_core, daemon=True).start()
        try:
            while (command := self._commands.get()) is not None and not self._lost.is_set():
                self._is_busy = True
                handle(command)
                self._is_busy = False
        except Exception as error:
            self.report(error)
            self._lost.wait()  # so that a closed socket always means a death
        self._supervisor.close()
        self._core.close()

    def _fetch(self, fetch: Fetch) -> Parcel:
        with self._fetching:  # one at a time, so that the next parcel answers this fetch
            self.tell_supervisor(fetch)
            return _NO_PARCEL if self._lost.is_set() else self._parcels.get()

    def _listen_to_core(self) -> None:
        """Reads ahead, so that the core never waits for a rank that is busy."""
        with contextlib.suppress(OSError):
            while True:
                command = self._core.receive()
                self._steps_received += isinstance(command, Step)
                self._commands.put(command)

    def _listen_to_supervisor(self, main_thread: int, on_lost: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            while True:
                message = self._supervisor.receive()
                if isinstance(message, Probe):
                    self.tell_supervisor(self._status(main_thread))
                elif isinstance(message, Parcel):
                    self._parcels.put(message)
                else:
                    self._commands.put(message)
        self._lost.set()
        self._parcels.put(_NO_PARCEL)
        self._commands.put(None)
        on_lost()

    def _status(self, main_thread: int) -> Status:
        top = sys._current_frames()[main_thread]
        waits = any(frame.f_globals.get("WAITS_FOR_PEERS") for frame, _ in traceback.walk_stack(top))
        stack = "".join(traceback.format_stack(top, limit=6))
        return Status(
            self._is_busy and not waits, stack, self.last_collective(), self._steps_received, self.gpu_progress()
        )
