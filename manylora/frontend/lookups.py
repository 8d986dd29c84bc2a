"""Looking adapters up for an event loop. A look-up may wait for files that are still being written."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from manylora.adapters.registry import Registration
from manylora.errors import StoreError
from manylora.storage.stores import in_background

_threads = ThreadPoolExecutor(32, "manylora-lookups")  # each starts only when the others are busy


class Lookups:
    """A crowd that asks for one name shares one thread.

    A caller joins only a look-up that has not begun, so it never gets a version that was replaced before it asked.
    """

    def __init__(self, find: Callable[[str], Registration], needs_store: Callable[[str], bool]) -> None:
        self._find = find
        self._needs_store = needs_store
        self._lock = threading.Lock()
        self._next: dict[str, Future[Registration] | None] = {}  # has each name that a thread is working on

    async def find(self, name: str) -> Registration:
        with self._lock:
            if name not in self._next and self._needs_store(name):  # a stalled store must not fill the pool
                in_background(lambda: self._work(name))
            elif name not in self._next:
                _threads.submit(self._work, name)
            if (future := self._next.get(name)) is None:
                future = self._next[name] = Future()
                future.set_running_or_notify_cancel()  # so that one caller who leaves cannot cancel it for the others
        return await asyncio.wrap_future(future)

    def _work(self, name: str) -> None:
        while True:
            with self._lock:
                if (future := self._next[name]) is None:
                    del self._next[name]
                    return
                self._next[name] = None
            try:
                future.set_result(self._find(name))
            except Exception as error:
                future.set_exception(error)
                with self._lock:  # those who came meanwhile are spared a second timeout
                    if isinstance(error, StoreError) and (waiting := self._next[name]):
                        self._next[name] = None
                        waiting.set_exception(error)
