"""Work that an event loop hands to threads."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.05
_text_threads = ThreadPoolExecutor(32, "manylora-text")  # each starts only when the others are busy
# Large jobs queue for these, so they hold up no small one, and their memory does not add up.
_large_threads = ThreadPoolExecutor(2, "manylora-large")
_load_threads = ThreadPoolExecutor(4, "manylora-loads")  # loads may wait long, and must not hold up tokenising


async def off_loop(work: Callable[[], T], *, is_large: bool = False) -> T:
    """Runs text work, such as tokenising or decoding, without making the event loop wait."""
    return await asyncio.wrap_future((_large_threads if is_large else _text_threads).submit(work))


async def list_off_loop(items: Iterator[T], *, is_large: bool = False) -> list[T]:
    """The same for work in many parts. It takes turns with other work, and ends soon after it is cancelled."""
    made: list[T] = []

    def take_turn() -> bool:
        deadline = time.monotonic() + _TURN_SECONDS
        for item in items:
            made.append(item)
            if time.monotonic() > deadline:
                return True
        return False

    while await off_loop(take_turn, is_large=is_large):
        is_large = True
    return made


async def load_off_loop(work: Callable[[], T]) -> T:
    """The same for adding an adapter."""
    return await asyncio.wrap_future(_load_threads.submit(work))
