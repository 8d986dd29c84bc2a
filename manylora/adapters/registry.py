"""Adapters by name. A name is not an identity: every registration has an id of its own, which is never reused."""

import itertools
import logging
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from manylora.adapters.folder import AdapterFolder, State, state_of, wait_until_quiet
from manylora.adapters.mixing import mix, stack
from manylora.adapters.slices import largest_slice
from manylora.adapters.versions import digest_of, version_of
from manylora.errors import ManyLoraError, UnknownAdapterError, show, some, warn
from manylora.formats.canonical import Adapter, Changes, Checkpoint
from manylora.formats.described import Described
from manylora.formats.detect import open_adapter
from manylora.formats.peft.in_memory import open_tensors_in_memory
from manylora.model.layout import Layout
from manylora.model.spec import STACK_DEPTH, ModelSpec
from manylora.protocol.fields import number
from manylora.storage.files import Source

MAX_NAME_LENGTH, MAX_MIXED = 255, 64
_REMEMBERED = 256  # mixes, and entries of the folder that no rank holds
_log = logging.getLogger("manylora")


@dataclass(eq=False)
class Registration:
    """One version of an adapter under one name."""

    id: int
    name: str
    contents: Adapter
    size: int  # bytes, on the rank that holds most of it
    version: str = ""
    weights: dict[str, float] | None = None  # of a mix
    files: State | None = None  # of a folder's entry, as it was last looked at
    is_retired: bool = False  # no new request will get this version
    is_resident: bool = False


_Parts = tuple[tuple[Registration, float | None], ...]  # with their weights in a mix


def _short_name(model: str) -> str:
    """The last part of a hub id or a path, which may lie in the hub's cache."""
    cached = re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", model)
    return (cached[1] if cached else re.split(r"[/\\]", model.rstrip("/\\"))[-1]).lower()


def _check_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ManyLoraError(f"an adapter's name is {show(name)}; expected 1 to {MAX_NAME_LENGTH} characters")
    return name


def _changed_table(changes: Changes, spec: ModelSpec) -> str | None:
    """Names a table of the model's ends, other than the head, that these changes touch."""
    names = [lora.module[1] for lora in changes.loras if lora.module[0] is None] + [
        rows.module for rows in changes.rows
    ]
    found = [f"the {name.replace('_', ' ')}" for name in names if name != "head"]
    return next(iter(found), None if changes.vocab_size == spec.vocab_size else "the vocabulary")


