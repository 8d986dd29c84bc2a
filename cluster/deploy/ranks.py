"""The supervisor's connections to one group of ranks: joining, start-up commands, and naming the rank at fault."""

import contextlib
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from manylora.cluster.deploy.launcher import Launcher
from manylora.cluster.deploy.logs import RankLogs
from manylora.cluster.deploy.shipping import Shipper
from manylora.cluster.deploy.stalls import describe_progress, find_blame
from manylora.errors import ManyLoraError
from manylora.model.layout import Layout
from manylora.protocol.commands import Progress
from manylora.protocol.session import Failed, Fetch, Hello, Probe, Status, code_version, read_hello
from manylora.protocol.wire import Channel, encode

_GRACE_SECONDS = 1.0  # a rank's death and its peers' complaints about it arrive in any order
_PROBE_SECONDS = 3.0
_log = logging.getLogger("manylora")

T = TypeVar("T")


@dataclass(frozen=True)
class _Reply:
    rank: int
    message: Any  # None once the connection has closed

    @property
    def is_failure(self) -> bool:
        return self.message is None or isinstance(self.message, Failed)


class Ranks:
    """Each rank makes two connections. This class keeps one, and the other is for the core's command stream."""

    def __init__(self, launcher: Launcher, layouts: list[Layout], shipper: Shipper) -> None:
        self.launcher = launcher
        self.token = secrets.token_hex(16)
        self._layouts = layouts
        self._shipper = shipper
        self._channels: dict[int, Channel] = {}
        self._for_core: dict[int, socket.socket] = {}
        self.hellos: dict[int, Hello] = {}
        self._logs = RankLogs(self.hellos)
        self._inbox = queue.SimpleQueue[_Reply | str | Failed | None]()  # and what `interrupt` is given
        self._is_closed = False

    def start(self, timeout: float) -> None:
        """Launches the ranks, and waits until all have joined."""
        self.launcher.start(self.token)
        deadline = time.monotonic() + timeout
        while absent := self._absent():
            if (connection := self.launcher.accept(0.2)) and self._greet(connection):
                deadline = time.monotonic() + timeout
                continue
            if time.monotonic() > deadline:
                raise ManyLoraError(
                    f"{self._describe(*absent)} did not join within {timeout:g} s. Check that every node can reach "
                    "this one and can import manylora, or raise start_timeout"
                )
            for rank in absent:
                if cause := self.launcher.death(rank, 0):
                    raise ManyLoraError(f"{self._describe(rank)} died before it joined: {cause}")

    def take_core_sockets(self) -> list[socket.socket]:
        """By rank, or none if the ranks have connected to the core themselves. The caller must close them."""
        return [self._for_core.pop(rank) for rank in sorted(self._for_core)]

    def ask(
        self,
        command: object,
        answer: type[T],
        patience: float,
        on_progress: Callable[[int, Progress], None] | None = None,
    ) -> list[T]:
        """Sends all ranks a start-up command, and returns their answers by rank. Progress restarts the clock."""
        data = encode(command, self._shipper.note)
        for rank, channel in self._channels.items():
            try:
                channel.send_within(data, patience)
            except TimeoutError:
                raise ManyLoraError(
                    f"{self._describe(rank)} has read nothing for {patience:g} s{self._logs.keep()}"
                ) from None
            except OSError:
                continue  # its listener reports the loss
        answers: dict[int, T] = {}
        while len(answers) < len(self._layouts):
            try:
                reply = self._inbox.get(timeout=patience)
            except queue.Empty:
                raise ManyLoraError(self._explain_stall(f"starting made no progress for {patience:g} s")) from None
            assert isinstance(reply, _Reply)
            if reply.is_failure:
                raise ManyLoraError(self._explain_failure(reply))
            if isinstance(reply.message, answer):
                answers[reply.rank] = reply.message
            elif on_progress:
                on_progress(reply.rank, reply.message)
        return [answers[rank] for rank in sorted(answers)]

    def wait_for_failure(self) -> str:
        """Waits until a rank has died, raised or stalled, and says which and how."""
        while isinstance(event := self._inbox.get(), _Reply):
            if event.is_failure:
                return self._explain_failure(event)
        if isinstance(event, Failed):
            return event.reason
        return self._explain_stall(event) if event else "the engine has been closed"

    def interrupt(self, reason: str | Failed | None) -> None:
        """Ends `wait_for_failure`: with what is overdue, with a failure elsewhere, or with None on closing."""
        self._inbox.put(reason)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
        for connection in self._for_core.values():
            connection.close()
        if not self._is_closed:
            self._is_closed = True
            try:
                self.launcher.stop()
            finally:
                self._logs.tidy()

    def _absent(self) -> list[int]:
        joined = self._channels.keys() if self.launcher.core else self._channels.keys() & self._for_core.keys()
        return [rank for rank in range(len(self._layouts)) if rank not in joined]

    def _greet(self, connection: socket.socket) -> bool:
        """Keeps a new connection if it is a rank's."""
        if not (hello := read_hello(connection, self.token)):
            return False
        self.hellos[hello.rank] = hello
        if hello.is_for_core:
            self._for_core[hello.rank] = connection
        else:
            self._channels[hello.rank] = channel = Channel(connection)
            threading.Thread(target=self._listen, args=(hello.rank, channel), daemon=True).start()
        if hello.version != code_version():
            raise ManyLoraError(
                f"{self._describe(hello.rank)} runs manylora source {hello.version}, but this program runs "
                f"{code_version()}; install the same release on every node"
            )
        return True

    def _listen(self, rank: int, channel: Channel) -> None:
        fetches = queue.SimpleQueue[Fetch | None]()
        threading.Thread(target=self._shipper.serve, args=(channel, fetches), daemon=True).start()
        with contextlib.suppress(OSError):
            while True:
                message = channel.receive()
                if isinstance(message, Fetch):
                    fetches.put(message)
                else:
                    self._inbox.put(_Reply(rank, message))
        fetches.put(None)
        self._inbox.put(_Reply(rank, None))

    def _explain_failure(self, first: _Reply) -> str:
        """Blames a rank that has died, if there is one, and not the peers that raised because of it."""
        if first.message is not None and len(self._layouts) > 1:
            first = next((reply for reply in self._replies(_GRACE_SECONDS) if reply.message is None), first)
        if first.message is not None:
            fate = f"failed: {first.message.reason}"
        else:
            fate = f"died: {self.launcher.death(first.rank, 2) or 'its connection closed'}"
        if tail := self._logs.tail(first.rank):
            _log.error("the last output of %s:\n%s", self._describe(first.rank), tail)
        return f"{self._describe(first.rank)} {fate}{self._logs.keep()}"

    def _explain_stall(self, what: str) -> str:
        """Probes the ranks. Blames those that do not answer, else those that the others are waiting for."""
        for channel in self._channels.values():
            with contextlib.suppress(OSError):
                channel.send_within(encode(Probe()), _GRACE_SECONDS)
        statuses = {r.rank: r.message for r in self._replies(_PROBE_SECONDS) if isinstance(r.message, Status)}
        for rank, status in sorted(statuses.items()):
            facts = f"last collective: {status.last_collective}{describe_progress(status)}"
            _log.error("%s; %s\n%s", self._describe(rank), facts, status.stack)
        if silent := sorted(self._channels.keys() - statuses.keys()):
            return f"{what}: {self._describe(*silent)} does not answer{self._logs.keep()}"
        blame = find_blame(statuses, self._layouts[0].tp, self._describe)
        reason = blame.reason and f" {blame.reason}"
        stacks = "".join(f"\n{self._describe(rank)} is at\n{statuses[rank].stack}" for rank in blame.ranks)
        return f"{what}.{reason} If this is only slow, raise step_timeout.{stacks}{self._logs.keep()}"

    def _replies(self, seconds: float) -> list[_Reply]:
        """All that come in that time."""
        deadline, events = time.monotonic() + seconds, []
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                events.append(self._inbox.get(timeout=left))
        return [event for event in events if isinstance(event, _Reply)]

    def _describe(self, *ranks: int) -> str:
        places = {rank: f" on {hello.host}, pid {hello.pid}" for rank, hello in self.hellos.items()}
        replica = "" if self.launcher.replica is None else f" of replica {self.launcher.replica}"
        return " and ".join(self._layouts[rank].describe() + replica + places.get(rank, "") for rank in ranks)
