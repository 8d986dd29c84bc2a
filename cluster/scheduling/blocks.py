"""KV blocks: who holds them, and which prefixes the idle ones still contain."""

import hashlib
import struct
from collections import OrderedDict


def chain_hash(previous: bytes, tokens: list[int]) -> bytes:
    return hashlib.blake2b(previous + struct.pack(f"{len(tokens)}i", *tokens), digest_size=16).digest()


class BlockPool:
    """A block is held, idle (free, but findable by its hash), blank, or has never been used.

    Memory on a CPU costs nothing until it is touched. So once `max_idle` blocks are idle, the oldest of them is
    reused ahead of an untouched one.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self._max_idle = max_idle
        self.clear()

    def clear(self) -> None:
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blank: list[int] = []
        self._touched = 0
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size and len(self._idle) <= self._max_idle:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, digest: bytes) -> None:
        """Makes a full block findable by the hash of its tokens and of all those before them."""
        if digest not in self._by_hash and block not in self._hashes:
            self._by_hash[digest], self._hashes[block] = block, digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is useless without its start, so its end should go first
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hashes:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
