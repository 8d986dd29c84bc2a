"""A folder of adapters, each named by its entry. An entry is not read before it is asked for."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from manylora.errors import ChangedError, ManyLoraError
from manylora.formats.detect import can_be_adapter, is_one_adapter
from manylora.formats.runs import served_folder
from manylora.storage.files import Source, reading
from manylora.storage.remote import Copy

QUIET_SECONDS, _PATIENCE_SECONDS = 0.2, 3

State = frozenset[tuple[str, int, int, int]]  # per file: its path, size, inode and time of last change


@dataclass(frozen=True)
class Entry:
    """An adapter of a folder, ready to be read."""

    path: Path
    files: object  # their state, which differs after any change
    copy: Copy | None = None  # of a remote folder's entry


class AdapterFolder:
    def __init__(self, source: Source) -> None:
        self.source, self.path = source, Path(os.path.expanduser(source)).absolute()  # noqa: PTH111
        with reading(self.path):
            if not self.path.is_dir():
                raise ManyLoraError(f"the adapters folder {self.path} does not exist")
        if is_one_adapter(self.path):
            raise one_adapter_error(self.path)

    def names(self) -> Iterator[str]:
        with reading(self.path), os.scandir(self.path) as entries:
            yield from (e.name for e in entries if e.name[0] != "." and (e.is_dir() or can_be_adapter(e.path)))

    def has(self, name: str) -> bool:
        """Whether there is an entry of this name. A name is never a path, so it cannot leave the folder."""
        return name[:1] not in "." and not {"/", "\0"} & set(name) and can_be_adapter(self.path / name)

    def is_current(self, name: str, files: object) -> bool:
        """Whether the entry is still in the state `files`."""
        return state_of(self.path / name) == files

    def get(self, name: str) -> Entry | None:
        """Waits until the entry is complete. Returns None if there is none of this name."""
        return Entry(self.path / name, wait_until_quiet(self.path / name)) if self.has(name) else None


def one_adapter_error(folder: Source) -> ManyLoraError:
    return ManyLoraError(f"{folder} is one adapter, not a folder of adapters; give it a name, or give its parent")


def state_of(entry: Path) -> State | None:
    """The entry's files and their times, or None if files come and go while it is looked at.

    Of a training run's output, only the checkpoint that is served counts: the run keeps writing beside it.
    """
    try:
        files = [entry] if entry.is_file() else [file for file in served_folder(entry).iterdir() if file.is_file()]
        statuses = [(str(file), file.stat()) for file in files]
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
    raise ChangedError(f"{entry} is still being written; ask again once it is complete")
