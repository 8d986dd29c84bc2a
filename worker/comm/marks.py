"""Follows a GPU through the work that its rank has queued. A step only records events; a probe queries them."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from manylora.kernels.stream import Stream
from manylora.protocol.session import GpuProgress

_MOST_MARKS = 1024  # far more than the steps in flight have
_QUERY_SECONDS = 1.0  # well within the supervisor's wait for a Status


class _Mark(NamedTuple):
    marks_before: int
    steps_before: int
    activity: str  # what the GPU does between the mark before and this one
    is_passed: Callable[[], bool]


class Marks:
    """Points in a GPU's queue: the end of each step, and both ends of each transfer between stages."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._marks = deque[_Mark](maxlen=_MOST_MARKS)
        self._count = 0
        self._steps_queued = 0

    def add(self, activity: str) -> None:
        """Marks the end of the activity that has just been queued."""
        self._marks.append(_Mark(self._count, self._steps_queued, activity, self._stream.flag()))
        self._count += 1

    def end_step(self) -> None:
        self.add("compute")
        self._steps_queued += 1

    def progress(self, steps_begun: int) -> GpuProgress:
        """Says where the GPU is. It asks on a new thread, since a stuck call may hold a lock in the driver."""
        unknown = GpuProgress(activity="unknown", steps_begun=steps_begun, steps_queued=self._steps_queued)
        answers = queue.SimpleQueue[GpuProgress]()
        threading.Thread(target=lambda: answers.put(self._query(unknown)), name="manylora-probe", daemon=True).start()
        with contextlib.suppress(queue.Empty):
            return answers.get(timeout=_QUERY_SECONDS)
        return unknown

    def _query(self, known: GpuProgress) -> GpuProgress:
        try:
            # Work after the last mark belongs to a step that is only partly queued, or to no step.
            activity = "idle" if self._stream.is_idle() else "compute"
            passed, finished = self._count, known.steps_queued
            if ahead := next((mark for mark in self._marks.copy() if not mark.is_passed()), None):
                activity, passed, finished = ahead.activity, ahead.marks_before, ahead.steps_before
        except RuntimeError as error:  # after a fault, every CUDA call raises
            return replace(known, activity="fault", fault=str(error).partition("\n")[0])
        return replace(known, activity=activity, marks_passed=passed, steps_finished=finished)
