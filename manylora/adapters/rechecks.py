"""Follows the changes to a remote folder of adapters in the background, so that no request has to."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from manylora.adapters.remote_folder import RemoteFolder
from manylora.errors import ManyLoraError
from manylora.storage.settings import recheck_interval
from manylora.storage.stores import in_background

ENTRIES_PER_ROUND = 256  # each costs a call to the store
_THREADS = 4
_log = logging.getLogger("manylora")


class Rechecks:
    """Each round lists the folder, and then looks at the entries that have waited longest for that.

    `entries` returns the state of each entry that has been read. `read` reads one again.
    """

    def __init__(
        self, folder: RemoteFolder, entries: Callable[[], dict[str, object]], read: Callable[[str], object]
    ) -> None:
        self._folder = folder
        self._entries = entries
        self._read = read
        self._interval = recheck_interval()
        self._stopped = threading.Event()
        self._waiting: dict[str, None] = {}  # longest first
        self._looking: set[str] = set()
        threading.Thread(target=self._run, name="manylora-rechecks", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        with suppress(ReferenceError):  # the registry has been freed
            while not self._stopped.wait(self._interval):
                try:
                    self._folder.refresh()
                except ManyLoraError as error:
                    _log.warning("%s. The adapters that have been read go on serving", error)
                else:
                    self._start_round()

    def _start_round(self) -> None:
        """Does not wait for the entries, so that one that stalls or is large delays no other for long."""
        entries = self._entries()
        queue = [name for name in self._waiting | entries if name in entries and name not in self._looking]
        due = queue[:ENTRIES_PER_ROUND]
        self._waiting = dict.fromkeys(queue[ENTRIES_PER_ROUND:] + due)
        pending = iter(due)

        def look_at_pending() -> None:
            for name in pending:
                self._look(name, entries[name])

        for _ in range(min(_THREADS, len(due), ENTRIES_PER_ROUND - len(self._looking))):
            in_background(look_at_pending)

    def _look(self, name: str, files: object) -> None:
        if self._stopped.is_set() or name in self._looking:
            return
        self._looking.add(name)
        try:
            if self._folder.has_changed(name, files):
                self._read(name)
        except ManyLoraError as error:
            _log.warning("%s. The version that has been read goes on serving", error)
        finally:
            self._looking.discard(name)
