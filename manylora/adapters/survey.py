"""Estimates how large the adapters at hand are, so that start-up can make room for them.

It reads the headers of a few entries of a folder, however many there are, and downloads no weights.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from manylora.adapters.folder import AdapterFolder
from manylora.adapters.remote_folder import RemoteFolder
from manylora.adapters.slices import SliceSize
from manylora.errors import ManyLoraError, without_warnings
from manylora.formats.described import described
from manylora.formats.needed_files import adapter_files
from manylora.model.budgets import AdaptersAtHand
from manylora.storage.files import Source
from manylora.storage.remote import list_needed
from manylora.storage.selection import WEIGHT_SUFFIXES
from manylora.storage.stores import Place, in_background

SAMPLED_ENTRIES = 8
_PATIENCE_SECONDS = 2  # for a store's answers. No further entry is opened after that either, once one has been sized
_SMALL_FILE_BYTES, _LARGEST_HEADER = 1 << 20, 64 << 20

_Outline = dict[str, tuple[bytes, int]]  # by file: its first bytes, and its size


def survey(
    folder: AdapterFolder | RemoteFolder | None, named: Sequence[SliceSize], size_of: Callable[[Source], SliceSize]
) -> AdaptersAtHand:
    """Counts the named adapters and the folder's entries. An entry that cannot be read is left to its first request."""
    names = sorted(folder.names()) if folder else []
    sample = names[:: max(1, len(names) // SAMPLED_ENTRIES)][:SAMPLED_ENTRIES]
    sizes: list[SliceSize] = []
    if folder and sample:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with tempfile.TemporaryDirectory(prefix="manylora-") as scratch, without_warnings():
            for path in _paths(folder, sample, Path(scratch)):
                with suppress(ManyLoraError):
                    sizes.append(size_of(replace(described(folder.source), path=path)))
                if sizes and time.monotonic() > deadline:
                    break
    return AdaptersAtHand(len(named) + len(names) * bool(sizes), (*named, *sizes))


def _paths(folder: AdapterFolder | RemoteFolder, names: list[str], scratch: Path) -> Iterator[Path]:
    """Yields a local path for each entry. A remote one gets sparse files, with zeros in place of its weights."""
    if isinstance(folder, AdapterFolder):
        yield from (folder.path / name for name in names)
        return
    outlines = {name: in_background(partial(_outline, folder.place / name)) for name in names}
    done = wait(outlines.values(), _PATIENCE_SECONDS).done
    for name, outline in outlines.items():
        if outline not in done or outline.exception() or not outline.result():
            continue
        with suppress(OSError):
            for file, (start, size) in outline.result().items():
                (scratch / name / file).parent.mkdir(parents=True, exist_ok=True)
                with (scratch / name / file).open("wb") as handle:
                    handle.write(start)
                    handle.truncate(size)
            yield scratch / name


def _outline(place: Place) -> _Outline:
    """Reads an entry's small files and its safetensors headers. Weights in other formats have no header to read."""
    listing, outline = list_needed(place, adapter_files), _Outline()
    for name, file in listing.files.items() if listing and not listing.only else ():
        size = file.size or 0
        if name.endswith(".safetensors"):
            length = 8 + int.from_bytes((place / name).first_bytes(8), "little")
            outline[name] = (place / name).first_bytes(min(length, size, _LARGEST_HEADER)), size
        elif 0 < size <= _SMALL_FILE_BYTES and not name.endswith(WEIGHT_SUFFIXES):
            outline[name] = (place / name).first_bytes(size), size
    return outline
