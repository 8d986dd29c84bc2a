"""A folder of adapters at a URL. A request that finds its adapter already read makes no call to the store."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from manylora.adapters.folder import Entry, one_adapter_error
from manylora.errors import ManyLoraError
from manylora.formats.detect import holds_one_adapter, is_adapter_file
from manylora.formats.needed_files import adapter_files
from manylora.storage.files import Source
from manylora.storage.remote import fetch, list_needed
from manylora.storage.selection import WEIGHT_SUFFIXES
from manylora.storage.stores import Place
from manylora.storage.urls import is_plain_segment


class RemoteFolder:
    """Has the methods of `AdapterFolder`. Only `get`, `refresh` and `has_changed` call the store."""

    def __init__(self, source: Source, make_room: Callable[[], bool] = bool) -> None:
        self.source = source
        self.place = Place.at(os.fspath(source))
        self._make_room = make_room
        self._lock = threading.Lock()
        self._fetching: dict[str, Future[Entry | None]] = {}
        self._names: set[str] = set()
        self._learnt: dict[str, bool] = {}  # whether each name exists, as `get` has found since a listing began
        files = self.refresh()
        if not files and not self._names:
            raise ManyLoraError(f"the adapters folder {self.place.url} does not exist, or is empty")
        if holds_one_adapter(files):
            raise one_adapter_error(self.place.url)

    def refresh(self) -> list[str]:
        """Lists the folder again. Returns the names of the files that lie directly in it."""
        with self._lock:
            self._learnt.clear()
        try:
            entries = self.place.entries()
        except FileNotFoundError:  # S3 has no empty folders
            entries = {}
        names = {name for name, file in entries.items() if _is_name(name) and (not file or is_adapter_file(name))}
        with self._lock:
            self._names = {name for name in names | self._learnt.keys() if self._learnt.get(name, True)}
        return [name for name, file in entries.items() if file]

    def names(self) -> list[str]:
        with self._lock:
            return list(self._names)

    def has(self, name: str) -> bool:
        return name in self._names

    def is_current(self, name: str, files: object) -> bool:
        return name in self._names

    def has_changed(self, name: str, files: object) -> bool:
        return list_needed(self.place / name, adapter_files) != files

    def get(self, name: str) -> Entry | None:
        """Downloads an entry, even one that is newer than the listing. A crowd shares one download, and its failure."""
        if not _is_name(name):
            return None
        own = Future[Entry | None]()
        if (shared := self._fetching.setdefault(name, own)) is not own:
            return shared.result()
        try:
            own.set_result(entry := self._fetch(name))
        except BaseException as error:
            own.set_exception(error if isinstance(error, Exception) else ManyLoraError("the download was interrupted"))
            raise
        finally:
            del self._fetching[name]
        return entry

    def _fetch(self, name: str) -> Entry | None:
        is_other_file = name.endswith(WEIGHT_SUFFIXES) and not is_adapter_file(name) and name not in self._names
        copy = None if is_other_file else fetch(self.place / name, adapter_files, self._make_room)
        with self._lock:
            if copy or name in self._names:  # names that clients make up are not remembered
                self._learnt[name] = copy is not None
            (self._names.add if copy else self._names.discard)(name)
        return Entry(copy.path, copy.listing, copy) if copy else None


def _is_name(name: str) -> bool:
    return is_plain_segment(name) and not name.startswith(".")
