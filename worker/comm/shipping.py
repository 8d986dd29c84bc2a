"""Reading a file that only the front end's node can see. cluster/deploy/shipping.py is the other end."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manylora.errors import ManyLoraError
from manylora.protocol.session import Fetch, Parcel

if TYPE_CHECKING:
    from manylora.storage.identity import File

PARCEL_BYTES = 2 << 20  # bounds the memory that the front end needs for each rank

Pieces = Iterable[tuple[memoryview, int]]


@dataclass(frozen=True)
class ReachableFile:
    """Stands in for a File on a rank: read here if this node has that version of it, else by the front end."""

    file: "File"
    fetch: Callable[[Fetch], Parcel]
    # A model is too large to digest, so a copy with its size, time and sample will do. An adapter's version must be
    # proved by checksums, which only the front end has.
    may_be_a_copy: bool = False

    @property
    def path(self) -> str:
        return self.file.path

    def read_into(self, pieces: Pieces) -> None:
        pieces = list(pieces)
        if is_here(self):
            with contextlib.suppress(ManyLoraError):
                self.file.read_into(pieces)
                if is_here(self):
                    return
        for wanted in _by_parcel(pieces):
            parcel = self.fetch(Fetch(self.file, tuple((offset, len(target)) for target, offset in wanted)))
            if parcel.error:
                raise ManyLoraError(parcel.error)
            left = memoryview(parcel.data)
            for target, _ in wanted:
                target[:], left = left[: len(target)], left[len(target) :]


def is_here(reachable: ReachableFile) -> bool:
    return reachable.file.is_at_its_path(or_a_copy=reachable.may_be_a_copy)


def _by_parcel(pieces: Pieces) -> Iterator[list[tuple[memoryview, int]]]:
    wanted, room = [], PARCEL_BYTES
    for target, offset in pieces:
        while target:
            size = min(len(target), room)
            wanted.append((target[:size], offset))
            target, offset, room = target[size:], offset + size, room - size
            if not room:
                yield wanted
                wanted, room = [], PARCEL_BYTES
    if wanted:
        yield wanted
