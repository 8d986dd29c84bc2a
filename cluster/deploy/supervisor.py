"""Watches the ranks, and replaces all of them when one fails. A communicator is never repaired."""

import gc
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

from manylora.cluster.deploy.startup import Deployment, deploy, hold_cluster
from manylora.errors import EngineError, ManyLoraError
from manylora.protocol.messages import Stalled

_WINDOW_SECONDS = 600  # in which there may be max_restarts
_LONGEST_PAUSE_SECONDS = 30
_CLOSING_SECONDS = 15
_POLL_SECONDS = 0.1
_log = logging.getLogger("manylora")


class Supervisor:
    """It has a thread of its own, since diagnosing a fault takes seconds, and starting a large model minutes."""

    def __init__(self, deployment: Deployment, has_others: Callable[[], bool], on_rest: Callable[[], None]) -> None:
        """After too many restarts it stops the engine. If `has_others`, it calls `on_rest` and waits instead."""
        self.deployment = deployment
        self._has_others = has_others
        self._on_rest = on_rest
        self.is_resting = False
        self.restarts = 0
        self._attempts = deque[float](maxlen=deployment.options.max_restarts)  # the times of the latest restarts
        self._is_closed = threading.Event()
        self.is_restarting = False
        self.is_paused = False  # while the engine sleeps, since new ranks would take the memory that it has lent
        self._thread: threading.Thread | None = None

    def start(
        self,
        on_ready: Callable[[Deployment, int], None],
        on_lost: Callable[[str], None],
        on_end: Callable[[EngineError], None],
    ) -> None:
        """Calls `on_ready` with new ranks and the count of restarts, and `on_lost` with why they failed."""

        def run() -> None:
            try:
                while True:
                    cause = self.deployment.ranks.wait_for_failure()
                    self._require_open()
                    on_lost(cause)
                    self._count_attempt(cause)
                    self._restart()
                    on_ready(self.deployment, self.restarts)
            except Exception as error:
                on_end(error if isinstance(error, EngineError) else EngineError(traceback.format_exc()))
            finally:
                self.deployment.close()

        on_ready(self.deployment, 0)
        self._thread = threading.Thread(target=run, name="manylora-supervisor", daemon=True)
        self._thread.start()

    def report_stall(self, stalled: Stalled) -> None:
        ranks = self.deployment.ranks
        if stalled.restarts == self.restarts:
            ranks.interrupt(stalled.what)

    def forgive(self, count: int) -> None:
        """The latest restarts were one request's or adapter's doing, so they do not count toward the limit."""
        for _ in range(min(count, len(self._attempts))):
            self._attempts.pop()

    def stop(self) -> None:
        """Tells the thread to end the ranks, also those that are still starting."""
        self._is_closed.set()
        self.deployment.ranks.interrupt(None)

    def close(self) -> None:
        """Like `stop`, but waits for that. The garbage collector may call this on any thread."""
        self.stop()
        if self._thread and self._thread is not threading.current_thread():
            # A restart may be inside a call to a Ray cluster that has died, and such a call never returns.
            self._thread.join(_CLOSING_SECONDS if self.is_restarting or self.is_resting else None)

    def _count_attempt(self, cause: str) -> None:
        """If there have been too many, waits until the oldest no longer counts, or raises EngineError."""
        most = self.deployment.options.max_restarts
        while sum(attempt > time.monotonic() - _WINDOW_SECONDS for attempt in self._attempts.copy()) >= most:
            limit = f"\nThe ranks have been restarted {most} times in ten minutes (max_restarts)" if most else ""
            was_resting, self.is_resting = self.is_resting, True
            if not self._has_others():
                raise EngineError(cause + limit)
            if not was_resting:
                _log.error("%s%s\nThe other replicas go on without this one", cause, limit)
                self._on_rest()
                self.deployment.ranks.close()
            self._is_closed.wait(_POLL_SECONDS)
            self._require_open()
        self.is_resting = False
        self._attempts.append(time.monotonic())
        self.restarts += 1
        _log.error("%s\nStarting new ranks", cause)

    def _restart(self) -> None:
        self.is_restarting = True
        old, pause, started = self.deployment, 1.0, time.monotonic()
        with hold_cluster(old.options):
            old.ranks.close()
            while self.is_paused and not self._is_closed.wait(_POLL_SECONDS):
                started = time.monotonic()
            while self.deployment is old:
                self._require_open()
                gc.collect()  # ranks that were threads leave their weights in cycles
                try:
                    self.deployment = deploy(old.model, old.options, old.layouts, self._require_open, old)
                except ManyLoraError as error:
                    self._require_open()
                    self._count_attempt(f"the ranks did not start again: {error}")
                    self._is_closed.wait(pause)  # a node may be on its way
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self.is_restarting = False
        self._require_open()
        _log.warning("new ranks are ready after %.1f s", time.monotonic() - started)

    def _require_open(self, *_: int) -> None:
        if self._is_closed.is_set():
            raise EngineError("the engine has been closed")
