"""Adapters by name. A name is not an identity: every registration has an id of its own, which is never reused."""

import itertools
import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from manylora.adapters.experts import with_stacks
from manylora.adapters.folder import AdapterFolder, Entry
from manylora.adapters.mixing import mix, stack
from manylora.adapters.rechecks import Rechecks
from manylora.adapters.remote_folder import RemoteFolder
from manylora.adapters.slices import SliceSize, largest_slice
from manylora.adapters.survey import survey
from manylora.adapters.versions import digest_of, version_of
from manylora.errors import ChangedError, ManyLoraError, StoreError, UnknownAdapterError, show, some, warn
from manylora.formats.canonical import Adapter, Changes, Checkpoint
from manylora.formats.described import described
from manylora.formats.detect import open_stored
from manylora.formats.needed_files import adapter_files
from manylora.formats.peft.in_memory import open_tensors_in_memory
from manylora.formats.rescaled.binding import Binder
from manylora.model.budgets import AdaptersAtHand
from manylora.model.layout import Layout
from manylora.model.spec import STACK_DEPTH, ModelSpec
from manylora.protocol.fields import number
from manylora.protocol.processes import collector_paused
from manylora.protocol.uploads import config_as_json
from manylora.storage.files import Source
from manylora.storage.remote import Copy, fetch_url
from manylora.storage.urls import is_url

MAX_NAME_LENGTH, MAX_MIXED = 255, 64
_REMEMBERED = 256  # mixes, and entries of the folder that no rank holds
_RELEASE_SECONDS = 0.2  # for a retired version to be freed, if no request is using it
_log = logging.getLogger("manylora")


@dataclass(eq=False)
class Registration:
    """One version of an adapter under one name."""

    id: int
    name: str
    contents: Adapter
    size: SliceSize
    version: str = ""
    weights: dict[str, float] | None = None  # of a mix
    files: object = None  # the state of a folder's entry when it was read
    copies: tuple[Copy, ...] = ()  # the downloads that it reads, which stay on the disk while it lives
    is_retired: bool = False  # no new request will get this version
    is_resident: bool = False


_Parts = tuple[tuple[Registration, float | None], ...]  # with their weights in a mix
# Takes an entry's name and a function that looks it up, and returns the version or raises.
Keeper = Callable[[str, Callable[[], Registration]], Registration]


def _short_name(model: str) -> str:
    """The last part of a hub id or a path, which may lie in the hub's cache."""
    cached = re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", model)
    return (cached[1] if cached else re.split(r"[/\\]", model.rstrip("/\\"))[-1]).lower()


def check_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ManyLoraError(f"an adapter's name is {show(name)}; expected 1 to {MAX_NAME_LENGTH} characters")
    return name


@contextmanager
def _about(name: str, copy: Copy | None = None) -> Iterator[None]:
    """Makes an error name the adapter, and the URL in place of its copy."""
    try:
        yield
    except ManyLoraError as error:
        kind = type(error) if isinstance(error, StoreError | ChangedError) else ManyLoraError
        raise kind(f"adapter {show(name)}: {copy.with_url(str(error)) if copy else error}") from None


def _changed_table(changes: Changes, spec: ModelSpec) -> str | None:
    """Names a table of the model's ends, other than the head, that these changes touch."""
    names = [lora.module[1] for lora in changes.loras if lora.module[0] is None] + [
        rows.module for rows in changes.rows
    ]
    found = [f"the {name.replace('_', ' ')}" for name in names if name != "head"]
    return next(iter(found), None if changes.vocab_size == spec.vocab_size else "the vocabulary")


