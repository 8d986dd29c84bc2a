"""What a rank can say of itself: its last collective, for when it hangs, and its time at work, for the metrics."""

from collections.abc import Callable

from torch import Tensor

from manylora.kernels.stream import Stream
from manylora.worker.comm.groups import Communicator, Group, Link
from manylora.worker.timeline import Timeline


class Watch:
    def __init__(self, stream: Stream, timeline: Timeline) -> None:
        self._stream, self.timeline, self._steps = stream, timeline, 0
        self._last: tuple[str, int, tuple[int, ...]] | None = None
        self._stop: Callable[[], Callable[[], float]] | None = None
        self.spans: list[Callable[[], float]] = []  # of work; each waits for the device, and gives its seconds

    def around(self, peers: Communicator) -> Communicator:
        previous, following = (link and _WatchedLink(link, self) for link in (peers.previous, peers.following))
        return Communicator(_WatchedGroup(peers.group, self), previous, following)

    def note(self, collective: str, x: Tensor) -> None:
        self._last = (collective, self._steps, x.shape)

    def last_collective(self) -> str:
        """A replayed step makes its all-reduces unseen."""
        if self._last is None:
            return f"none, by step {self._steps}"
        return f"{self._last[0]} of {list(self._last[2])} in step {self._last[1]}; it has begun {self._steps}"

    def begin_step(self) -> None:
        self._steps += 1
        self.resume()

    def resume(self) -> None:
        self._stop = self._stream.stopwatch()

    def pause(self) -> None:
        if self._stop:
            self.spans.append(self._stop())
            self._stop = None


class _WatchedGroup(Group):
    def __init__(self, inner: Group, watch: Watch) -> None:
        self._inner, self._watch, self.name, self.can_be_recorded = inner, watch, inner.name, inner.can_be_recorded

    def all_gather(self, x: Tensor) -> Tensor:
        self._watch.note("all-gather", x)
        return self._inner.all_gather(x)

    def all_reduce(self, x: Tensor) -> None:
        self._watch.note("all-reduce", x)
        self._inner.all_reduce(x)


class _WatchedLink(Link):
    def __init__(self, inner: Link, watch: Watch) -> None:
        self._inner, self._watch = inner, watch

    def send(self, x: Tensor) -> None:
        self._wait("send", self._inner.send, x)

    def receive(self, x: Tensor) -> None:
        self._wait("receive", self._inner.receive, x)

    def _wait(self, name: str, transfer: Callable[[Tensor], None], x: Tensor) -> None:
        self._watch.note(name, x)
        self._watch.pause()
        with self._watch.timeline.span(name):
            transfer(x)
        self._watch.resume()
