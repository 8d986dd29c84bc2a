"""Claims that wait, in the order in which they should be served."""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from manylora.cluster.scheduling.shares import ROWS, CallShare, Claim

_Place = tuple[int, int, int, CallShare]  # priority, rows held, and a turn that no other call has
Usage = Callable[[int | slice], Any]  # of one tenant, or an array for ALL
ALL = slice(None)


class Line:
    """The tenant with the least usage comes first. Its calls follow by priority, then by the rows that they hold, and
    then in turns. A call's own claims keep their order.
    """

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._claims: dict[CallShare, OrderedDict[Claim, None]] = {}
        self._places: dict[CallShare, _Place] = {}
        self._order = defaultdict[int, list[_Place]](list)  # by tenant, sorted
        self._turns = itertools.count(1)
        self._length = 0
        self.has_tenant = np.zeros(0, bool)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Claim]:
        """Every claim, in no special order."""
        return itertools.chain.from_iterable(self._claims.values())

    def claims_of(self, call: CallShare) -> Collection[Claim]:
        return self._claims.get(call, ())

    def add(self, claim: Claim, *, first: bool = False) -> None:
        call = claim.call
        if call not in self._claims:
            self._claims[call] = OrderedDict()
            self._place(call, -next(self._turns) if first else next(self._turns))
        self._claims[call][claim] = None
        self._claims[call].move_to_end(claim, last=not first)
        self._length += 1

    def remove(self, claim: Claim) -> None:
        """Takes a claim out. If its call has others, that call's turn comes again after its equals'."""
        call = claim.call
        del self._claims[call][claim]
        self._length -= 1
        self._unplace(call)
        if self._claims[call]:
            self._place(call, next(self._turns))
        else:
            del self._claims[call]

    def reorder(self, call: CallShare) -> None:
        """Moves a call whose rows have changed."""
        if call in self._places:
            self._place(call, self._unplace(call))

    def calls(self) -> Iterator[CallShare]:
        """The calls in their present order, each once."""
        tenants = self.has_tenant.nonzero()[0]
        for tenant in tenants[self._usage(ALL)[tenants].argsort(kind="stable")].tolist():
            yield from (place[3] for place in self._order[tenant][:])

    def turns(self) -> Iterator[CallShare]:
        """Yields the call that is next, again and again. A call that is left as it was does not come again."""
        passed = defaultdict[int, int](int)  # by tenant: how many of its calls
        usage = np.where(self.has_tenant, self._usage(ALL), np.inf)
        while len(usage) and usage[tenant := int(usage.argmin())] < np.inf:
            order = self._order[tenant]
            while passed[tenant] < len(order):
                yield (place := order[passed[tenant]])[3]
                if self._places.get(place[3]) is not place:
                    usage[tenant] = self._usage(tenant)
                    break
                passed[tenant] += 1
            else:
                usage[tenant] = np.inf

    def _place(self, call: CallShare, turn: int) -> None:
        place = self._places[call] = (call.priority, call.held[ROWS], turn, call)
        insort(self._order[call.tenant.index], place)
        self.has_tenant[call.tenant.index] = True

    def _unplace(self, call: CallShare) -> int:
        """Returns the call's turn."""
        place, order = self._places.pop(call), self._order[call.tenant.index]
        del order[bisect_left(order, place[:3])]
        self.has_tenant[call.tenant.index] = bool(order)
        return place[2]
