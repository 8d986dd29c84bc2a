"""The first of a request's two waits: for room for its adapter. After this, it waits for room in the batch."""

from collections import deque
from dataclasses import dataclass

from manylora.cluster.scheduling.adapter_cache import AdapterCache, CachedAdapter


@dataclass(eq=False, slots=True, kw_only=True)
class AdapterClaim:
    """A request's need for an adapter on the ranks. On its own, it is a preload."""

    request: int
    adapter: CachedAdapter | None
    width: int = 0  # the rows that it takes in the batch: the most sequences that it will have at once
    is_pinned: bool = False
    times_overtaken: int = 0


class AdapterQueue:
    def __init__(self, cache: AdapterCache, batch_size: int) -> None:
        self._cache = cache
        self._batch_size = batch_size
        self._claims = deque[AdapterClaim]()

    def __len__(self) -> int:
        return len(self._claims)

    def add(self, claim: AdapterClaim, *, first: bool = False) -> None:
        self._cache.use(claim.adapter)
        if first:
            self._claims.appendleft(claim)
        else:
            self._claims.append(claim)

    def release(self, claim: AdapterClaim) -> None:
        """Ends a claim, whether it still waits here or has been pinned."""
        if not claim.is_pinned:
            self._claims.remove(claim)
        self._cache.release(claim.adapter, was_pinned=claim.is_pinned)

    def pin(self, num_waiting: int) -> list[AdapterClaim]:
        """Pins adapters, and so starts loading them, until two batches wait. Returns the claims that leave the queue.

        If its adapter does not fit in the cache yet, a claim waits. At most a batch of later claims, whose adapters are
        resident, may pass it. Then none may, so the adapters in use drain, and its wait is bounded. Requests for the
        base model take no room and always pass.
        """
        pinned: list[AdapterClaim] = []
        blocked = None
        places = 2 * self._batch_size - num_waiting
        for claim in self._claims:
            if claim.width and (places := places - 1) < 0:
                break
            if blocked is None or claim.adapter is None:
                claim.is_pinned = self._cache.pin(claim.adapter)
            elif blocked.times_overtaken < self._batch_size and self._cache.is_ready(claim.adapter):
                claim.is_pinned = self._cache.pin(claim.adapter)
                blocked.times_overtaken += 1
            if claim.is_pinned:
                pinned.append(claim)
            else:
                blocked = blocked or claim
        for claim in pinned:
            self._claims.remove(claim)
        return pinned
