"""The one way to run requests: submit them, and take their events as they come, from a thread or an event loop."""

import asyncio
import contextlib
import math
import queue
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import TYPE_CHECKING

from manylora.frontend.requests import Event, Request, new_id
from manylora.frontend.tenant import Tenant
from manylora.results import Piece

if TYPE_CHECKING:
    from manylora.frontend.core_client import CoreClient

_EVENTS_AT_ONCE = 256  # a reader that has fallen far behind must not keep the event loop to itself


class Call(contextlib.AbstractContextManager["Call"]):
    """One caller's requests, which get one share of their tenant's part of the engine.

    However its `with` block ends, Ctrl-C included, none of them goes on.
    """

    def __init__(self, core: "CoreClient", engine: object, tenant: Tenant) -> None:
        self.id = new_id()
        self.tenant = tenant
        self._core = core
        self._engine = engine  # which would close if a stream outlived every other reference to it
        self.num_tokens = 0  # that its requests have been given so far
        self.events = deque[Event]()  # the engine's threads add to these
        self.bell: queue.SimpleQueue[None] | asyncio.Future[None] | None = None  # what the caller waits on
        self.unfinished: set[Request] = set()  # those whose end the caller has not yet taken
        # Runs on the event loop while `run_async` waits. If it takes all the events, the caller's task is not woken.
        self.shortcut: Callable[[deque[Event]], None] = lambda _: None

    def __exit__(self, *_: object) -> None:
        if self.unfinished:
            self._core.cancel(list(self.unfinished))
        self.unfinished.clear()  # each refers to this call, and the cycle would keep the engine alive
        self.events.clear()

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.call = self
        self.unfinished.update(requests)  # first, so that Ctrl-C cannot leave one running
        try:
            self._core.submit(requests)
        except Exception:
            self.unfinished.difference_update(requests)
            raise

    def wait(self, timeout: float | None = None) -> list[Event]:
        """The events that have come, after waiting up to `timeout` seconds for the first."""
        bell = self.bell = queue.SimpleQueue[None]()
        if not self.events:
            with contextlib.suppress(queue.Empty):
                bell.get(timeout=timeout)
        return self._take()

    def run(self, requests: Sequence[Request]) -> Generator[Piece, None, None]:
        """Submits the requests, and yields their pieces until all have ended. Raises the first one's error."""
        with self:
            self.submit(requests)
            while self.unfinished:
                yield from _pieces(self.wait())

    async def run_async(self, requests: Sequence[Request]) -> AsyncGenerator[list[Piece], None]:
        """Like `run`, but yields a list of the pieces that have come since the last time."""
        loop = asyncio.get_running_loop()
        with self:
            self.submit(requests)
            while self.unfinished:
                bell = self.bell = loop.create_future()
                if not self.events:
                    await bell
                self.bell = None
                events = self._take(_EVENTS_AT_ONCE)
                if pieces := _pieces(events):
                    yield pieces
                if len(events) == _EVENTS_AT_ONCE:
                    await asyncio.sleep(0)

    def finish(self, requests: Sequence[Request]) -> None:
        """Runs the requests to their end."""
        for _ in self.run(requests):
            pass

    async def finish_async(self, requests: Sequence[Request]) -> None:
        async for _ in self.run_async(requests):
            pass

    def _take(self, most: float = math.inf) -> list[Event]:
        """A failed request always comes first in its list, so that raising its error loses no earlier piece."""
        events: list[Event] = []
        while self.events and len(events) < most:
            if not isinstance(event := self.events[0], Piece):
                if event.error and events:
                    break
                self.unfinished.discard(event)
            events.append(self.events.popleft())
        return events


def _pieces(events: list[Event]) -> list[Piece]:
    if events and not isinstance(first := events[0], Piece) and first.error:
        raise type(first.error)(*first.error.args)
    return [event for event in events if isinstance(event, Piece)]


def wake(calls: set[Call]) -> None:
    """Wakes these callers, and empties the set. An event loop is interrupted once, for all of its calls together."""
    by_loop = defaultdict[asyncio.AbstractEventLoop, list[Call]](list)
    while calls:
        call = calls.pop()
        if isinstance(bell := call.events and call.bell, queue.SimpleQueue):
            bell.put(None)
        elif isinstance(bell, asyncio.Future):
            by_loop[bell.get_loop()].append(call)
    for loop, waiting in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has been closed, so nobody is waiting
            loop.call_soon_threadsafe(_resume, waiting)


def _resume(calls: list[Call]) -> None:
    for call in calls:
        if isinstance(bell := call.bell, asyncio.Future) and not bell.done():
            try:
                call.shortcut(call.events)
                if call.events:
                    bell.set_result(None)
            except Exception as error:
                bell.set_exception(error)