class Registry:
    """Finds adapters by name. Threads may share it. It reads files on the caller's thread."""

    def __init__(self, model: Checkpoint, layouts: list[Layout], dtype: str, folder: Source | None) -> None:
        self._model, self._dtype = model, getattr(torch, dtype)
        self._layouts = layouts
        self._folder = None if folder is None else AdapterFolder(folder)
        self.retire: Callable[[Registration], None] = lambda _: None  # hears of each version that loses its name
        self._named: dict[str, Registration] = {}
        self._from_folder: dict[str, Registration] = {}  # least recently used first, like the next
        self._derived: dict[_Parts, Registration] = {}
        self._next_sweep = _REMEMBERED
        self._removed: set[str] = set()
        self._known_bases = {_short_name(name) for name in model.names}
        self._ids = itertools.count(1)
        self._lock = threading.RLock()
        self._opening = [threading.Lock() for _ in range(64)]  # by name, so that a crowd reads a cold entry once

    def open(self, name: str, source: Source | Adapter | Mapping[str, Any], config: Any = None) -> Registration:
        """Checks an adapter against the model. Its name does not lead to it until `publish`."""
        _check_name(name)
        try:
            if isinstance(source, Mapping):
                source = open_tensors_in_memory(source, config, self._model)
            elif config is not None:
                raise ManyLoraError("config goes with tensors; a path's own config is read from its files")
            contents = source if isinstance(source, Adapter) else open_adapter(source, self._model)
            version = version_of(contents)
        except ManyLoraError as error:
            raise ManyLoraError(f"adapter {show(name)}: {error}") from None
        if contents.base_name and (base := _short_name(contents.base_name)) not in self._known_bases:
            warn(
                f"adapter {show(name)} was trained on {show(contents.base_name)}, but the model is "
                f"{show(self._model.names[0])}. The shapes fit, but if the models differ its answers will be wrong"
            )
            self._known_bases.add(base)  # once is enough for a folder of thousands
        return self._register(name, contents, version)

    def _register(self, name: str, contents: Adapter, version: str) -> Registration:
        changes, spec = contents.changes, self._model.spec
        if spec.encoder_layers and (table := _changed_table(changes, spec)):
            raise ManyLoraError(f"adapter {show(name)} changes {table}, which is not supported beside an encoder")
        if not all(layout.vocab_share(changes.vocab_size) for layout in self._layouts):
            raise ManyLoraError(
                f"adapter {show(name)} has {changes.vocab_size} tokens, and the model {spec.vocab_size}, which leaves "
                "a TP rank with none. Was it trained for another model?"
            )
        size = largest_slice(changes, self._layouts, self._dtype)
        return Registration(next(self._ids), name, contents, size, version)

    def publish(self, adapter: Registration) -> None:
        """Makes its name lead to it, and retires the version before."""
        with self._lock:
            self._drop(adapter.name)
            self._named[adapter.name] = adapter

    def remove(self, name: str) -> None:
        with self._lock:
            if not self._drop(_check_name(name)) and self._entry(name) is None:
                raise self._unknown(name)
            if self._entry(name):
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
        if found := self._named.get(_check_name(name)):
            return found
        entry, known = self._entry(name), self._from_folder.get(name)
        if known and not known.is_retired and (entry is None or state_of(entry) == known.files):
            with self._lock:
                if self._from_folder.get(name) is known:
                    self._from_folder[name] = self._from_folder.pop(name)
            return known
        if entry is None:
            return self._find_stack(name)
        try:
            files = wait_until_quiet(entry)
            with self._opening[hash(name) % len(self._opening)]:
                return self._read_entry(name, entry, files)
        except ManyLoraError as error:
            if not known or known.is_retired or not known.is_resident:
                raise
            _log.warning("%s. Version %s goes on serving", error, known.version)
            return known

    def _read_entry(self, name: str, entry: Path, files: State) -> Registration:
        """Reads a new or changed entry of the folder, unless another thread has just done that."""
        assert self._folder is not None
        if (known := self._from_folder.get(name)) and known.files == files and not known.is_retired:
            return known
        facts = self._folder.source
        new = self.open(name, replace(facts, path=entry) if isinstance(facts, Described) else entry)
        if state_of(entry) != files:
            raise ManyLoraError(f"{entry} changed while it was being read; ask again once it is complete")
        with self._lock:
            if name not in self._named and name not in self._removed:
                self._drop(name)
                new.files, self._from_folder[name] = files, new
                self._sweep()
        return new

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
        checked = {
            _check_name(name): number(f"the weight of {show(name)}", w, -1e6, 1e6) for name, w in weights.items()
        }
        parts = tuple((find(name), checked[name]) for name in sorted(checked))
        label, terms = " + ".join(f"{w:g} {p.name}" for p, w in parts), [(p.name, p.contents, w) for p, w in parts]
        found = self._derive(parts, label, lambda: mix(terms, self._model.spec.vocab_size))
        found.weights = found.weights or checked
        return found

    def _find_stack(self, name: str) -> Registration:
        """Makes the stack LANGUAGE+TASK, where no adapter has that name itself."""
        names = name.split("+")
        if len(names) != STACK_DEPTH or not all(each in self._named or self._entry(each) for each in names):
            raise self._unknown(name)
        parts = tuple((self.find(each), None) for each in names)
        return self._derive(parts, name, lambda: stack([(part.name, part.contents) for part, _ in parts]))

    def _derive(self, parts: _Parts, name: str, make: Callable[[], Adapter]) -> Registration:
        with self._lock:
            if not (found := self._derived.pop(parts, None)) or found.is_retired:
                found = self._register(name, make(), digest_of(*((part.version, weight) for part, weight in parts)))
            self._derived[parts] = found
            if len(self._derived) > _REMEMBERED:
                self.retire(self._derived.pop(next(iter(self._derived))))
            return found

    def names(self) -> list[str]:
        in_folder = set(self._folder.names()) if self._folder else set()
        with self._lock:
            return sorted({*self._named, *self._from_folder, *(in_folder - self._removed)})

    def _entry(self, name: str) -> Path | None:
        return self._folder.entry(name) if self._folder and name and name not in self._removed else None

    def _unknown(self, name: str) -> UnknownAdapterError:
        known = self.names()
        advice = f"the adapters are {some(known)}" if known else "no adapter has been added"
        return UnknownAdapterError(f"there is no adapter named {show(name)}; {advice}")
