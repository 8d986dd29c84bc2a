"""The interfaces by which a rank reaches its peers, and their implementation for ranks that are threads."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

WAITS_FOR_PEERS = True  # a rank that hangs in this module is waiting for another, and so is not blamed for the hang


class TPGroup(ABC):
    """The TP ranks of one stage."""

    name: str
    can_be_recorded = False  # whether its collectives may be part of a recorded step

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's x, as [ranks, *x.shape]."""

    def all_reduce(self, x: Tensor) -> None:
        """Sums x over the ranks, in place and in rank order.

        A ring all-reduce would sum in an order that depends on a token's place in the batch, and so change its bits.
        """
        total, *others = self.all_gather(x).float()
        for other in others:
            total += other
        x.copy_(total)


class SingleRank(TPGroup):
    name = "alone"
    can_be_recorded = True

    def all_gather(self, x: Tensor) -> Tensor:
        return x[None]

    def all_reduce(self, x: Tensor) -> None:
        pass


class Link(ABC):
    """A connection between the ranks that have the same TP rank in neighbouring stages."""

    @abstractmethod
    def send(self, x: Tensor) -> None:
        """May block until the peer receives. `x` may be overwritten afterwards."""

    @abstractmethod
    def receive(self, x: Tensor) -> None: ...


@dataclass(frozen=True)
class Communicator:
    """All of a rank's peers: its TP group, and its links to the neighbouring stages."""

    group: TPGroup
    previous: Link | None
    following: Link | None


class _Meeting:
    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size)
        self.offers = [torch.empty(0)] * size


class _ThreadGroup(TPGroup):
    name = "threads"

    def __init__(self, meeting: _Meeting, rank: int) -> None:
        self._meeting, self._rank = meeting, rank

    def all_gather(self, x: Tensor) -> Tensor:
        self._meeting.offers[self._rank] = x
        self._meeting.barrier.wait()
        gathered = torch.stack(self._meeting.offers)
        self._meeting.barrier.wait()
        return gathered


class _ThreadLink(_Meeting, Link):
    """A send blocks until it is received, as NCCL's may, so an order that deadlocks NCCL fails here too."""

    def send(self, x: Tensor) -> None:
        self.offers[0] = x
        self.barrier.wait()
        self.barrier.wait()

    def receive(self, x: Tensor) -> None:
        self.barrier.wait()
        assert x.shape == self.offers[0].shape
        x.copy_(self.offers[0])
        self.barrier.wait()


class ThreadFabric:
    """Makes the communicators of ranks that are threads of one process."""

    def __init__(self, tp: int, pp: int) -> None:
        self._tp = tp
        self._stages = [_Meeting(tp) for _ in range(pp)]
        self._links = {sender: _ThreadLink(2) for sender in range(tp * (pp - 1))}

    def communicator(self, rank: int) -> Communicator:
        group = SingleRank() if self._tp == 1 else _ThreadGroup(self._stages[rank // self._tp], rank % self._tp)
        return Communicator(group, self._links.get(rank - self._tp), self._links.get(rank))

    def abort(self) -> None:
        """Makes every rank that waits for a peer, now or later, raise."""
        for meeting in (*self._stages, *self._links.values()):
            meeting.barrier.abort()
