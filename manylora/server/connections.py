"""Closes the connections of clients that do not send or do not read, so that others always find one free."""

import asyncio
import resource
import time
from collections import defaultdict
from operator import itemgetter

from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_SECONDS = 10  # for a request's line and headers
IDLE_SECONDS = 75  # between requests. Longer than clients and proxies keep theirs, so that they close first
ACCEPTS_AT_ONCE = 32  # a few rounds of these are open before any can be closed
_SPARE_FILES = 256  # for those, and for adapters, logs and the ranks' sockets


class Connections:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.open: set[Connection] = set()
        self.idle: dict[Connection, float] = {}  # those with no request under way, oldest first, with their deadlines
        self.num_dropped = 0

    def add(self, connection: "Connection") -> None:
        """Near the limit on open files, the one that has been idle longest is closed, or else a slow sender."""
        self.open.add(connection)
        self.idle[connection] = time.monotonic() + min(HEAD_SECONDS, self._timeout)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self.open) > max(files - _SPARE_FILES, files // 2):
            self._drop(next(iter(self.idle)) if len(self.idle) > 1 else self._slowest_sender() or connection)

    def _slowest_sender(self) -> "Connection | None":
        """The connection that has waited longest for its body, of the tenant with most bodies still arriving."""
        by_tenant = defaultdict[str, list[tuple[float, Connection]]](list)
        for each in self.open - self.idle.keys():
            if each.cycle.more_body and (visit := each.cycle.scope["state"].get("visit")):
                by_tenant[visit.account.name].append((visit.arrived, each))
        most = sorted(by_tenant.values(), key=len)
        return min(most[-1], key=itemgetter(0))[1] if most else None

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)

    def sweep(self) -> None:
        now = time.monotonic()
        for connection in list(self.open):
            unsent = connection.transport.get_write_buffer_size()
            if not unsent or unsent < connection.unsent:
                connection.read_at = now
            elif connection in self.idle:  # the end of its response is still on its way
                self.idle[connection] = now + IDLE_SECONDS + HEAD_SECONDS
            connection.unsent = unsent
            if now > min(connection.read_at + self._timeout, self.idle.get(connection, now)):
                self._drop(connection)

    def drop_all(self) -> None:
        for connection in list(self.open):
            self._drop(connection)

    def _drop(self, connection: "Connection") -> None:
        self.remove(connection)
        self.num_dropped += 1
        connection.transport.abort()  # `close` would wait for the client to read what is left


class Connection(H11Protocol):
    """The server makes a subclass that has its `Connections`."""

    all: Connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.app_state = {"transport": transport}  # each request's state starts as a copy; streams write to it
        self.unsent = 0  # bytes, at the last sweep
        self.read_at = time.monotonic()  # when its client was last seen to keep up
        super().connection_made(transport)
        self.all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.all.remove(self)
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self.all.idle.pop(self, None)

    def on_response_complete(self) -> None:
        if self in self.all.open:  # uvicorn's own timer would be put off by every byte
            self.all.idle[self] = time.monotonic() + IDLE_SECONDS + HEAD_SECONDS
        super().on_response_complete()

    def resume_writing(self) -> None:
        self.read_at = time.monotonic()
        super().resume_writing()
