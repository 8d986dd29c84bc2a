"""Chooses each request's replica: one that holds its adapter, then its prefix, and of those the least loaded.

A replica is passed over once it has well over its part of the load. That is what spreads a hot adapter.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from manylora.protocol.commands import BLOCK_TOKENS
from manylora.protocol.messages import BASE

_IMBALANCE = 1.125  # the most that a replica may have, over the mean load
_TOKENS_PER_ROW = 1024  # a prompt of this length weighs as much as one more answer
_REMEMBERED_PREFIXES = 1 << 17
# Where prompts are cut to compare them. Each is a quarter longer than the last, so a match is found to within a fifth.
_CUTS = sorted({int(2 * 1.25**power) * BLOCK_TOKENS for power in range(60)})


class Demand(NamedTuple):
    """What the router needs to know of a request."""

    tenant: str
    adapter: int
    rows: int
    prompt: Sequence[int]
    salt: Hashable = None  # prefixes match only under the same salt

    @property
    def load(self) -> int:
        return self.rows + len(self.prompt) // _TOKENS_PER_ROW


class Router:
    """Tracks each replica's load, adapters and prefixes. A set of replicas is an integer, with a bit for each."""

    def __init__(self, replicas: int, max_rows: int) -> None:
        self._max_rows = max_rows
        self.loads = [0] * replicas
        self._by_tenant: dict[str, list[int]] = {}  # the loads of those that have any
        self._adapters: dict[int, int] = {}  # the replicas that hold each, or have been sent a request for it
        self._prefixes = OrderedDict[int, int]()  # likewise, by hash; least recently used first

    def place(self, demand: Demand, among: Sequence[int]) -> int:
        """Chooses one of these replicas, and counts the request against it until `release`."""
        own = self._by_tenant.setdefault(demand.tenant, [0] * len(self.loads))
        hashes = _prefix_hashes(demand) if len(self.loads) > 1 else []
        # A core shares out only its own rows by weight, so a tenant with many requests must be on every replica.
        among = _within(own, among, self._max_rows // 2)
        among = _within(self.loads, among, 1)
        among = _holding(self._adapters.get(demand.adapter, 0), among) or among
        matches = (_holding(self._prefixes.get(digest, 0), among) for digest in reversed(hashes))
        replica = min(next(filter(None, matches), among), key=self.loads.__getitem__)

        self.loads[replica] += demand.load
        own[replica] += demand.load
        if demand.adapter != BASE:
            self.note_adapter(replica, demand.adapter, is_held=True)
        for digest in hashes:
            self._prefixes[digest] = self._prefixes.pop(digest, 0) | 1 << replica
        while len(self._prefixes) > _REMEMBERED_PREFIXES:
            self._prefixes.popitem(last=False)
        return replica

    def release(self, demand: Demand, replica: int) -> None:
        self.loads[replica] -= demand.load
        if own := self._by_tenant.get(demand.tenant):
            own[replica] -= demand.load
            if not any(own):
                del self._by_tenant[demand.tenant]

    def excess(self, replica: int, among: Sequence[int]) -> int:
        """Returns the load that waits there, and would start sooner on another of these replicas."""
        return self.loads[replica] - max(self._max_rows, _limit(self.loads, among))

    def is_held(self, adapter: int) -> bool:
        return adapter in self._adapters

    def note_adapter(self, replica: int, adapter: int, *, is_held: bool) -> None:
        others = self._adapters.pop(adapter, 0) & ~(1 << replica)
        if holders := others | is_held << replica:
            self._adapters[adapter] = holders

    def forget_adapter(self, adapter: int) -> None:
        self._adapters.pop(adapter, None)

    def forget_replica(self, replica: int) -> None:
        """Forgets which adapters and prefixes a replica held, once its ranks are lost."""
        for known in (self._adapters, self._prefixes):
            for key, holders in list(known.items()):
                if holders == 1 << replica:
                    del known[key]
                else:
                    known[key] = holders & ~(1 << replica)


def _limit(loads: list[int], among: Sequence[int]) -> int:
    return math.ceil(_IMBALANCE * (1 + sum(loads[replica] for replica in among)) / len(among))


def _within(loads: list[int], among: Sequence[int], least_limit: int) -> list[int]:
    """Returns the replicas whose loads are under the limit. The least loaded always is."""
    limit = max(least_limit, _limit(loads, among))
    return [replica for replica in among if loads[replica] < limit]


def _holding(holders: int, among: Sequence[int]) -> list[int]:
    return [replica for replica in among if holders >> replica & 1] if holders else []


def _prefix_hashes(demand: Demand) -> list[int]:
    hashes, start = [hash((demand.tenant, demand.adapter, demand.salt))], 0
    for end in _CUTS:
        if end > len(demand.prompt):
            break
        hashes.append(hash((hashes[-1], *demand.prompt[start:end])))
        start = end
    return hashes[1:]
