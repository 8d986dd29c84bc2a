"""Keeps a job on one version of each adapter: the one whose fingerprint is in the job file."""

import os
from collections.abc import Callable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from manylora.adapters.registry import Registration
from manylora.adapters.remote_folder import RemoteFolder
from manylora.adapters.versions import version_of
from manylora.batch.identity import checkpoint_fingerprint, fingerprint
from manylora.batch.outputs import CHECKPOINT_OF
from manylora.errors import ChangedError, EngineError, ManyLoraError, UnknownAdapterError, show
from manylora.storage.stores import Place
from manylora.storage.urls import is_url

_LISTINGS_AT_ONCE = 16


class Versions:
    """Remembers only digests. The engine holds the adapters themselves, and forgets those that it has no room for."""

    def __init__(self, folder: str | None, named: Mapping[str, str | None]) -> None:
        self._sources: dict[str, str | Place] = {}
        if folder and is_url(folder):
            remote = RemoteFolder(folder)
            self._sources = {name: remote.place / name for name in sorted(remote.names())}
        elif folder:
            with suppress(OSError):  # the engine says what is wrong with the folder
                entries = sorted(Path(os.path.expanduser(folder)).iterdir())  # noqa: PTH111
                self._sources = {entry.name: str(entry) for entry in entries}
        self._named = {name: source for name, source in named.items() if source}
        self._sources |= self._named
        self.names = frozenset(self._sources)
        self._recorded: dict[str, tuple[str, str | None]] = {}
        self._used: dict[str, str] = {}  # the version that each entry of the folder had at its first use

    def record(self, used: Set[str]) -> dict[str, str | None]:
        """Takes the fingerprints of these adapters, and returns them as entries of the job file."""
        names = [name for name in self._sources if name in used]
        threads = ThreadPoolExecutor(_LISTINGS_AT_ONCE)
        try:
            self._recorded = dict(zip(names, threads.map(self._fingerprints, names), strict=True))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        own = {f"adapter {name}": found[0] for name, found in self._recorded.items()}
        return own | {f"{CHECKPOINT_OF} adapter {name}": found[1] for name, found in self._recorded.items()}

    def check_named(self) -> None:
        """Checks the adapters that --adapter gives, once the engine has read them."""
        for name in self._named:
            if name in self._recorded:
                self._check(name)

    def keep(self, name: str, find: Callable[[], Registration]) -> Registration:
        """Looks up an entry of the folder. Raises EngineError, which stops the job, if that is another version."""
        try:
            found = find()
        except EngineError:
            raise
        except ManyLoraError as error:
            if name in self._used or isinstance(error, ChangedError):
                raise _lost(name, f"can no longer be read ({error})") from None
            for each in self._recorded.keys() & ({name, *name.split("+")} - self._used.keys()):
                self._check(each)
            raise  # an adapter that was unusable from the start fails only its own lines
        if name not in self._recorded:
            raise UnknownAdapterError(f"there was no adapter named {show(name)} when the job began")
        if name not in self._used:
            self._check(name, found)
        if self._used.setdefault(name, found.version) != found.version:
            raise _lost(name, f"has been replaced, and version {self._used[name]} can no longer be read")
        return found

    def _fingerprints(self, name: str) -> tuple[str, str | None]:
        return fingerprint(self._sources[name]), checkpoint_fingerprint(self._sources[name])

    def _check(self, name: str, found: Registration | None = None) -> None:
        try:
            now = (found.copies[0].claim.digest, None) if found and found.copies else self._fingerprints(name)
        except EngineError:
            raise
        except ManyLoraError as error:
            raise _lost(name, f"can no longer be read ({error})") from None
        if now != self._recorded[name]:
            raise _lost(name, "has changed since the job began")


def unreadable(adapter: Registration) -> EngineError | None:
    """Tells why a request may have failed: returns the error that stops the job if this version's bytes are gone."""
    try:
        version_of(adapter.contents)
    except ManyLoraError as error:
        return _lost(adapter.name, f"can no longer be read ({error})")
    return None


def _lost(name: str, cause: str) -> EngineError:
    return EngineError(
        f"adapter {show(name)} {cause}. A job keeps one version of each adapter: put the earlier files back, or "
        "pass --overwrite to start afresh"
    )
