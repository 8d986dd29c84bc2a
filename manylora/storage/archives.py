"""Lists the files of a folder or a tar archive alike. Nothing is unpacked: a member is a span of its archive."""

import functools
import gzip
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from manylora.errors import ManyLoraError, show
from manylora.storage.files import reading, refuse_pointer
from manylora.storage.identity import File

MAX_MEMBERS = 1_000_000
MAX_SMALL_FILE_BYTES = 256 << 20
_MAX_GZIP_RATIO = 20  # weights hardly compress, so a real checkpoint stays far below this
GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Member:
    """A span of bytes in a file: the whole file, or one member of an archive."""

    label: str
    file: File
    offset: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> "Member":
        with reading(path):
            if path.exists() and not path.is_file():  # opening a pipe would wait for ever
                raise ManyLoraError(f"{path} is not a plain file")
            with path.open("rb") as handle:
                file = File.opened_as(path, handle.fileno())
                refuse_pointer(handle.read(32), path)
        return cls(str(path), file, 0, file.size)

    def part(self, offset: int, size: int) -> "Member":
        if min(offset, size) < 0 or offset + size > self.size:
            raise ManyLoraError(
                f"{self.label} is truncated or damaged: it has {self.size:,} bytes, and its header calls for "
                f"{offset + size:,}; copy it again"
            )
        return replace(self, offset=self.offset + offset, size=size)

    def head(self, size: int) -> bytes:
        data = bytearray(min(size, self.size))
        self.file.read_into([(memoryview(data), self.offset)])
        return bytes(data)

    def read(self, limit: int = MAX_SMALL_FILE_BYTES) -> bytes:
        if self.size > limit:
            raise ManyLoraError(f"{self.label} is over {limit >> 20} MiB, which is too large for such a file")
        return self.head(self.size)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with reading(self.file.path), Path(self.file.path).open("rb", buffering=0) as handle:
            yield _Bounded(_Window(handle.fileno(), self.offset, self.size), self.size)


class _Window(io.RawIOBase):
    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size, self._position = descriptor, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a seek before the file's start")
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        view = memoryview(target).cast("B")[: max(self._size - self._position, 0)]
        count = os.preadv(self._descriptor, [view], self._start + self._position) if view else 0
        self._position += count
        return count


class _Bounded(io.BufferedReader):
    """Caps each read at the member's size. A read allocates what it asks for, and a damaged header can ask for any."""

    def __init__(self, window: _Window, size: int) -> None:
        super().__init__(window)
        self._size = size

    def read(self, size: int | None = -1) -> bytes:
        return super().read(None if size is None else min(size, self._size))


def open_members(path: Path) -> dict[str, Member]:
    return _in_folder(path) if path.is_dir() else _in_tar(Member.whole(path))


def _in_folder(folder: Path) -> dict[str, Member]:
    members = {}
    with reading(folder):
        for path in folder.rglob("*"):
            if path.is_file():
                with path.open("rb", buffering=0) as handle:
                    file = File.opened_as(path, handle.fileno())
                members[path.relative_to(folder).as_posix()] = Member(str(path), file, 0, file.size)
            if len(members) > MAX_MEMBERS:
                raise ManyLoraError(f"{folder} holds over {MAX_MEMBERS:,} files")
    return members


def _in_tar(archive: Member) -> dict[str, Member]:
    if archive.head(2) == GZIP_MAGIC:
        archive = _decompressed(archive)
    members, end = {}, 0
    with archive.open() as handle:
        try:
            with tarfile.open(fileobj=handle, mode="r:") as entries:
                for count, entry in enumerate(entries):
                    name, end = PurePosixPath(entry.name), entry.offset_data + entry.size
                    if name.is_absolute() or ".." in name.parts:
                        raise ManyLoraError(f"{archive.label} holds {show(entry.name)}, which leaves its folder")
                    if not (entry.isfile() or entry.isdir()) or entry.issparse() or count > MAX_MEMBERS:
                        raise ManyLoraError(
                            f"{archive.label} holds {show(entry.name)}; expected up to {MAX_MEMBERS:,} plain files, "
                            "and no links"
                        )
                    if entry.isfile():
                        member = archive.part(entry.offset_data, entry.size)
                        members[str(name)] = replace(member, label=f"{archive.label}: {show(str(name))}")
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise ManyLoraError(f"{archive.label} is truncated or is not a tar archive ({cause})") from None
    # tarfile takes a missing or damaged header for the archive's end.
    if any(archive.part(end + -end % tarfile.BLOCKSIZE, tarfile.BLOCKSIZE).read()):
        raise ManyLoraError(f"{archive.label} is damaged at byte {end:,}; copy it again")
    return members


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="manylora-")  # removed when the process ends


@functools.cache
def _decompressed(archive: Member) -> Member:
    """Decompresses an archive to a temporary file, because ranks read slices and gzip has no random access."""
    with reading(archive.label):
        descriptor, name = tempfile.mkstemp(f"-{Path(archive.label).name[-100:]}", dir=_scratch().name)
        limit = min(_MAX_GZIP_RATIO * archive.size + MAX_SMALL_FILE_BYTES, shutil.disk_usage(name).free)
    try:
        with os.fdopen(descriptor, "wb") as plain, gzip.open(archive.file.path) as packed:
            while data := packed.read(1 << 20):
                if plain.tell() + len(data) > limit:
                    raise ValueError(f"it grows past {limit:,} bytes; unpack it yourself and name the folder")
                plain.write(data)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        Path(name).unlink()
        raise ManyLoraError(f"{archive.label} is truncated or cannot be decompressed: {error}") from None
    return replace(Member.whole(Path(name)), label=archive.label)
