"""Replaces a group of ranks of which one has failed. A communicator is never repaired."""

import gc
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from manylora.cluster.deploy.startup import Deployment, deploy, hold_cluster
from manylora.errors import EngineError, ManyLoraError

_WINDOW_SECONDS = 600  # in which there may be max_restarts
_LONGEST_PAUSE_SECONDS, _CLOSING_SECONDS = 30, 15
_log = logging.getLogger("manylora")


class Recovery:
    """Starting takes minutes for a large model, so it has a thread of its own, and the controller goes on listening."""

    def __init__(self, max_restarts: int, on_end: Callable[[Deployment | EngineError], None]) -> None:
        self._max_restarts, self._on_end = max_restarts, on_end
        self._attempts = deque[float]()
        self._is_abandoned = threading.Event()
        self.thread: threading.Thread | None = None
        self._newest: Deployment | None = None
        self.restarts = self._explained = 0

    def begin(self, old: Deployment, cause: str) -> None:
        """Raises EngineError where there have been too many."""
        self._count_attempt(cause)
        self.thread = threading.Thread(target=self._run, args=(old,), name="manylora-recovery", daemon=True)
        self.thread.start()

    def explain(self, restarts: int) -> None:
        """The last so many seem to have been one request's or adapter's doing, and that has now been failed."""
        self._explained += restarts

    def confirm(self) -> None:
        """A step has succeeded, so the machines are sound, and the restarts that were explained no longer count."""
        for _ in range(min(self._explained, len(self._attempts))):
            self._attempts.pop()
        self._explained = 0

    def close(self) -> None:
        """Ends the ranks that it has started, or is starting."""
        self._is_abandoned.set()
        if self.thread:
            self.thread.join(_CLOSING_SECONDS)  # a call to a Ray cluster that has died never returns
        if self._newest:
            self._newest.ranks.close()

    def _count_attempt(self, cause: str) -> None:
        while self._attempts and self._attempts[0] < time.monotonic() - _WINDOW_SECONDS:
            self._attempts.popleft()
        if len(self._attempts) >= self._max_restarts:
            limit = f"\nThe ranks have been restarted {self._max_restarts} times in ten minutes (max_restarts)"
            raise EngineError(cause + limit * bool(self._max_restarts))
        self._attempts.append(time.monotonic())
        self.restarts += 1
        _log.error("%s\nStarting new ranks", cause)

    def _run(self, old: Deployment) -> None:
        try:
            with hold_cluster(old.options):
                old.ranks.close()
                self._newest = self._deploy(old)
            if self._is_abandoned.is_set():
                self._newest.ranks.close()
            self._on_end(self._newest)
        except Exception as error:
            self._on_end(error if isinstance(error, EngineError) else EngineError(traceback.format_exc()))

    def _deploy(self, old: Deployment) -> Deployment:
        pause, started = 1.0, time.monotonic()
        while True:
            self._require_wanted()
            gc.collect()  # ranks that were threads leave their weights in cycles
            try:
                new = deploy(old.model, old.options, old.layouts, self._require_wanted, old)
            except ManyLoraError as error:
                self._require_wanted()
                self._count_attempt(f"the ranks did not start again: {error}")
                self._is_abandoned.wait(pause)  # a node may be on its way
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            _log.warning("new ranks are ready after %.1f s", time.monotonic() - started)
            return new

    def _require_wanted(self, *_: int) -> None:
        if self._is_abandoned.is_set():
            raise EngineError("the engine has been closed")
