"""Tracks where a rank is, for the report when it hangs, and its busy time, for the metrics."""

from collections.abc import Callable

from torch import Tensor

from manylora.kernels.stream import Stream
from manylora.protocol.session import GpuProgress
from manylora.worker.comm.groups import Communicator, Link, TPGroup
from manylora.worker.comm.marks import Marks
from manylora.worker.timeline import Timeline


class Watch:
    def __init__(self, stream: Stream, timeline: Timeline) -> None:
        self._stream = stream
        self.timeline = timeline
        self._steps = 0
        self._marks = Marks(stream) if stream.is_asynchronous else None
        self._last: tuple[str, int, tuple[int, ...]] | None = None
        self._stop: Callable[[], Callable[[], float]] | None = None
        self.spans: list[Callable[[], float]] = []  # of busy time; each waits for the device and returns seconds

    def around(self, peers: Communicator) -> Communicator:
        """Returns the same peers, with every call noted here."""
        previous, following = (link and _WatchedLink(link, self) for link in (peers.previous, peers.following))
        return Communicator(_WatchedGroup(peers.group, self), previous, following)

    def note(self, collective: str, x: Tensor) -> None:
        self._last = (collective, self._steps, x.shape)

    def last_collective(self) -> str:
        """Describes the last collective that was noted. Those inside a replayed step are not."""
        if self._last is None:
            return f"none, by step {self._steps}"
        return f"{self._last[0]} of {list(self._last[2])} in step {self._last[1]}; it has begun {self._steps}"

    def gpu_progress(self) -> GpuProgress | None:
        return self._marks.progress(self._steps) if self._marks else None

    def begin_step(self) -> None:
        self._steps += 1
        self.resume()

    def end_step(self) -> None:
        self.pause()
        if self._marks:
            self._marks.end_step()

    def mark_end_of(self, activity: str) -> None:
        if self._marks:
            self._marks.add(activity)

    def resume(self) -> None:
        self._stop = self._stream.stopwatch()

    def pause(self) -> None:
        if self._stop:
            self.spans.append(self._stop())
            self._stop = None


class _WatchedGroup(TPGroup):
    def __init__(self, inner: TPGroup, watch: Watch) -> None:
        self._inner = inner
        self._watch = watch
        self.name = inner.name
        self.can_be_recorded = inner.can_be_recorded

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
        self._watch.mark_end_of("compute")
        with self._watch.timeline.span(name):
            transfer(x)
        self._watch.mark_end_of(name)
        self._watch.resume()
