"""Which replica has each request, and how requests move when a replica is lost or comes back."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from manylora.errors import ManyLoraError
from manylora.frontend.replica import Replica, Submission
from manylora.frontend.requests import Request, Sleeping
from manylora.frontend.router import Demand, Router
from manylora.protocol import messages

_MAX_LOSSES = 3  # a request with more `losses` fails when its core is lost


@dataclass(eq=False, slots=True)
class Placement:
    request: Request
    replica: Replica
    demand: Demand
    losses: int = 0  # how many replicas have failed while they had it, since its last token


class Placements:
    """Not thread-safe. A request that moves gets a new id, so whatever was under way for the old one is dropped."""

    def __init__(
        self, replicas: list[Replica], on_end: Callable[[Request], None], forget: Callable[[int], None]
    ) -> None:
        """`on_end` hears of the requests that end here and not in a core, and `forget` of each id that is done with."""
        self._replicas = replicas
        self._on_end = on_end
        self._forget = forget
        self.part_size = max(256, *(replica.config.max_rows for replica in replicas))  # the most requests in a message
        self.router = Router(len(replicas), min(replica.config.max_rows for replica in replicas))
        self.by_id: dict[int, Placement] = {}
        self._sleep_levels = [0] * len(replicas)  # as each was last told

    def place(self, requests: Iterable[tuple[Request, int]]) -> None:
        """Sends off requests, each given with its count of losses. With no replica ready, they wait at a lost one."""
        usable = [replica for replica in self._replicas if not replica.supervisor.is_resting]
        ready = self._ready() or [each.number for each in [each for each in usable if each.is_lost] or usable]
        placed = defaultdict[Replica, list[Request]](list)
        for request, losses in requests:
            among = (ready or [0]) if request.replica is None else [request.replica]
            replica = self._replicas[self.router.place(demand := request.demand(), among)]
            self.by_id[request.id] = Placement(request, replica, demand, losses)
            placed[replica].append(request)
        for replica, own in placed.items():
            for first in range(0, len(own), self.part_size):
                part = own[first : first + self.part_size]
                message = messages.Submit(tuple(request.message() for request in part))
                replica.send(Submission(message, {request.adapter for request in part if request.adapter}))
            if isinstance(order := own[0], Sleeping):
                self._sleep_levels[replica.number] = order.level
                replica.supervisor.is_paused &= order.level > 0
                self._end_sleep_orders(replica)

    def remove(self, request_id: int) -> Placement | None:
        if placement := self.by_id.pop(request_id, None):
            self.router.release(placement.demand, placement.replica.number)
            self._forget(request_id)
        return placement

    def cancel(self, placements: Iterable[Placement]) -> None:
        ids = defaultdict[Replica, list[int]](list)
        for placement in placements:
            if self.remove(placement.request.id):
                ids[placement.replica].append(placement.request.id)
        for replica, own in ids.items():
            replica.send(messages.Cancel(tuple(own)))

    def lose_ranks(self, replica: Replica) -> None:
        """Moves a replica's requests to those that are ready.

        One that has just come from another lost replica stays, since it may be the cause. Its core can find that out.
        """
        self.router.forget_replica(replica.number)
        self._end_sleep_orders(replica)
        own = self._on(replica)
        for placement in own:
            placement.losses += 1
        self._move([each for each in own if _may_move(each)] if self._ready() else [])

    def lose_core(self, replica: Replica) -> None:
        """Sends all of a replica's requests again, since no core has them now."""
        self.router.forget_replica(replica.number)
        self._end_sleep_orders(replica)
        own = self._on(replica)
        for placement in own:
            placement.losses += 1
            if placement.losses > _MAX_LOSSES:
                placement.request.error = ManyLoraError(f"replicas failed {placement.losses} times on this request")
        self._move(own)
        if level := self._sleep_levels[replica.number]:
            replica.send(Submission(messages.Submit((Sleeping(level, replica.number).message(),)), set()))

    def rebalance(self) -> None:
        """Gives the ready replicas the requests of lost ones, and those that wait in long queues."""
        if not (ready := self._ready()):
            return
        excess, moving = [self.router.excess(replica.number, ready) for replica in self._replicas], []
        for placement in filter(_may_move, reversed(self.by_id.values())):
            replica = placement.replica
            if replica.is_lost or (excess[replica.number] > 0 and not placement.request.has_begun):
                excess[replica.number] -= placement.demand.load
                moving.append(placement)
        self._move(moving[::-1])

    def _move(self, placements: list[Placement]) -> None:
        self.cancel(placements)
        for placement in placements:
            if placement.request.error:
                self._on_end(placement.request)
            else:
                placement.request.restart()
        self.place((each.request, each.losses) for each in placements if not each.request.error)

    def _end_sleep_orders(self, replica: Replica) -> None:
        """Ends a lost replica's orders to sleep or wake, so that the caller need not wait. It follows them later."""
        if replica.is_lost and len(self._replicas) > 1:
            for placement in self._on(replica):
                if isinstance(placement.request, Sleeping):
                    self.remove(placement.request.id)
                    self._on_end(placement.request)

    def _on(self, replica: Replica) -> list[Placement]:
        return [placement for placement in self.by_id.values() if placement.replica is replica]

    def _ready(self) -> list[int]:
        """Leaves out a replica that has been told to sleep, where a request would wait until the engine wakes."""
        return [each.number for each in self._replicas if each.is_ready and not self._sleep_levels[each.number]]


def _may_move(placement: Placement) -> bool:
    is_suspect = placement.losses > 1 and not placement.replica.supervisor.is_resting
    return placement.request.replica is None and not is_suspect
