"""KV blocks: who holds them, and which prefixes the idle ones still contain."""

import hashlib
from array import array
from collections import OrderedDict
from typing import TypeAlias

Tokens: TypeAlias = "array[int]"  # of int32. A list would hold an object for each token, and fill the CPU's cache


def chain_hash(previous: bytes, tokens: Tokens) -> bytes:
    return hashlib.blake2b(previous + tokens.tobytes(), digest_size=16).digest()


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
        self.free = self.size
        self._holders: list[int] = []  # by block, for those that have been used: how many sequences hold it
        self._hashes: list[bytes | None] = []
        self._by_hash: dict[bytes, int] = {}
        self._idle = OrderedDict[int, None]()
        self._blank: list[int] = []

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif (block := len(self._holders)) < self.size and len(self._idle) <= self._max_idle:
            self._holders.append(0)
            self._hashes.append(None)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes[block] or b""]
            self._hashes[block] = None
        self._holders[block] = 1
        self.free -= 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del self._idle[block]
                self.free -= 1
            self._holders[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        """Makes a full block findable by the hash of its tokens and of all those before them."""
        if self._hashes[block] is None and self._by_hash.setdefault(digest, block) == block:
            self._hashes[block] = digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is useless without its start, so its end should go first
            self._holders[block] -= 1
            if not self._holders[block]:
                self.free += 1
                if self._hashes[block] is None:
                    self._blank.append(block)
                else:
                    self._idle[block] = None
