"""A rank's connection to its controller. It needs no torch, so a rank can join before that slow import."""

import contextlib
import functools
import hashlib
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import manylora
from manylora import errors
from manylora.protocol.wire import Channel, record
from manylora.worker.comm.shipping import Fetch, Parcel, ReachableFile

_NO_PARCEL = Parcel(error="the controller has gone")


@functools.cache
def code_version() -> str:
    """A digest of the source: ranks and controller must agree on much more than a version number would say."""
    folders = os.walk(Path(manylora.__file__).parent, followlinks=True)
    files = [Path(folder, name) for folder, _, names in folders for name in names]
    digest = hashlib.sha256()
    for path in sorted(file for file in files if file.suffix in (".py", ".c", ".h")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@record
@dataclass(frozen=True)
class Hello:
    token: str
    version: str
    rank: int
    host: str
    pid: int


@record
@dataclass(frozen=True)
class Failed:
    reason: str


@record
@dataclass(frozen=True)
class Probe:
    """Answered with a Status at once, ahead of the commands in the queue."""


@record
@dataclass(frozen=True)
class Status:
    is_computing: bool  # neither idle nor, as far as its stack shows, waiting for a peer
    stack: str
    last_collective: str


class Session:
    def __init__(self, connection: socket.socket, token: str, rank: int) -> None:
        self.rank, self._channel = rank, Channel(connection, {"File": lambda file: ReachableFile(file, self._fetch)})
        self._parcels: queue.SimpleQueue[Parcel] = queue.SimpleQueue()
        self._fetching = threading.Lock()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lost = threading.Event()
        self._is_busy = False
        self.last_collective: Callable[[], str] = lambda: "none"
        self.send(Hello(token, code_version(), rank, socket.gethostname(), os.getpid()))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the listener notices a lost controller
            self._channel.send(message)

    def report(self, error: Exception) -> None:
        is_foreseen = isinstance(error, errors.ManyLoraError)
        self.send(Failed(str(error) if is_foreseen else "".join(traceback.format_exception(error))))

    def run(self, handle: Callable[[Any], None], on_lost: Callable[[], None]) -> None:
        """Handles commands in order until the controller goes. `on_lost` must end any wait for a peer."""
        threading.Thread(target=self._listen, args=(threading.get_ident(), on_lost), daemon=True).start()
        try:
            while (command := self._inbox.get()) is not None and not self._lost.is_set():
                self._is_busy = True
                handle(command)
                self._is_busy = False
        except Exception as error:
            self.report(error)
            self._lost.wait()  # so that a closed socket always means a death
        self._channel.close()

    def _fetch(self, fetch: Fetch) -> Parcel:
        with self._fetching:  # one at a time, so that the next parcel is this one's
            self.send(fetch)
            return _NO_PARCEL if self._lost.is_set() else self._parcels.get()

    def _listen(self, main_thread: int, on_lost: Callable[[], None]) -> None:
        """Always reads, so the controller never blocks on a rank that is busy."""
        with contextlib.suppress(OSError):
            while True:
                message = self._channel.receive()
                if isinstance(message, Probe):
                    top = sys._current_frames()[main_thread]
                    waits = any(frame.f_globals.get("WAITS_FOR_PEERS") for frame, _ in traceback.walk_stack(top))
                    stack = "".join(traceback.format_stack(top, limit=6))
                    self.send(Status(self._is_busy and not waits, stack, self.last_collective()))
                elif isinstance(message, Parcel):
                    self._parcels.put(message)
                else:
                    self._inbox.put(message)
        self._lost.set()
        self._parcels.put(_NO_PARCEL)
        self._inbox.put(None)
        on_lost()
