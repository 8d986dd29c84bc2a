"""What a rank did and when, while a trace is being taken. The times are the host's: a GPU runs behind them."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from manylora.protocol.commands import Span

_MOST_SPANS = 500_000  # the latest are kept


class Timeline:
    def __init__(self) -> None:
        self._spans: deque[Span] | None = None

    def switch(self, is_on: bool) -> tuple[Span, ...]:
        """Turns tracing on or off, and returns the spans gathered so far."""
        gathered, self._spans = self._spans, deque(maxlen=_MOST_SPANS) if is_on else None
        return tuple(gathered.copy() if gathered else ())

    @contextmanager
    def span(self, name: str, thread: str = "steps", **facts: int) -> Iterator[None]:
        started = time.time_ns()  # the one clock that hosts share
        yield
        if (spans := self._spans) is not None:
            spans.append(Span(name, thread, started, time.time_ns(), facts))
