"""The local cache of remote files. Processes share it, and it holds at most MANYLORA_DOWNLOAD_BYTES.

    copies/KEY/            The complete files of one adapter. They never change. KEY is DIGEST-BYTES.
    users/PROCESS/lock     Locked for as long as that process lives.
    users/PROCESS/KEY.ID/  A claim: that process reads this copy, or is downloading it into this folder.

A claimed copy is never evicted. Claims are folders, and not locks, so that thousands of them take no descriptors.
"""

import fcntl
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from manylora.errors import NoRoomError, StoreError
from manylora.storage.settings import download_bytes, download_folder

_KEY, _PROCESS = re.compile(r"[0-9a-f]{32}-\d+"), re.compile(r"[0-9a-f]{32}")
_own_folders: dict[tuple[Path, int], Path] = {}  # by cache and process id, since a forked child needs its own


@contextmanager
def writing_downloads() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"the folder for downloads is unusable ({error}); set MANYLORA_DOWNLOAD_DIR") from None


class Claim:
    """Room for a copy of these files, given by name and size. The copy stays until this object is freed."""

    def __init__(self, digest: str, sizes: Mapping[str, int], label: str) -> None:
        self._sizes, self._bytes, limit = sizes, sum(sizes.values()), download_bytes()
        if self._bytes > limit:
            raise StoreError(f"{label} has {self._bytes:,} bytes, but MANYLORA_DOWNLOAD_BYTES is {limit:,}; raise it")
        self._root = download_folder()
        self.digest = digest
        with self._locked():
            if not self._evict(limit):
                raise NoRoomError(
                    f"there is no room to download {label}: adapters in use fill MANYLORA_DOWNLOAD_BYTES, which is "
                    f"{limit:,}; raise it"
                )
            self._mark()
            self.is_complete = self._holds_files()

    @classmethod
    def made(cls, digest: str, sizes: Mapping[str, int], label: str, make_room: Callable[[], bool]) -> Self:
        """Makes a claim. While there is no room, calls `make_room` for as long as that returns True."""
        while True:
            try:
                return cls(digest, sizes, label)
            except NoRoomError:
                if not make_room():
                    raise

    @property
    def folder(self) -> Path:
        return self._root / "copies" / f"{self.digest}-{self._bytes}"

    @property
    def staging(self) -> Path:
        """The folder to download into."""
        return self._claim / "files"

    def commit(self, digest: str) -> None:
        """Makes the downloaded files the copy with this digest, unless another process was quicker."""
        for name in self._sizes:
            with (self.staging / name).open("rb") as file:
                os.fsync(file.fileno())
        with self._locked():
            staged, release_staged, self.digest = self.staging, self._release, digest
            self._mark()
            if not self._holds_files():
                staged.rename(self.folder)
            release_staged()
        self.is_complete = True

    def release(self) -> None:
        self._release()

    def _mark(self) -> None:
        self._claim = _own_folder(self._root) / f"{self.folder.name}.{uuid.uuid4().hex}"
        self._claim.mkdir()
        self._release = weakref.finalize(self, _remove_claim, self._claim, os.getpid())

    def _holds_files(self) -> bool:
        """Marks a whole copy as just used. Removes one that has lost files, as to a cleaner of temporary folders."""
        with suppress(FileNotFoundError):
            if all((self.folder / name).stat().st_size == size for name, size in self._sizes.items()):
                os.utime(self.folder)
                return True
        shutil.rmtree(self.folder, ignore_errors=True)
        return False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        for folder in (self._root, self._root / "copies", self._root / "users"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self._root / "users" / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not unlock it if a child had been forked meanwhile

    def _evict(self, limit: int) -> bool:
        """Removes the least recently used copies until this one fits. Returns False if claimed ones leave no room."""
        copies, claimed = self._root / "copies", {*_claimed_keys(self._root), self.folder.name}
        room = limit - sum(map(_size, claimed))
        idle = [copy for copy in copies.iterdir() if _KEY.fullmatch(copy.name) and copy.name not in claimed]
        if room >= 0 and (excess := sum(_size(copy.name) for copy in idle) - room) > 0:
            for copy in sorted(idle, key=lambda copy: copy.stat().st_mtime_ns):
                shutil.rmtree(copy)
                if (excess := excess - _size(copy.name)) <= 0:
                    break
        return room >= 0


def _size(key: str) -> int:
    return int(key.partition("-")[2])


def _remove_claim(claim: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(claim, ignore_errors=True)


def _own_folder(root: Path) -> Path:
    folder = _own_folders.get((root, os.getpid()))
    if folder is None or not (folder / "lock").exists():
        folder = _own_folders[root, os.getpid()] = root / "users" / uuid.uuid4().hex
        folder.mkdir()
        fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)  # until the process ends
    return folder


def _claimed_keys(root: Path) -> Iterator[str]:
    """Yields the keys that living processes have claimed. Removes what dead ones have left."""
    for folder in (each for each in (root / "users").iterdir() if _PROCESS.fullmatch(each.name)):
        with (folder / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield from (found[0] for claim in folder.iterdir() if (found := _KEY.match(claim.name)))
            else:
                shutil.rmtree(folder, ignore_errors=True)
