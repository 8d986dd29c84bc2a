"""The one way to run requests: submit them, and take their events as they come, from a thread or an event loop."""

import asyncio
import contextlib
import functools
import queue
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import Protocol, Self

from manylora.frontend.requests import Event, Request
from manylora.results import Piece


class Submitter(Protocol):
    def submit(self, requests: Sequence[Request]) -> None: ...

    def cancel(self, requests: Sequence[Request]) -> None: ...


class Call:
    """One caller's requests. However its `with` block ends, Ctrl-C included, none of them goes on."""

    def __init__(self, engine: Submitter) -> None:
        self._engine = engine
        self._events = deque[Event]()
        self._wake: Callable[[], None] | None = None  # set while the caller waits
        self.unfinished: set[Request] = set()  # those whose end the caller has not yet taken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.unfinished:
            self._engine.cancel(list(self.unfinished))

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.report = self._put
        self.unfinished.update(requests)  # first, so that Ctrl-C cannot leave one running
        try:
            self._engine.submit(requests)
        except Exception:
            self.unfinished.difference_update(requests)
            raise

    def wait(self, timeout: float | None = None) -> list[Event]:
        """The events that have come, after waiting up to `timeout` seconds for the first."""
        bell = queue.SimpleQueue[None]()
        self._wake = functools.partial(bell.put, None)
        if not self._events:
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
        """Like `run`, but yields all the pieces that have come since the last time."""
        loop = asyncio.get_running_loop()
        waker = _waker_of(loop)
        with self:
            self.submit(requests)
            while self.unfinished:
                bell = loop.create_future()
                self._wake = functools.partial(waker.wake, bell)
                if not self._events:
                    await bell
                if pieces := _pieces(self._take()):
                    yield pieces

    def finish(self, requests: Sequence[Request]) -> None:
        """Runs the requests to their end."""
        for _ in self.run(requests):
            pass

    async def finish_async(self, requests: Sequence[Request]) -> None:
        async for _ in self.run_async(requests):
            pass

    def _put(self, event: Event) -> None:
        """Runs on the engine's output thread."""
        self._events.append(event)
        if wake := self._wake:
            self._wake = None
            wake()

    def _take(self) -> list[Event]:
        """A failed request always comes first in its list, so that raising its error loses no earlier piece."""
        events: list[Event] = []
        while self._events:
            if not isinstance(event := self._events[0], Piece):
                if event.error and events:
                    break
                self.unfinished.discard(event)
            events.append(self._events.popleft())
        return events


def _pieces(events: list[Event]) -> list[Piece]:
    if events and not isinstance(first := events[0], Piece) and first.error:
        raise type(first.error)(*first.error.args)
    return [event for event in events if isinstance(event, Piece)]


class _Waker:
    """Resolves an event loop's futures from another thread, and interrupts the loop once for a whole burst of them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._futures = deque[asyncio.Future[None]]()
        self._is_scheduled = False

    def wake(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has been closed, so nobody is waiting
                self._loop.call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        self._is_scheduled = False  # first, so that a future added from here on is seen below or schedules again
        while self._futures:
            if not (future := self._futures.popleft()).done():
                future.set_result(None)


_waker_of = functools.lru_cache(16)(_Waker)
