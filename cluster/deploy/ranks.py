"""The controller's side of the ranks: joining, the plan stream, and naming the rank at fault."""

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
from manylora.cluster.deploy.shipping import Shipper
from manylora.errors import ManyLoraError
from manylora.model.layout import Layout
from manylora.protocol.commands import Progress
from manylora.protocol.wire import Channel, encode
from manylora.worker.comm.shipping import Fetch
from manylora.worker.session import Failed, Hello, Probe, Status, code_version

_GRACE_SECONDS = 1.0  # a rank's death and its peers' complaints about it arrive in any order
_PROBE_SECONDS = 3.0
_log = logging.getLogger("manylora")

T = TypeVar("T")


class RankFailure(ManyLoraError):
    """A rank has died, raised or stalled. The message names it."""


@dataclass(frozen=True)
class Reply:
    rank: int
    message: Any  # None once the connection has closed


class Ranks:
    """Replies arrive in an inbox, which the owner may supply, and put its own events in too."""

    def __init__(self, launcher: Launcher, layouts: list[Layout]) -> None:
        self._launcher, self._layouts = launcher, layouts
        self._channels: dict[int, Channel] = {}
        self._shipper = Shipper()
        self.hellos: dict[int, Hello] = {}
        self._inbox, self._moving = queue.SimpleQueue[Any](), threading.Lock()
        self._is_closed = False

    def report_to(self, inbox: queue.SimpleQueue[Any] | None) -> None:
        """None drops all further replies."""
        with self._moving:
            old, self._inbox = self._inbox, inbox or queue.SimpleQueue()
            while inbox and not old.empty():
                inbox.put(old.get())

    def _deliver(self, reply: Reply) -> None:
        with self._moving:
            self._inbox.put(reply)

    def start(self, timeout: float) -> None:
        token = secrets.token_hex(16)
        self._launcher.start(token)
        deadline = time.monotonic() + timeout
        while absent := [rank for rank in range(len(self._layouts)) if rank not in self.hellos]:
            if (connection := self._launcher.accept(0.2)) and self._greet(connection, token):
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                raise ManyLoraError(
                    f"{self._describe(*absent)} did not join within {timeout:g} s. Check that every node can reach "
                    "this one and can import manylora, or raise start_timeout"
                )
            for rank in absent:
                if rank not in self.hellos and (cause := self._launcher.death(rank, 0)):
                    raise ManyLoraError(f"{self._describe(rank)} died before it joined: {cause}")

    def _greet(self, connection: socket.socket, token: str) -> bool:
        channel, hello = Channel(connection), None
        connection.settimeout(5)
        with contextlib.suppress(OSError):
            hello = channel.receive(limit=4096)
        if not isinstance(hello, Hello) or not secrets.compare_digest(ascii(hello.token), ascii(token)):
            channel.close()
            return False
        connection.settimeout(None)
        self.hellos[hello.rank], self._channels[hello.rank] = hello, channel
        if hello.version != code_version():
            raise ManyLoraError(
                f"{self._describe(hello.rank)} runs manylora source {hello.version}, but the controller runs "
                f"{code_version()}; install the same release on every node"
            )
        threading.Thread(target=self._listen, args=(hello.rank, channel), daemon=True).start()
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
                    self._deliver(Reply(rank, message))
        fetches.put(None)
        self._deliver(Reply(rank, None))

    def broadcast(self, message: object, timeout: float) -> None:
        data = encode(message, self._shipper.note)
        for rank, channel in self._channels.items():
            try:
                channel.send_within(data, timeout)
            except TimeoutError:
                raise RankFailure(f"{self._describe(rank)} has read nothing for {timeout:g} s") from None
            except OSError:
                continue  # its listener reports the loss

    def receive(self, timeout: float | None) -> Any:
        """The next event. Raises queue.Empty after the time, and RankFailure once a rank has failed."""
        event = self._inbox.get(timeout=timeout)
        if isinstance(event, Reply) and (event.message is None or isinstance(event.message, Failed)):
            raise self._failure(event)
        return event

    def ask(
        self,
        command: object,
        answer: type[T],
        patience: float,
        on_progress: Callable[[int, Progress], None] | None = None,
    ) -> list[T]:
        """By rank; only while no controller runs. The clock restarts at each sign of progress."""
        self.broadcast(command, patience)
        answers: dict[int, T] = {}
        while len(answers) < len(self._layouts):
            try:
                reply = self.receive(patience)
            except queue.Empty:
                raise self.stall(f"starting made no progress for {patience:g} s") from None
            if isinstance(reply.message, answer):
                answers[reply.rank] = reply.message
            elif on_progress:
                on_progress(reply.rank, reply.message)
        return [answers[rank] for rank in sorted(answers)]

    def _failure(self, first: Reply) -> RankFailure:
        if first.message is not None and len(self._layouts) > 1:
            first = next((reply for reply in self._replies(_GRACE_SECONDS) if reply.message is None), first)
        if first.message is not None:
            return RankFailure(f"{self._describe(first.rank)} failed: {first.message.reason}")
        cause = self._launcher.death(first.rank, 2) or "its connection closed"
        return RankFailure(f"{self._describe(first.rank)} died: {cause}")

    def stall(self, what: str) -> RankFailure:
        """Blames the ranks that do not answer, else those that the others are waiting for."""
        for channel in self._channels.values():
            with contextlib.suppress(OSError):
                channel.send_within(encode(Probe()), _GRACE_SECONDS)
        statuses = {r.rank: r.message for r in self._replies(_PROBE_SECONDS) if isinstance(r.message, Status)}
        for rank, status in sorted(statuses.items()):
            _log.error("%s; last collective: %s\n%s", self._describe(rank), status.last_collective, status.stack)
        if silent := sorted(self._channels.keys() - statuses.keys()):
            return RankFailure(f"{what}: {self._describe(*silent)} does not answer")
        suspects = sorted([rank for rank, status in statuses.items() if status.is_computing] or statuses)
        stacks = "".join(f"\n{self._describe(rank)} is at\n{statuses[rank].stack}" for rank in suspects)
        return RankFailure(f"{what}. If this is only slow, raise step_timeout.{stacks}")

    def _replies(self, seconds: float) -> list[Reply]:
        """All that come in that time. The owner's events go back into the inbox."""
        deadline, events = time.monotonic() + seconds, []
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                events.append(self._inbox.get(timeout=left))
        for event in events:
            if not isinstance(event, Reply):
                self._inbox.put(event)
        return [event for event in events if isinstance(event, Reply)]

    def _describe(self, *ranks: int) -> str:
        places = {rank: f" on {hello.host}, pid {hello.pid}" for rank, hello in self.hellos.items()}
        return " and ".join(self._layouts[rank].describe() + places.get(rank, "") for rank in ranks)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
        if not self._is_closed:
            self._is_closed = True
            self._launcher.stop()
