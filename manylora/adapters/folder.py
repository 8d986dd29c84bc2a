"""A folder of adapters, each named by its entry. Nothing is listed or read before it is asked for."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from manylora.errors import ManyLoraError
from manylora.formats.detect import can_be_adapter, is_one_adapter
from manylora.storage.files import Source, reading

QUIET_SECONDS, _PATIENCE_SECONDS = 0.2, 3

State = frozenset[tuple[str, int, int, int]]  # per file: its name, size, inode and time of last change


class AdapterFolder:
    def __init__(self, source: Source) -> None:
        self.source, self._path = source, Path(os.path.expanduser(source)).absolute()  # noqa: PTH111
        with reading(self._path):
            if not self._path.is_dir():
                raise ManyLoraError(f"the adapters folder {self._path} does not exist")
        if is_one_adapter(self._path):
            raise ManyLoraError(
                f"{self._path} is one adapter, not a folder of adapters; give it a name, or give its parent"
            )

    def entry(self, name: str) -> Path | None:
        """The entry of this name, if there is one. A name is never a path, so it cannot leave the folder."""
        if name.startswith(".") or {"/", "\0"} & set(name):
            return None
        return self._path / name if can_be_adapter(self._path / name) else None

    def names(self) -> Iterator[str]:
        with reading(self._path), os.scandir(self._path) as entries:
            yield from (e.name for e in entries if e.name[0] != "." and (e.is_dir() or can_be_adapter(e.path)))


def state_of(entry: Path) -> State | None:
    """The entry's files and their times, or None if files come and go while it is looked at."""
    try:
        files = [entry] if entry.is_file() else [file for file in entry.iterdir() if file.is_file()]
        statuses = [(file.name, file.stat()) for file in files]
    except OSError:
        return None
    return frozenset((name, status.st_size, status.st_ino, status.st_ctime_ns) for name, status in statuses)


def wait_until_quiet(entry: Path) -> State:
    """Waits until the entry's files have stopped changing.

    A copy under way may have the new config beside the old weights, and both would pass every check.
    """
    deadline, before = time.monotonic() + _PATIENCE_SECONDS, None
    while time.monotonic() < deadline:
        state = state_of(entry)
        age = time.time() - max((changed for *_, changed in state or ()), default=0) / 1e9
        if state is not None and (age > QUIET_SECONDS or state == before):  # a file server's clock may be ahead
            return state
        before = state
        time.sleep(QUIET_SECONDS)
    raise ManyLoraError(f"{entry} is still being written; ask again once it is complete")