class Registry:
    """Finds adapters by name. Threads may share it. It reads files on the caller's thread."""

    def __init__(
        self, model: Checkpoint, layouts: list[Layout], dtype: str, folder: Source | None, binder: Binder | None = None
    ) -> None:
        self._binder = binder or Binder(model)
        self._model, self._dtype = model, getattr(torch, dtype)
        self._layouts = layouts
        self.retire: Callable[[Registration], None] = lambda _: None  # hears of each version that loses its name
        self._named: dict[str, Registration] = {}
        self._from_folder: dict[str, Registration] = {}  # least recently used first, like the next
        self._derived: dict[_Parts, Registration] = {}
        self._next_sweep = _REMEMBERED
        self._removed: set[str] = set()
        self._known_bases = {_short_name(name) for name in self._binder.names}
        self._ids = itertools.count(1)
        self._lock = threading.RLock()
        self._opening = [threading.Lock() for _ in range(64)]  # by name, so that a crowd reads a cold entry once
        self._keeper: Keeper | None = None
        self._kept: set[str] = set()  # entries that are not looked at again while their version is remembered
        self._folder: AdapterFolder | RemoteFolder | None = None
        self._rechecks: Rechecks | None = None
        if folder is not None and is_url(os.fspath(folder)):
            this = weakref.proxy(self)  # or the rechecks' thread would keep this registry alive
            self._folder = RemoteFolder(folder, lambda: this._make_room())
            self._rechecks = Rechecks(self._folder, lambda: this._entries_read(), lambda name: this._read_entry(name))
            weakref.finalize(self, self._rechecks.stop)
        elif folder is not None:
            self._folder = AdapterFolder(folder)

    def close(self) -> None:
        """Stops looking at a remote folder."""
        if self._rechecks:
            self._rechecks.stop()

    def open(self, name: str, source: Source | Adapter | Mapping[str, Any], config: Any = None) -> Registration:
        """Checks an adapter against the model. Its name does not lead to it until `publish`."""
        check_name(name)
        with _about(name):
            if isinstance(source, Mapping):
                base_name = str(config_as_json(config).get("base_model_name_or_path") or "") or None
                source = self._binder.bind(base_name, partial(open_tensors_in_memory, source, config))
            elif config is not None:
                raise ManyLoraError("config goes with tensors; a path's own config is read from its files")
            copy = None
            if isinstance(source, str | os.PathLike) and is_url(url := os.fspath(source)):
                copy = fetch_url(url, adapter_files, "adapter", self._make_room)
                source = replace(described(source), path=copy.path)
        return self._open(name, source, copy)

    def _open(self, name: str, source: Source | Adapter, copy: Copy | None) -> Registration:
        with _about(name, copy), collector_paused():
            contents = source if isinstance(source, Adapter) else self._binder.open(source)
            contents = replace(contents, changes=with_stacks(contents.changes, self._model.spec.num_experts))
            version = version_of(contents)
        if contents.base_name and (base := _short_name(contents.base_name)) not in self._known_bases:
            warn(
                f"adapter {show(name)} was trained on {show(contents.base_name)}, but the model is "
                f"{show(self._model.names[0])}. The shapes fit, but if the models differ its answers will be wrong"
            )
            self._known_bases.add(base)  # once is enough for a folder of thousands
        return self._register(name, contents, version, (copy,) if copy else ())

    def _register(self, name: str, contents: Adapter, version: str, copies: tuple[Copy, ...]) -> Registration:
        changes, spec = contents.changes, self._model.spec
        if spec.encoder_layers and (table := _changed_table(changes, spec)):
            raise ManyLoraError(f"adapter {show(name)} changes {table}, which is not supported beside an encoder")
        if not all(layout.vocab_share(changes.vocab_size) for layout in self._layouts):
            raise ManyLoraError(
                f"adapter {show(name)} has {changes.vocab_size} tokens, and the model {spec.vocab_size}, which leaves "
                "a TP rank with none. Was it trained for another model?"
            )
        size = largest_slice(changes, self._layouts, self._dtype)
        return Registration(next(self._ids), name, contents, size, version, copies=copies)

    def at_hand(self, unpublished: list[Registration]) -> AdaptersAtHand:
        """Counts and sizes these adapters, the named ones, and the folder's."""

        def size_of(source: Source) -> SliceSize:
            return largest_slice(open_stored(source).bind(self._model).changes, self._layouts, self._dtype)

        return survey(self._folder, [each.size for each in (*unpublished, *self._named.values())], size_of)

    def publish(self, adapter: Registration) -> None:
        """Makes its name lead to it, and retires the version before."""
        with self._lock:
            self._drop(adapter.name)
            self._named[adapter.name] = adapter

    def remove(self, name: str) -> None:
        with self._lock:
            if not self._drop(check_name(name)) and not self._is_entry(name):
                raise self._unknown(name)
            if self._is_entry(name):
                self._removed.add(name)

    def _drop(self, name: str) -> bool:
        """Retires the version of this name, and the mixes and stacks made from it. False if there is none."""
        if old := self._named.pop(name, None) or self._from_folder.pop(name, None):
            for parts in [parts for parts in self._derived if any(part is old for part, _ in parts)]:
                self.retire(self._derived.pop(parts))
            self.retire(old)
        return old is not None

    def find(self, name: str) -> Registration:
        """The present version of this name. For an entry of the folder, that may mean waiting for its files."""
        if found := self._named.get(check_name(name)):
            return found
        if self._is_stack(name):
            parts = tuple((self.find(each), None) for each in name.split("+"))
            return self._derive(parts, name, lambda: stack([(part.name, part.contents) for part, _ in parts]))
        if not self._keeper:
            return self._find_entry(name)
        found = self._keeper(name, lambda: self._find_entry(name))
        self._kept.add(name)
        return found

    def needs_store(self, name: str) -> bool:
        """Whether `find` is likely to wait for a remote store."""
        if not isinstance(self._folder, RemoteFolder) or name in self._named:
            return False
        if self._is_stack(name):
            return any(map(self.needs_store, name.split("+")))
        known = self._from_folder.get(name)
        return not known or known.is_retired or not self._folder.has(name)

    @contextmanager
    def keeping_versions(self, keeper: Keeper) -> Iterator[None]:
        """Inside, the folder's entries are looked up through `keeper`, and one that it has passed is not replaced.

        Such an entry is read again only if it has been forgotten, so `keeper` must compare the versions.
        """
        self._keeper = keeper
        try:
            yield
        finally:
            self._keeper = None
            self._kept.clear()

    def _find_entry(self, name: str) -> Registration:
        if self._folder is None or name in self._removed:
            raise self._unknown(name)
        known = self._from_folder.get(name)
        if known and not known.is_retired and (name in self._kept or self._folder.is_current(name, known.files)):
            with self._lock:
                if self._from_folder.get(name) is known:
                    self._from_folder[name] = self._from_folder.pop(name)
            return known
        if not (found := self._read_entry(name)):
            raise self._unknown(name)
        return found

    def _read_entry(self, name: str) -> Registration | None:
        """Reads a new or changed entry of the folder. Returns None, and retires its version, if it has gone."""
        assert self._folder is not None
        known = self._from_folder.get(name)
        try:
            with _about(name):
                entry = self._folder.get(name)  # before the lock, which other names share: a store may stall
            if entry:
                with self._opening[hash(name) % len(self._opening)]:
                    return self._open_entry(name, entry)
        except ManyLoraError as error:
            if not known or known.is_retired or not (known.is_resident or known.copies):
                raise
            _log.warning("%s. Version %s goes on serving", error, known.version)
            return known
        with self._lock:
            if known and self._from_folder.get(name) is known and name not in self._kept:
                self._drop(name)
        return None

    def _open_entry(self, name: str, entry: Entry) -> Registration:
        """Makes the entry's present files its version, unless another thread has just done that."""
        assert self._folder is not None
        known = self._from_folder.get(name)
        if known and not known.is_retired and (known.files == entry.files or name in self._kept):
            return known
        new = self._open(name, replace(described(self._folder.source), path=entry.path), entry.copy)
        if not entry.copy and not self._folder.is_current(name, entry.files):
            raise ChangedError(f"{entry.path} changed while it was being read; ask again once it is complete")
        with self._lock:
            if name not in self._named and name not in self._removed:
                self._drop(name)
                new.files, self._from_folder[name] = entry.files, new
                self._sweep()
        return new

    def _entries_read(self) -> dict[str, object]:
        """The state of each entry that has been read, and may be replaced."""
        with self._lock:
            return {name: each.files for name, each in self._from_folder.items() if name not in self._kept}

    def _make_room(self) -> bool:
        """Forgets some downloaded entries, so that their copies can be evicted. Returns False if there are none."""
        with self._lock:
            entries = self._from_folder
            names = sorted((name for name in entries if entries[name].copies), key=lambda n: entries[n].is_resident)
            names = names[: 1 + len(names) // 4]
            dropped = weakref.WeakSet(entries[name] for name in names)
            for name in names:
                self._drop(name)
        deadline = time.monotonic() + _RELEASE_SECONDS
        while names and time.monotonic() < deadline:
            time.sleep(0.01)  # another thread lets go of them
            if not dropped:
                break
        return bool(names)

    def _sweep(self) -> None:
        """Forgets the folder's least recently used entries that no rank holds, since their records take memory."""
        if len(self._from_folder) > self._next_sweep + _REMEMBERED:
            for name in [name for name, each in self._from_folder.items() if not each.is_resident][:-_REMEMBERED]:
                self._drop(name)
            self._next_sweep = len(self._from_folder)

    def find_mix(self, weights: Mapping[str, float], find: Callable[[str], Registration]) -> Registration:
        """Makes a mix, which is an adapter of its own, from the versions that `find` gives for its names."""
        if not 0 < len(weights) <= MAX_MIXED:
            raise ManyLoraError(f"the mix has {len(weights)} adapters; expected 1 to {MAX_MIXED}, or None for the base")
        checked = {check_name(name): number(f"the weight of {show(name)}", w, -1e6, 1e6) for name, w in weights.items()}
        parts = tuple((find(name), checked[name]) for name in sorted(checked))
        label, terms = " + ".join(f"{w:g} {p.name}" for p, w in parts), [(p.name, p.contents, w) for p, w in parts]
        found = self._derive(parts, label, lambda: mix(terms, self._model.spec.vocab_size))
        found.weights = found.weights or checked
        return found

    def _is_stack(self, name: str) -> bool:
        """Whether the name is LANGUAGE+TASK, and no entry has that name itself."""
        names = name.split("+")
        if len(names) != STACK_DEPTH or self._is_entry(name) or name in self._kept:
            return False
        return all(each in self._named or each in self._kept or self._is_entry(each) for each in names)

    def _derive(self, parts: _Parts, name: str, make: Callable[[], Adapter]) -> Registration:
        with self._lock:
            if not (found := self._derived.pop(parts, None)) or found.is_retired:
                version = digest_of(*((part.version, weight) for part, weight in parts))
                found = self._register(name, make(), version, tuple(copy for part, _ in parts for copy in part.copies))
            self._derived[parts] = found
            if len(self._derived) > _REMEMBERED:
                self.retire(self._derived.pop(next(iter(self._derived))))
            return found

    def names(self) -> list[str]:
        in_folder = set(self._folder.names()) if self._folder else set()
        with self._lock:
            return sorted({*self._named, *(in_folder - self._removed)})

    def _is_entry(self, name: str) -> bool:
        return self._folder is not None and name not in self._removed and self._folder.has(name)

    def _unknown(self, name: str) -> UnknownAdapterError:
        known = self.names()
        advice = f"the adapters are {some(known)}" if known else "no adapter has been added"
        return UnknownAdapterError(f"there is no adapter named {show(name)}; {advice}")
