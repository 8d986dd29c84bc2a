"""Adapters by name. A name is not an identity: every registration has an id of its own, which is never reused."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from manylora.errors import ManyLoraError, UnknownAdapterError, show, some, warn
from manylora.fields import number
from manylora.formats.adapterhub import stack
from manylora.formats.canonical import Adapter, Changes, Checkpoint
from manylora.formats.derived import mix
from manylora.formats.detect import open_adapter
from manylora.formats.files import Source, reading
from manylora.layout import Layout
from manylora.spec import STACK_DEPTH, ModelSpec
from manylora.worker.slices import SlicePlan

MAX_NAME_LENGTH, MAX_MIXED = 255, 64
_MIXES_REMEMBERED = 256


@dataclass(eq=False)
class Registration:
    id: int
    name: str
    contents: Adapter
    size: int  # bytes, on the rank that holds most of it
    weights: dict[str, float] | None = None  # of a mix
    is_retired: bool = False  # no new request will get this version

    @property
    def version(self) -> str:
        return str(self.id)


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
    """The head apart."""
    names = [lora.module[1] for lora in changes.loras if lora.module[0] is None] + [
        rows.module for rows in changes.rows
    ]
    found = [f"the {name.replace('_', ' ')}" for name in names if name != "head"]
    return next(iter(found), None if changes.vocab_size == spec.vocab_size else "the vocabulary")


class Registry:
    """Safe for several threads. It reads files in the caller's thread, never the controller's."""

    def __init__(self, model: Checkpoint, layouts: list[Layout], dtype: str, folder: Source | None) -> None:
        self._model, self._layouts, self._dtype = model, layouts, getattr(torch, dtype)
        self._folder = None if folder is None else Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111
        if self._folder:
            with reading(self._folder):
                if not self._folder.is_dir():
                    raise ManyLoraError(f"the adapters folder {self._folder} does not exist")
                if (self._folder / "adapter_config.json").exists():
                    raise ManyLoraError(
                        f"{self._folder} is one adapter, not a folder of adapters; give it a name, or give its parent"
                    )
        self._named: dict[str, Registration] = {}
        self._from_folder: dict[str, Registration] = {}
        self._mixes: dict[_Parts, Registration] = {}  # and stacks; least recently used first
        self._removed: set[str] = set()
        self._known_bases = {_short_name(name) for name in model.names}
        self._ids = itertools.count(1)
        self._lock = threading.RLock()

    def open(self, name: str, source: Source | Adapter) -> Registration:
        """Checks an adapter against the model. Its name does not lead to it until `publish`."""
        _check_name(name)
        try:
            contents = source if isinstance(source, Adapter) else open_adapter(source, self._model)
        except ManyLoraError as error:
            raise ManyLoraError(f"adapter {show(name)}: {error}") from None
        if contents.base_name and (base := _short_name(contents.base_name)) not in self._known_bases:
            warn(
                f"adapter {show(name)} was trained on {show(contents.base_name)}, but the model is "
                f"{show(self._model.names[0])}. The shapes fit, but if the models differ its answers will be wrong"
            )
            self._known_bases.add(base)  # once is enough for a folder of thousands
        return self._register(name, contents)

    def _register(self, name: str, contents: Adapter, weights: dict[str, float] | None = None) -> Registration:
        if self._model.spec.encoder_layers and (table := _changed_table(contents.changes, self._model.spec)):
            raise ManyLoraError(
                f"adapter {show(name)} changes {table}, which an encoder-decoder model's adapter cannot"
            )
        if not all(layout.vocab_share(contents.changes.vocab_size) for layout in self._layouts):
            raise ManyLoraError(
                f"adapter {show(name)} has {contents.changes.vocab_size} tokens, and the model "
                f"{self._model.spec.vocab_size}, which leaves a TP rank with none. Was it trained for another model?"
            )
        size = max(SlicePlan(contents.changes, layout, self._dtype).total_bytes for layout in self._layouts)
        return Registration(next(self._ids), name, contents, size, weights)

    def publish(self, adapter: Registration) -> list[Registration]:
        """Returns what it replaces."""
        with self._lock:
            old = self._named.get(adapter.name) or self._from_folder.pop(adapter.name, None)
            self._named[adapter.name] = adapter
            return self._with_its_mixes(old)

    def remove(self, name: str) -> list[Registration]:
        with self._lock:
            old = self._named.pop(_check_name(name), None) or self._from_folder.pop(name, None)
            if old is None and self._entry(name) is None:
                raise self._unknown(name)
            if self._entry(name):
                self._removed.add(name)
            return self._with_its_mixes(old)

    def _with_its_mixes(self, old: Registration | None) -> list[Registration]:
        mixes = [self._mixes.pop(parts) for parts in list(self._mixes) if any(part is old for part, _ in parts)]
        return [old, *mixes] if old else []

    def find_mix(self, weights: Mapping[str, float]) -> Registration:
        """A mix is an adapter of its own, made from the versions that its names have now."""
        if not 0 < len(weights) <= MAX_MIXED:
            raise ManyLoraError(f"the mix has {len(weights)} adapters; expected 1 to {MAX_MIXED}, or None for the base")
        checked = {
            _check_name(name): number(f"the weight of {show(name)}", w, -1e6, 1e6) for name, w in weights.items()
        }
        parts = tuple((self.find(name), checked[name]) for name in sorted(checked))
        label = " + ".join(f"{w:g} {part.name}" for part, w in parts)
        vocab_size = self._model.spec.vocab_size
        return self._derived(
            parts, label, lambda: mix([(p.name, p.contents, w) for p, w in parts], vocab_size), checked
        )

    def _find_stack(self, name: str) -> Registration:
        """LANGUAGE+TASK, where no adapter has that name itself."""
        names = name.split("+")
        if len(names) != STACK_DEPTH or not all(self._current(each) or self._entry(each) for each in names):
            raise self._unknown(name)
        found = [self.find(each) for each in names]
        parts = tuple((part, None) for part in found)
        return self._derived(parts, name, lambda: stack([(part.name, part.contents) for part in found]), None)

    def _derived(
        self, parts: _Parts, name: str, make: Callable[[], Adapter], weights: dict[str, float] | None
    ) -> Registration:
        with self._lock:
            if not (found := self._mixes.pop(parts, None)) or found.is_retired:
                found = self._register(name, make(), weights)
            self._mixes[parts] = found
            if len(self._mixes) > _MIXES_REMEMBERED:
                del self._mixes[next(iter(self._mixes))]
            return found

    def find(self, name: str) -> Registration:
        if found := self._current(_check_name(name)):
            return found
        if (entry := self._entry(name)) is None:
            return self._find_stack(name)
        opened = self.open(name, entry)  # which may be slow, so other names do not wait for it
        with self._lock:
            if not (found := self._current(name)) and name not in self._removed:
                self._from_folder[name] = opened
            return found or opened

    def _current(self, name: str) -> Registration | None:
        with self._lock:
            from_folder = self._from_folder.get(name)
            return self._named.get(name) or (from_folder if from_folder and not from_folder.is_retired else None)

    def names(self) -> list[str]:
        with self._lock:
            return sorted({*self._named, *self._from_folder, *self._entry_names()})

    def _entry(self, name: str) -> Path | None:
        """A name is never a path: it cannot leave the folder."""
        if self._folder is None or name in self._removed or name.startswith(".") or {"/", "\0"} & set(name):
            return None
        return self._folder / name if os.path.isdir(self._folder / name) else None  # noqa: PTH112 (never raises)

    def _entry_names(self) -> Iterator[str]:
        if self._folder:
            with reading(self._folder):
                yield from (entry.name for entry in self._folder.iterdir() if self._entry(entry.name))

    def _unknown(self, name: str) -> UnknownAdapterError:
        known = self.names()
        advice = f"the adapters are {some(known)}" if known else "no adapter has been added"
        return UnknownAdapterError(f"there is no adapter named {show(name)}; {advice}")
