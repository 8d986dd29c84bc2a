"""The first of a request's two waits: for room for its adapter. After this, it waits for room in the batch."""

from collections.abc import Callable, Iterator
from itertools import islice

from manylora.cluster.scheduling.adapter_cache import AdapterCache
from manylora.cluster.scheduling.policy import Policy
from manylora.cluster.scheduling.shares import Claim

_BATCHES_AHEAD = 2  # of one call's claims wait for rows, with their adapters loaded


class AdapterQueue:
    def __init__(self, cache: AdapterCache, policy: Policy, batch_size: int, preempt: Callable[[Claim], None]) -> None:
        """`preempt` stops a claim if it is running."""
        self._cache = cache
        self._policy = policy
        self._batch_size = batch_size
        self._preempt = preempt
        self._line = policy.needing_adapters
        self._starved: Claim | None = None  # the first blocked claim whose tenant had no adapter at all
        self.has_newcomers = False  # since `pin` last ran
        self.is_out_of_room = False  # whether `pin` last left a request waiting for room for its adapter

    def add(self, claim: Claim) -> None:
        self._policy.join(claim)
        self._cache.use(claim.adapter)
        if claim.adapter is None and not self._line.claims_of(claim.call):
            self._pass_on(claim)
        else:
            self._line.add(claim)
            self.has_newcomers = True

    def release(self, claim: Claim) -> None:
        """Ends a claim that is not running."""
        if claim.is_pinned:
            self._unpin(claim)
        else:
            self._line.remove(claim)
        self._cache.release(claim.adapter)
        self._policy.leave(claim)

    def pin(self) -> list[Claim]:
        """Pins adapters, and so starts loading them. Returns the claims for which there will never be room.

        If its adapter does not fit in the cache yet, a claim waits. At most a batch of later claims, whose adapters are
        resident, may pass it. Then none may, so the adapters in use drain, and its wait is bounded. Requests for the
        base model take no room and always pass.
        """
        self.has_newcomers = False
        hopeless: list[Claim] = []
        blocked, left = self._overdue(), _BATCHES_AHEAD * self._batch_size  # to be looked at, behind a blocked one
        for claim in self._next_claims() if self._line else ():
            if blocked is None or claim.adapter is None:
                has_room = self._find_room(claim)
                if has_room and claim.adapter and self._starved:  # it is ahead in the line, but it overtakes too
                    self._starved.times_overtaken += 1
            elif has_room := blocked.times_overtaken < self._batch_size and self._cache.is_ready(claim.adapter):
                self._cache.pin(claim.adapter)
                blocked.times_overtaken += 1
            if has_room:
                self._line.remove(claim)
                self._pass_on(claim)
            elif blocked:
                if (left := left - 1) < 0:
                    break
            elif self._cache.can_ever_hold(claim.adapter):
                blocked = claim
                self._starved = self._starved or (None if self._policy.has_adapters(claim) else claim)
            else:
                hopeless.append(claim)
        self.is_out_of_room = bool(blocked and blocked.width)
        return hopeless

    def _overdue(self) -> Claim | None:
        """Once a batch has passed the starved claim, it goes first. Returns it while it still finds no room."""
        claim = self._starved
        if claim and claim in self._line.claims_of(claim.call) and self._cache.can_ever_hold(claim.adapter):
            if claim.times_overtaken < self._batch_size:
                return None
            if not self._find_room(claim):
                return claim
            self._line.remove(claim)
            self._pass_on(claim)
        self._starved = None
        return None

    def _next_claims(self) -> Iterator[Claim]:
        """Each call's first claims. So a call of any size is fed in as room appears."""
        for call in self._line.calls():
            places = _BATCHES_AHEAD * self._batch_size - len(self._policy.needing_rows.claims_of(call))
            yield from list(islice(self._line.claims_of(call), max(places, 0)))

    def _find_room(self, claim: Claim) -> bool:
        """Pins the claim's adapter, if need be in place of those that the policy says must give way."""
        while not self._cache.pin(claim.adapter):
            may_displace = claim.width and self._cache.can_ever_hold(claim.adapter)
            if not (victims := self._policy.victims_for_adapter(claim) if may_displace else []):
                return False
            for victim in reversed(victims):
                self._preempt(victim)
                self._unpin(victim)
                self._line.add(victim, first=True)
        return True

    def _pass_on(self, claim: Claim) -> None:
        claim.is_pinned, claim.times_overtaken = True, 0
        self._policy.count_pin(claim)
        if claim.width:
            self._policy.needing_rows.add(claim)

    def _unpin(self, claim: Claim) -> None:
        claim.is_pinned = False
        self._policy.count_pin(claim)
        self._cache.unpin(claim.adapter)
        if claim in self._policy.needing_rows.claims_of(claim.call):
            self._policy.needing_rows.remove(claim)
