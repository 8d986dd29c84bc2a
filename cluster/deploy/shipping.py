"""Sends ranks their slices of the files that their nodes cannot see, or that only this process still has open."""

import contextlib
import itertools
import queue
import threading
import weakref

from manylora.errors import ManyLoraError, show
from manylora.protocol.session import Fetch, Parcel
from manylora.protocol.wire import Channel
from manylora.storage.identity import File


class Shipper:
    """A rank may ask only for files that a command has named."""

    def __init__(self) -> None:
        self._named = weakref.WeakValueDictionary[int, File]()  # by identity: each lasts as long as its adapter
        self._lock = threading.Lock()

    def note(self, record: object) -> None:
        """Is shown every record that goes to the ranks."""
        if isinstance(record, File):
            with self._lock:
                self._named[id(record)] = record

    def serve(self, channel: Channel, fetches: queue.SimpleQueue[Fetch | None]) -> None:
        """Answers one rank's fetches. It has its own thread, so that a fault's report never waits for a disk."""
        with contextlib.suppress(OSError):  # the rank's listener reports the loss
            while fetch := fetches.get():
                try:
                    parcel = Parcel(self._read(fetch))
                except ManyLoraError as error:
                    parcel = Parcel(error=str(error))
                channel.send(parcel)

    def _read(self, fetch: Fetch) -> bytearray:
        with self._lock:
            file = next((each for each in self._named.values() if each == fetch.file), None)
        if file is None:
            raise ManyLoraError(f"a rank asked for {show(fetch.file.path)}, which is no model's or adapter's file")
        starts = [0, *itertools.accumulate(length for _, length in fetch.ranges)]
        data = bytearray(starts.pop())
        file.read_into(
            (memoryview(data)[start : start + length], offset)
            for start, (offset, length) in zip(starts, fetch.ranges, strict=True)
        )
        return data
