"""One version of a file's bytes. A read gives those bytes or an error, whatever has happened to the path since.

Size and modification time cannot prove that, since `cp -p` and `rsync -t` set both. The inode and its time of last
change can. Those also differ after a rename, a link or a chmod, so where they differ, the contents decide.
"""

import contextlib
import os
import resource
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from manylora.errors import ManyLoraError
from manylora.protocol.wire import record
from manylora.storage.files import reading

_SAMPLES, _SAMPLE_BYTES = 8, 1024
_CHECKED_BYTES = 4 << 20  # at once
_is_holding = ContextVar("is_holding", default=False)


@dataclass
class _Held:
    """What this process keeps of a File. None of it could be sent to another."""

    descriptor: int | None = None
    is_private: bool = False  # no other program can write to it
    checksums: dict[tuple[int, int], int] = field(default_factory=dict)  # by offset and length
    proven_stamp: tuple[int, int] | None = None  # the latest with which the checksums were right


_held: dict[int, _Held] = {}  # by id() of a File
_descriptors: set[int] = set()


@contextlib.contextmanager
def holding_what_is_read() -> Iterator[None]:
    """Keeps the files that this thread reads in the block open, and notes checksums of the bytes that it reads."""
    token = _is_holding.set(True)
    try:
        yield
    finally:
        _is_holding.reset(token)


def _sample(descriptor: int, size: int) -> int:
    """A checksum of evenly spaced bytes, which tells one training's weights from another's."""
    offsets = (max(0, size - _SAMPLE_BYTES) * index // (_SAMPLES - 1) for index in range(_SAMPLES))
    return zlib.crc32(b"".join(os.pread(descriptor, _SAMPLE_BYTES, offset) for offset in offsets))


def _checksum(descriptor: int, offset: int, length: int) -> int:
    checksum, end = 0, offset + length
    for start in range(offset, end, _CHECKED_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, min(_CHECKED_BYTES, end - start), start), checksum)
    return checksum


def _let_go(key: int) -> None:
    if (descriptor := _held.pop(key).descriptor) is not None:
        _descriptors.discard(descriptor)
        os.close(descriptor)


@record()
class File:
    """A file as it was when its header was read."""

    path: str
    size: int
    modified: int
    stamp: tuple[int, int]  # its inode, and the time of the inode's last change
    sample: int

    @classmethod
    def opened_as(cls, path: Path | str, descriptor: int) -> "File":
        status = os.fstat(descriptor)
        stamp = (status.st_ino, status.st_ctime_ns)
        return cls(str(path), status.st_size, status.st_mtime_ns, stamp, _sample(descriptor, status.st_size))

    def own(self, descriptor: int) -> None:
        """Reads through the descriptor of a private file from now on. It is closed with this File."""
        held = self._hold(descriptor)
        held.is_private = True

    def is_at_its_path(self, *, or_a_copy: bool) -> bool:
        """Whether the path leads to this very file, untouched; or else to one of the same size and time."""
        try:
            status = os.stat(self.path)  # noqa: PTH116 (a Path costs more than the call)
        except OSError:
            return False
        is_alike = (status.st_size, status.st_mtime_ns) == (self.size, self.modified)
        return is_alike and (or_a_copy or (status.st_ino, status.st_ctime_ns) == self.stamp)

    def read_into(self, reads: Iterable[tuple[memoryview, int]]) -> None:
        """Fills each (buffer, offset). There is no mmap, so a file that shrinks gives an error and not a crash."""
        with reading(self.path):
            held = _held.get(id(self)) or (self._hold(None) if _is_holding.get() else _Held())
            checksums, is_noting, missing = {}, _is_holding.get() and not held.is_private, 0
            with open(held.descriptor or self.path, "rb", buffering=0, closefd=not held.descriptor) as file:
                for target, offset in reads:
                    done = 0
                    while done < len(target) and (count := os.preadv(file.fileno(), [target[done:]], offset + done)):
                        done += count
                    missing += len(target) - done
                    if is_noting:
                        checksums[offset, len(target)] = zlib.crc32(target)
                if missing or not self._has_its_bytes(file.fileno(), held):
                    raise ManyLoraError(f"{self.path} has changed since it was opened; load it again")
        held.checksums = checksums | held.checksums if checksums else held.checksums

    def _has_its_bytes(self, descriptor: int, held: _Held) -> bool:
        status = os.fstat(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            return False
        if (stamp := (status.st_ino, status.st_ctime_ns)) in (self.stamp, held.proven_stamp):
            return True
        is_same = all(_checksum(descriptor, *span) == checksum for span, checksum in held.checksums.items())
        if is_same := is_same and _sample(descriptor, self.size) == self.sample:
            held.proven_stamp = stamp
        return is_same

    def _hold(self, descriptor: int | None) -> _Held:
        """With no descriptor, opens one, unless a quarter of all that the process may have are held already."""
        if descriptor is None and len(_descriptors) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            descriptor = os.open(self.path, os.O_RDONLY)
        if (held := _held.setdefault(id(self), new := _Held(descriptor))) is new:
            weakref.finalize(self, _let_go, id(self))
            _descriptors.update([] if descriptor is None else [descriptor])
        elif descriptor is not None:  # another thread was first
            os.close(descriptor)
        return held
